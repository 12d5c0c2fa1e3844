"""Fine-tuning: the recipe, the loop, checkpoints, and more than one process."""
