"""The one path by which a model is saved or converted, and verified."""
