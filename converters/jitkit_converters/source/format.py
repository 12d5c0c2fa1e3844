"""Python source as a `Format`."""

import runpy
from pathlib import Path
from typing import Any

import torch

from jitkit_converters.protocol import ExportOptions, Finding, Format


class Source(Format):
    name, runtime = "source", "torch"
    suffixes = (".py",)
    readable = declares_shapes = False

    def export(self, capture: Any, path: Path, options: ExportOptions) -> list[Finding]:
        from jitkit_converters.source.writer import write

        return write(capture, path, options.metadata, keep_names=options.keep_names)

    def weights_file(self, path: Path) -> Path:
        return path.with_suffix(".safetensors")

    def publish(self, staged: Path, target: Path) -> None:
        from jitkit_converters.source.publishing import publish

        publish(staged, target)

    def open_runtime(self, path: Path, hold_noise: bool = False) -> Any:
        with torch.random.fork_rng([]):
            return runpy.run_path(str(path))["load"]()
