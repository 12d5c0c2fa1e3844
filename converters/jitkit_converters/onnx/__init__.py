"""ONNX files: reading, lowering to torch code, and writing."""

from jitkit_converters.onnx.codegen.values import intermediates, value_names
from jitkit_converters.onnx.file.description import Description, describe
from jitkit_converters.onnx.reader import read
from jitkit_converters.onnx.writeback.free_batch import write_free_batch
from jitkit_converters.onnx.writeback.publishing import publish

__all__ = ["Description", "describe", "intermediates", "publish", "read", "value_names", "write_free_batch"]
