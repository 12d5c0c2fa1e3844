"""Tables, whose columns are a model's features."""
