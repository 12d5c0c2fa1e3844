"""Looking into a model, and proving that it and the machine work."""
