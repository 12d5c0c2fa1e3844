"""A module as a graph of torch's operators: what every exporter starts from."""
