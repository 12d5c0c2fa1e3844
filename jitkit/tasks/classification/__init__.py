"""One class, or several labels, for each sample."""
