"""The checks of `jitkit doctor`."""
