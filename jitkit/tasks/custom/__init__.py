"""Whatever the user's own loss makes of the outputs."""
