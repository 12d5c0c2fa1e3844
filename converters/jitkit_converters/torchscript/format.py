"""TorchScript as a `Format`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Description, ExportOptions, Finding, Format, Loaded, is_entry_name


class TorchScript(Format):
    name, runtime = "torchscript", "jitkit"
    suffixes = (".pt", ".pth", ".ptl", ".ts", ".jit", ".torchscript")
    archive_entries = ("constants.pkl", "model.json", "code/*")
    declares_shapes = False

    def read(self, path: Path) -> Loaded:
        from jitkit_converters.torchscript.reader import read

        return read(path)

    def describe(self, path: Path) -> Description:
        from jitkit_converters.torchscript.description import describe

        return describe(path)

    def read_tensors(self, path: Path) -> dict[str, Tensor]:
        from jitkit_converters.torchscript.reader import read_tensors

        return read_tensors(path)

    def export(self, capture: Any, path: Path, options: ExportOptions) -> list[Finding]:
        from jitkit_converters.torchscript.export.writer import write

        return write(capture, path, options.metadata)

    def holds_extra_file(self, name: str, content: str | bytes) -> bool:
        return is_entry_name(name)

    def write_resized(self, loaded: Loaded, tensors: Mapping[str, Any], changes: Any, path: Path) -> None:
        from jitkit_converters.torchscript.writeback.resizing import write_resized

        write_resized(loaded, tensors, changes, path)

    def write_extra_files(self, path: Path, files: Mapping[str, str | bytes | None]) -> None:
        from jitkit_converters.torchscript.writeback.extra_files import write_extra_files

        write_extra_files(path, files)

    def stored_modes(self, loaded: Loaded) -> dict[str, bool]:
        from jitkit_converters.torchscript.writeback.modes import stored_modes

        return stored_modes(loaded)

    def check_target(self, path: Path, loaded: Loaded | None, source: Path | None) -> None:
        mobile = loaded and getattr(loaded.source_file, "mobile", False)
        if path.suffix.lower() == ".ptl" and not mobile and not (source and source.suffix.lower() == ".ptl"):
            raise JitkitError(f"Cannot write {path}: jitkit makes no mobile bytecode. Save it as .pt.")
