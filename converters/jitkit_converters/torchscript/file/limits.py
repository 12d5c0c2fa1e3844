"""What one archive may ask for. Each limit lies far above real use; docs/torchscript.md lists them."""

ENTRIES = 500_000
FREE_EXPANSION_BYTES = 256 << 20
"""An archive may unpack to this size whatever its ratio."""
EXPANSION_RATIO = 200
CODE_BYTES = 16 << 20
PICKLE_BYTES = 128 << 20
NESTING = 120
VALUES = 20_000_000
"""Values in one pickle, with a shared value counted each time that it occurs."""
OBJECTS = 200_000
"""Modules and other objects, counted in the same way."""
TENSOR_AXES = 64
VIEW_RATIO = 16
"""The elements of all tensors, to those of the storages that they view."""
RESTORE_STEPS = 2_000_000
"""Turns of loops and calls of functions, in all the `__setstate__` methods of an archive."""
NEWEST_VERSION = 10
