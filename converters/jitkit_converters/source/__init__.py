"""Readable PyTorch source as a target."""
