"""Faster forms of a model: rewritten graphs, and a frozen prefix that is computed once."""
