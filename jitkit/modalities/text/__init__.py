"""Sentences, or pairs of them, as tokens."""
