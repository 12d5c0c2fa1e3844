"""The modes that an archive's modules were saved in."""

from collections.abc import Iterator
from typing import Any

from jitkit_converters.protocol import Loaded
from jitkit_converters.torchscript.codegen.objects import python_name
from jitkit_converters.torchscript.file.stored import StoredObject
from jitkit_converters.torchscript.writeback.source_file import ArchiveSourceFile


def stored_modes(loaded: Loaded) -> dict[str, bool]:
    """The modes in which the module gives the file's answers. One that stores no mode has its parent's."""
    source = loaded.source_file
    assert isinstance(source, ArchiveSourceFile)
    stored, modes = dict(_modes(source.contents.root, ())), dict[str, bool]()
    for name, part in loaded.module.named_modules():
        is_fixed = getattr(part, "_jitkit_name", None) in source.traced_in_eval
        modes[name] = not is_fixed and stored.get(name, modes.get(name.rpartition(".")[0], False))
    return modes


def _modes(stored: Any, path: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    if type(stored) is StoredObject and type(stored.state) is dict:
        if type(training := stored.state.get("training")) is bool:
            yield ".".join(path), training
        for name, child in stored.state.items():
            yield from _modes(child, (*path, python_name(name)))
