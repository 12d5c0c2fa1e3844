"""Model files to `torch.nn.Module` and back. Internal: the stable interface is the `jitkit` package."""
