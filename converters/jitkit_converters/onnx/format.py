"""ONNX as a `Format`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from jitkit_converters.onnx.providers import check_providers
from jitkit_converters.protocol import (
    Description,
    ExportOptions,
    Finding,
    Format,
    ImageSteps,
    Loaded,
    Precision,
    rename_all,
)
from jitkit_converters.torch_compat import tree_leaves


class Onnx(Format):
    name, runtime = "onnx", "onnxruntime"
    suffixes = (".onnx",)
    first_bytes = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"  # The protobuf tags of ModelProto; any may come first.
    names_values = has_sessions = True
    keeps_state = False
    opsets = range(11, 24)
    dtypes = ("float32", "float16", "int8")
    packages = ("onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu")

    def read(self, path: Path) -> Loaded:
        from jitkit_converters.onnx.reader import read

        return read(path)

    def describe(self, path: Path) -> Description:
        from jitkit_converters.onnx.description import describe

        return describe(path)

    def export(self, capture: Any, path: Path, options: ExportOptions) -> list[Finding]:
        from jitkit_converters.onnx.export.writer import write

        return write(capture, path, options)

    def write_free_batch(self, loaded: Loaded, path: Path, metadata: str | None) -> list[Finding]:
        from jitkit_converters.onnx.writeback.free_batch import write_free_batch

        return write_free_batch(loaded, path, metadata)

    def write_with_head(self, loaded: Loaded, head: Any, path: Path) -> None:
        from jitkit_converters.onnx.writeback.attaching import write_with_head

        write_with_head(loaded, head, path)

    def change_dtype(self, source: Path, path: Path, precision: Precision, metadata: str | None) -> list[Finding]:
        from jitkit_converters.onnx.rewriting.rewriter import change_dtype

        return change_dtype(source, path, precision, metadata)

    def sensitive_layers(self, source: Path, precision: Precision) -> dict[str, float]:
        from jitkit_converters.onnx.rewriting.rewriter import sensitive_layers

        return sensitive_layers(source, precision)

    def embed_preprocessing(self, source: Path, path: Path, steps: ImageSteps, metadata: str | None) -> None:
        from jitkit_converters.onnx.rewriting.rewriter import embed_preprocessing

        embed_preprocessing(source, path, steps, metadata)

    def holds_extra_file(self, name: str, content: str | bytes) -> bool:
        return isinstance(content, str)

    def write_resized(self, loaded: Loaded, tensors: Mapping[str, Any], changes: Any, path: Path) -> None:
        from jitkit_converters.onnx.writeback.resizing import write_resized

        write_resized(loaded, tensors, changes, path)

    def write_extra_files(self, path: Path, files: Mapping[str, str | bytes | None]) -> None:
        from jitkit_converters.onnx.writeback.extra_files import write_extra_files

        write_extra_files(path, files)

    def side_files(self, path: Path) -> tuple[str, ...]:
        return self.describe(path).extra_files

    def publish(self, staged: Path, target: Path) -> None:
        from jitkit_converters.onnx.writeback.publishing import publish

        (publish if len(list(staged.parent.iterdir())) > 1 else rename_all)(staged, target)

    def open_runtime(self, path: Path, hold_noise: bool = False) -> Callable[..., Any]:
        session = self.open_session(path, None, True, (), hold_noise)
        return lambda *inputs: session(*(leaf for leaf in tree_leaves(inputs) if leaf is not None))

    def open_session(
        self, path: Path, device: torch.device | None, optimize: bool, outputs: Sequence[str], hold_noise: bool = False
    ) -> Any:
        from jitkit_converters.onnx.runtime import Session

        return Session(path, device, optimize=optimize, outputs=outputs, hold_noise=hold_noise)

    def check_runtime(self, installed: Mapping[str, str]) -> tuple[list[str], list[tuple[str, Any, str]]]:
        return check_providers(installed)

    def value_names(self, loaded: Loaded) -> dict[str, str]:
        from jitkit_converters.onnx.values import value_names

        return value_names(loaded)

    def intermediates(self, loaded: Loaded, names: Sequence[str]) -> Callable[..., dict[str, Any]]:
        from jitkit_converters.onnx.values import intermediates

        return intermediates(loaded, names)
