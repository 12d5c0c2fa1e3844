"""Saving for deployment: another dtype or embedded preprocessing, and what that costs."""
