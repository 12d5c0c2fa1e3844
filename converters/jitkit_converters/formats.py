"""The formats that jitkit reads and writes. `detection` tells them by content; a target is told by its suffix."""

from pathlib import Path

from jitkit_converters.errors import JitkitError
from jitkit_converters.onnx.format import Onnx
from jitkit_converters.protocol import Format
from jitkit_converters.pt2.format import Pt2
from jitkit_converters.source.format import Source
from jitkit_converters.torchscript.format import TorchScript
from jitkit_converters.weights import Safetensors

FORMATS: dict[str, Format] = {each.name: each for each in (TorchScript(), Onnx(), Pt2(), Source(), Safetensors())}

_FOREIGN_SUFFIXES = {".engine", ".gguf", ".h5", ".keras", ".mlmodel", ".mlpackage", ".ort", ".pte", ".tflite", ".trt"}


def by_suffix(path: Path) -> Format | None:
    return next((each for each in FORMATS.values() if path.suffix.lower() in each.suffixes), None)


def target_format(path: Path, source: Format | None = None) -> Format:
    """The format that `path` asks for. A suffix that names none keeps the `source` format."""
    target = by_suffix(path) or (None if path.suffix.lower() in _FOREIGN_SUFFIXES else source)
    if target is None:
        choices = ", ".join(each.suffixes[0] for each in FORMATS.values())
        raise JitkitError(f"jitkit writes no format with the suffix of {path.name}. Use one of {choices}.")
    return target
