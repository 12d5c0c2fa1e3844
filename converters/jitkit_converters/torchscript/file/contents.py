"""An archive taken apart: its code, its pickles, its storages and whatever else it holds."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from jitkit_converters.errors import JitkitError, weights_only
from jitkit_converters.torchscript.file import legacy, limits
from jitkit_converters.torchscript.file.archive import Archive
from jitkit_converters.torchscript.file.faults import Fault, OverLimit
from jitkit_converters.torchscript.file.stored import StoredObject, StoredTensor, walk
from jitkit_converters.torchscript.file.syntax import Class, Program, check_code_size, parse_program
from jitkit_converters.torchscript.file.unpickling import unpickle

RECORD = "extra/jitkit.json"


@dataclass(frozen=True)
class Contents:
    folder: str
    version: int
    program: Program
    root: StoredObject
    constants: tuple[Any, ...]
    bytecode: Any = None
    """What a mobile runtime runs in place of the code. It has its own list of the constants."""
    entries: dict[str, bytes] = field(default_factory=dict)
    """Everything but the storages of the above."""

    @property
    def is_legacy(self) -> bool:
        return "data.pkl" not in self.entries

    @cached_property
    def _values(self) -> list[Any]:
        return walk((self.root, self.constants, self.bytecode))

    @cached_property
    def tensors(self) -> list[StoredTensor]:
        return [value for value in self._values if type(value) is StoredTensor]

    @cached_property
    def objects(self) -> list[StoredObject]:
        return [value for value in self._values if type(value) is StoredObject]

    @cached_property
    def parameters(self) -> list[StoredTensor]:
        return [
            tensor
            for stored in self.objects
            if type(stored.state) is dict and (source := self.program.classes.get(str(stored.kind)))
            for name in source.parameters
            if type(tensor := stored.state.get(name)) is StoredTensor
        ]

    def class_of(self, stored: StoredObject) -> Class:
        if str(stored.kind) not in self.program.classes:
            raise Fault(f"the code of its class {stored.kind} is missing")
        return self.program.classes[str(stored.kind)]


def read_contents(path: Path) -> tuple[Contents, dict[str, Tensor]]:
    """The contents, and apart from them the bytes of each storage, by the name of its entry."""
    with path.open("rb") as file:
        archive = Archive(file)
        _check_kind(archive, path)
        check_code_size(sum(archive.size(name) for name in archive if _is_code(name)))
        with archive.reading_ahead(filter(_is_storage, archive)) as read_storage:
            entries = {name: archive.read(name) for name in archive if not _is_storage(name)}
            contents = _take_apart(archive, entries)
            storages = {name: read_storage(name) for name in _storage_names(archive, contents)}
        entries.update({name: archive.read(name) for name in archive if name not in entries and name not in storages})
    return contents, storages


def _is_code(name: str) -> bool:
    return name.startswith(("code/", "libs/")) and name.endswith(".py")


def _is_storage(name: str) -> bool:
    return name.startswith(("data/", "constants/", "bytecode/", "tensors/"))


def _check_kind(archive: Archive, path: Path) -> None:
    if "constants.pkl" not in archive and "model.json" not in archive and not any(map(_is_code, archive)):
        raise weights_only(path, "it was written by torch.save")
    if "byteorder" in archive and archive.read("byteorder").strip() == b"big":
        raise JitkitError(f"{path} was written on a big-endian machine.\nSave it again on a little-endian one.")


def _take_apart(archive: Archive, entries: dict[str, bytes]) -> Contents:
    version = _version(entries)
    if "data.pkl" not in entries:
        return Contents(archive.folder, version, *legacy.read_model(archive), entries=entries)
    program = parse_program({name: data for name, data in entries.items() if _is_code(name)})
    root = unpickle(entries["data.pkl"], "data")
    constants = unpickle(archive.read("constants.pkl"), "constants")
    if type(root) is not StoredObject or type(constants) is not tuple:
        raise Fault("its pickles hold no module")
    bytecode = None
    if "bytecode.pkl" in entries:
        own_folder = any(name.startswith("bytecode/") for name in archive)
        bytecode = unpickle(entries["bytecode.pkl"], "bytecode" if own_folder else "constants")
    return Contents(archive.folder, version, program, root, constants, bytecode, entries)


class TooNew(Fault):
    verdict = "is newer than this jitkit"
    advice = "Upgrade jitkit."


def _version(entries: dict[str, bytes]) -> int:
    text = entries.get(".data/version", entries.get("version", b"")).strip()
    if not text.isdigit() or len(text) > 9:
        raise Fault("its version entry is missing or unreadable")
    if int(text) > limits.NEWEST_VERSION:
        raise TooNew(f"it has the archive version {int(text)}, and the newest known is {limits.NEWEST_VERSION}")
    return int(text)


def _storage_names(archive: Archive, contents: Contents) -> list[str]:
    storages = dict.fromkeys(tensor.storage for tensor in contents.tensors)
    for storage in storages:
        declared = storage.numel * storage.dtype.itemsize
        if archive.size(storage.entry) < declared:
            raise Fault(f"its entry {storage.entry} has {archive.size(storage.entry):,} of {declared:,} bytes")
    # Views may overlap or repeat one element, and some of them are copied.
    viewed = sum({tensor.place: math.prod(tensor.shape) for tensor in contents.tensors}.values())
    held = sum({storage.entry: storage.numel for storage in storages}.values())
    if viewed > limits.FREE_EXPANSION_BYTES // 4 + limits.VIEW_RATIO * held:
        raise OverLimit(f"it declares tensors of {viewed:,} numbers over storages of {held:,}")
    return list(dict.fromkeys(storage.entry for storage in storages))
