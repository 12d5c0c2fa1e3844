"""TorchScript archives: reading, translation to torch code, and writing."""

from jitkit_converters.torchscript.file.description import Description, describe
from jitkit_converters.torchscript.reader import read, read_tensors

__all__ = ["Description", "describe", "read", "read_tensors"]
