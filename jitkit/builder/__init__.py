"""Fresh models from a list of layers."""
