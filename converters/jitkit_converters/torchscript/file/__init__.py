"""Parsing and serializing the file."""
