"""Real values for each sample."""
