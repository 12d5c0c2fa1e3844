"""The formats that jitkit reads and writes: by content when reading, by suffix when writing."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from jitkit_converters.detection import detect
from jitkit_converters.errors import JitkitError

if TYPE_CHECKING:
    from jitkit_converters.protocol import Loaded

FORMATS = {
    "torchscript": (".pt", ".pth", ".ptl", ".ts", ".jit", ".torchscript"),
    "onnx": (".onnx",),
    "pt2": (".pt2",),
    "source": (".py",),
    "safetensors": (".safetensors",),
}
"""Each format's suffixes. One that `detect` can name is also a module of this package, with a `read` function."""

_FOREIGN_SUFFIXES = {".engine", ".gguf", ".h5", ".keras", ".mlmodel", ".mlpackage", ".ort", ".pte", ".tflite", ".trt"}


def read(path: Path) -> Loaded:
    reader = importlib.import_module(f"jitkit_converters.{detect(path)}")
    try:
        loaded: Loaded = reader.read(path)
    except OSError as error:
        raise JitkitError(f"Cannot read {path}: {error.strerror or error}.") from error
    return loaded


def target_format(path: Path, source: str | None = None) -> str:
    """The format that `path` asks for. A suffix that names none keeps the `source` format."""
    suffix = path.suffix.lower()
    for name, suffixes in FORMATS.items():
        if suffix in suffixes:
            return name
    if source is None or suffix in _FOREIGN_SUFFIXES:
        choices = ", ".join(suffixes[0] for suffixes in FORMATS.values())
        raise JitkitError(f"jitkit writes no format with the suffix of {path.name}. Use one of {choices}.")
    return source
