"""The user's own batches."""
