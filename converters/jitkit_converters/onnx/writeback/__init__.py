"""The same file again, with new weights."""
