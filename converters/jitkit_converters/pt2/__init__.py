"""Programs from `torch.export.save`: reading, translation to torch code, and writing."""
