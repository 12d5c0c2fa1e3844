"""Running a model on data, with no training."""
