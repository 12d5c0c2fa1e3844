"""From a model's outputs to a loss, metrics and predictions. Each folder is one task."""
