"""What is trained: a new head, frozen tensors, and low-rank updates."""
