"""ONNX files: reading, lowering to torch code, and writing."""

from jitkit_converters.onnx.description import Description, describe
from jitkit_converters.onnx.free_batch import write_free_batch
from jitkit_converters.onnx.publishing import publish
from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.values import intermediates, value_names

__all__ = ["Description", "describe", "intermediates", "publish", "read", "value_names", "write_free_batch"]
