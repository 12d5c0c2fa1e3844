"""The constants of a mobile file's bytecode, which are often second copies of those of its code."""

import hashlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from jitkit_converters.torchscript.file.contents import Contents
from jitkit_converters.torchscript.file.pickling import raw_bytes
from jitkit_converters.torchscript.file.stored import StoredObject, StoredTensor, parts, walk


def match_bytecode(contents: Contents, storages: dict[str, Tensor]) -> dict[Any, Any]:
    """For each tensor or packed object of the bytecode, the constant with the same contents."""
    if contents.bytecode is None:
        return {}
    constants = list(_outermost(contents.constants))
    by_place = {each.place: each for each in constants if type(each) is StoredTensor}
    by_contents: dict[Any, list[Any]] = {}
    for constant in constants:
        by_contents.setdefault(_fingerprint(constant, storages), []).append(constant)
    matches: dict[Any, Any] = {}
    for copy in dict.fromkeys(_outermost(contents.bytecode)):
        equal = by_contents.get(_fingerprint(copy, storages), [])
        if type(copy) is StoredTensor and copy.place in by_place:
            matches[copy] = by_place[copy.place]
        elif equal:
            # Both lists are in the order of first use, which tells equal layers apart.
            matches[copy] = equal.pop(0) if len(equal) > 1 else equal[0]
    return matches


def _outermost(value: Any) -> Iterator[StoredTensor | StoredObject]:
    if isinstance(value, StoredTensor | StoredObject):
        yield value
    else:
        for part in parts(value):
            yield from _outermost(part)


def _fingerprint(value: Any, storages: dict[str, Tensor]) -> tuple[Any, ...]:
    marks: list[Any] = []
    for part in walk(value):
        if type(part) is StoredTensor:
            data = raw_bytes(part.view(storages[part.storage.entry]))
            marks.append((part.storage.kind, part.shape, hashlib.sha256(data).digest()))
        elif isinstance(part, int | float | str):
            marks.append(part)
    return tuple(marks)
