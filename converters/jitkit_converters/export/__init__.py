"""A module as a graph of torch's operators: what every fresh writer starts from."""
