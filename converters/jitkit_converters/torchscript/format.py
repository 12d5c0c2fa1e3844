"""TorchScript as a `Format`."""

from pathlib import Path
from typing import Any

from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Description, ExportOptions, Finding, Format, Loaded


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

    def check_target(self, path: Path, loaded: Loaded | None, source: Path | None) -> None:
        mobile = loaded and getattr(loaded.source_file, "mobile", False)
        if path.suffix.lower() == ".ptl" and not mobile and not (source and source.suffix.lower() == ".ptl"):
            raise JitkitError(f"Cannot write {path}: jitkit makes no mobile bytecode. Save it as .pt.")
