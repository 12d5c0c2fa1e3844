"""From file to file."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.rewriting import editing
from jitkit_converters.onnx.rewriting.calibration import feeds_for, using_onnxruntime
from jitkit_converters.onnx.rewriting.float16 import to_float16
from jitkit_converters.onnx.rewriting.float32 import to_float32
from jitkit_converters.onnx.rewriting.int8 import to_int8
from jitkit_converters.onnx.rewriting.preprocessing import with_preprocessing
from jitkit_converters.onnx.rewriting.sensitivity import sensitivities
from jitkit_converters.onnx.writeback.source_file import METADATA_KEY
from jitkit_converters.protocol import Finding, ImageSteps, Precision

_SMALLER = {"int8": (to_int8, "quantize"), "float16": (to_float16, "halve")}


def change_dtype(source: Path, path: Path, precision: Precision, metadata: str | None) -> list[Finding]:
    model = editing.load(source)
    notes, findings = dict(model.metadata_props), to_float32(model)
    if precision.dtype in _SMALLER:
        if findings:
            raise JitkitError(f"{findings[0].message}\nStart from the model before it was quantized.")
        convert, job = _SMALLER[precision.dtype]
        with tempfile.TemporaryDirectory(dir=source.parent) as scratch, using_onnxruntime(job):
            model, findings = convert(model, feeds_for(model, precision.batches), precision.keep_float, Path(scratch))
    _save(model, path, notes, metadata)
    return findings


def sensitive_layers(source: Path, precision: Precision) -> dict[str, float]:
    to_float32(model := editing.load(source))
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch, using_onnxruntime("measure the layers of"):
        feeds = feeds_for(model, precision.batches)
        return sensitivities(model, precision.dtype, feeds, precision.keep_float, Path(scratch))


def embed_preprocessing(source: Path, path: Path, steps: ImageSteps, metadata: str | None) -> None:
    model = editing.load(source)
    _save(with_preprocessing(model, steps), path, dict(model.metadata_props), metadata)


def _save(model: ir.Model, path: Path, notes: dict[str, str], metadata: str | None) -> None:
    """With the source's own metadata, and none of the tools'."""
    model.metadata_props.clear()
    model.metadata_props.update(notes | ({} if metadata is None else {METADATA_KEY: metadata}))
    editing.save(model, path)
