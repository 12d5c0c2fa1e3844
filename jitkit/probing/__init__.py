"""Learning about a model by running it: made-up inputs, the batch axis and the logits."""
