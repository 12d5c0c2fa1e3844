"""A new file from any module."""
