"""Analyses and rewrites between the file and its code."""
