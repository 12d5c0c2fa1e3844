"""ONNX files: reading, lowering to torch code, and writing."""

from jitkit_converters.onnx.publishing import publish
from jitkit_converters.onnx.reader import read

__all__ = ["publish", "read"]
