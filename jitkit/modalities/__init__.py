"""From stored samples to a model's arguments. Each folder is one kind of input."""
