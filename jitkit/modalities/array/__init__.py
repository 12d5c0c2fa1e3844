"""Arrays, which reach a model as they are stored."""
