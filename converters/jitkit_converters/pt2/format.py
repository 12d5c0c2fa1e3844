"""Exported programs as a `Format`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from jitkit_converters.protocol import Description, ExportOptions, Finding, Format, Loaded, is_entry_name


class Pt2(Format):
    name, runtime = "pt2", "torch.export"
    suffixes = (".pt2",)
    archive_entries = ("archive_format", "serialized_exported_program.json")

    def read(self, path: Path) -> Loaded:
        from jitkit_converters.pt2.reader import read

        return read(path)

    def describe(self, path: Path) -> Description:
        from jitkit_converters.pt2.reader import describe

        return describe(path)

    def export(self, capture: Any, path: Path, options: ExportOptions) -> list[Finding]:
        from jitkit_converters.pt2.writer import write

        return write(capture, path, options.metadata)

    def holds_extra_file(self, name: str, content: str | bytes) -> bool:
        return is_entry_name(name) and isinstance(content, str)  # torch.export.load decodes them all.

    def write_resized(self, loaded: Loaded, tensors: Mapping[str, Any], changes: Any, path: Path) -> None:
        from jitkit_converters.pt2.resizing import write_resized

        write_resized(loaded, tensors, changes, path)

    def write_extra_files(self, path: Path, files: Mapping[str, str | bytes | None]) -> None:
        from jitkit_converters.pt2.source_file import write_extra_files

        write_extra_files(path, files)

    def open_runtime(self, path: Path, hold_noise: bool = False) -> Callable[..., Any]:
        from jitkit_converters.export.program import quiet

        with quiet(), path.open("rb") as file:
            return torch.export.load(file).module()
