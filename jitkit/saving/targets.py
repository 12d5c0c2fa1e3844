"""For each format: its writer, and the runtime that runs the result."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from jitkit_converters import formats
from jitkit_converters.export.program import Capture, quiet
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import tree_leaves

RUNTIMES = {"onnx": "onnxruntime", "torchscript": "jitkit", "pt2": "torch.export", "source": "torch"}


def write(
    target: str, capture: Capture, file: Path, record: str | None, opset: int | None, source: str | None
) -> list[Finding]:
    # Each writer is imported when it is needed: that for ONNX alone takes seconds.
    if target == "onnx":
        from jitkit_converters.onnx.export.writer import write as write_onnx

        return write_onnx(capture, file, record, opset)
    if target == "source":
        from jitkit_converters.source import write as write_source

        return write_source(capture, file, record, keep_names=source != "onnx")
    if target == "pt2":
        from jitkit_converters.pt2.writer import write as write_program

        return write_program(capture, file, record)
    from jitkit_converters.torchscript.export.writer import write as write_torchscript

    return write_torchscript(capture, file, record)


def open_written(target: str, file: Path) -> Callable[..., Any]:
    """Only for a file that jitkit has just written: torch's loader and Python both run what they are given."""
    if target == "onnx":
        from jitkit_converters.onnx.runtime import Session

        session = Session(file)
        return lambda *inputs: session(*(leaf for leaf in tree_leaves(inputs) if leaf is not None))
    if target == "pt2":
        with quiet(), file.open("rb") as opened:
            return torch.export.load(opened).module()
    # Not `jitkit.load`, whose repair of the batch size would hide a fault that torch.jit shows.
    return run_source(file) if target == "source" else formats.read(file).module


def run_source(file: Path) -> torch.nn.Module:
    with torch.random.fork_rng([]):
        module: torch.nn.Module = runpy.run_path(str(file))["load"]()
    return module
