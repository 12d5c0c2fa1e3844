"""Editing the extra files of a staged archive."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from jitkit_converters.torchscript.file.archive import Archive, write_archive


def write_extra_files(path: Path, files: Mapping[str, str | bytes | None]) -> None:
    edits = {f"extra/{name}": text.encode() if isinstance(text, str) else text for name, text in files.items()}
    old = path.rename(path.with_name(f"{path.name}.old"))
    with old.open("rb") as file:
        archive = Archive(file)
        kept = ((name, archive.read(name)) for name in archive if name not in edits)
        new = ((name, content) for name, content in edits.items() if content is not None)
        write_archive(path, archive.folder, itertools.chain(kept, new))
    old.unlink()
