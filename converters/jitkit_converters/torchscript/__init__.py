"""TorchScript archives: reading, translation to torch code, and writing."""
