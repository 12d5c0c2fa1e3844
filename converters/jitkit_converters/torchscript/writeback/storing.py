"""Tensors back into their storages: each in its old place where it still fits, or else in a storage of its own."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from jitkit_converters.errors import JitkitError
from jitkit_converters.torchscript.file.pickling import NewStorages, raw_bytes
from jitkit_converters.torchscript.file.stored import Storage, StoredTensor
from jitkit_converters.torchscript.ops.dtypes import HALVES


class Storing:
    def __init__(self, taken: Collection[str], kept: Mapping[str, bytes]) -> None:
        """`taken` are the names of all entries, and `kept` the storages with bytes that no module holds."""
        self._taken, self._kept = taken, kept
        self._new: dict[str, NewStorages] = {}
        self._placed: dict[str, list[tuple[StoredTensor, Tensor]]] = defaultdict(list)
        self._composed: dict[str, Tensor] = {}
        self.moved: dict[StoredTensor, StoredTensor] = {}
        """After `assemble`, the tensors that turned out not to fit beside the others of their storage."""

    def place(self, stored: StoredTensor, value: Tensor) -> StoredTensor:
        """The record for `value` where `stored` was. A float keeps the stored precision."""
        storage = stored.storage
        if value.dtype != storage.dtype and not (value.is_floating_point() and storage.dtype.is_floating_point):
            return self.add(storage.folder, value)
        if tuple(value.shape) != stored.shape:
            return self._move(stored, value)
        self._placed[storage.entry].append((stored, value))
        return stored

    def add(self, folder: str, value: Tensor) -> StoredTensor:
        return self._storages(folder).add(value)

    def _storages(self, folder: str) -> NewStorages:
        return self._new.setdefault(folder, NewStorages(folder, self._taken))

    def _move(self, stored: StoredTensor, value: Tensor) -> StoredTensor:
        storage = stored.storage
        new = self._storages(storage.folder)
        moved = new.add(_as_stored(value, storage), stored.requires_grad, storage.kind, storage.location)
        return replace(moved, quantizer=stored.quantizer)

    def assemble(self) -> None:
        """Put together the storages that are more than one whole tensor."""
        for entry, pairs in self._placed.items():
            distinct = {(stored.place, id(value)) for stored, value in pairs}
            if entry in self._kept or len(distinct) > 1 or not _fills_storage(pairs[0][0]):
                self._composed[entry] = self._compose(entry, pairs)

    def _compose(self, entry: str, pairs: list[tuple[StoredTensor, Tensor]]) -> Tensor:
        raw = torch.zeros(max(s.storage.numel * s.storage.dtype.itemsize for s, _ in pairs), dtype=torch.uint8)
        if self._kept.get(entry):
            raw = torch.frombuffer(bytearray(self._kept[entry]), dtype=torch.uint8)
        values = [(stored, _as_stored(value, stored.storage)) for stored, value in pairs]
        for stored, value in reversed(values):
            # An axis of stride 0 has one element, however long it is.
            first = tuple(slice(None if stride else 1) for stride in stored.strides)
            stored.view(raw)[first].copy_(value[first])
        for stored, value in values:
            if raw_bytes(stored.view(raw)) != raw_bytes(value):
                self.moved[stored] = self._move(stored, value)
        return raw

    def entries(self, used: Collection[str]) -> Iterator[tuple[str, bytes | memoryview]]:
        """The storages named in `used`, each converted only when its turn comes."""
        new = {entry: tensor for folder in self._new.values() for entry, tensor in folder.tensors.items()}
        for entry in used:
            if entry in new or entry in self._composed:
                yield entry, raw_bytes(new[entry] if entry in new else self._composed[entry])
            elif entry in self._placed:
                stored, value = self._placed[entry][0]
                yield entry, raw_bytes(_as_stored(value, stored.storage))
            else:
                yield entry, self._kept[entry]


def _fills_storage(stored: StoredTensor) -> bool:
    layout = torch.empty_strided(stored.shape, stored.strides, device="meta")
    return stored.offset == 0 and layout.is_contiguous() and layout.numel() == stored.storage.numel


def _as_stored(value: Tensor, storage: Storage) -> Tensor:
    value = value.detach().cpu()
    narrowed = value.to(storage.dtype)
    if storage.dtype in HALVES and (narrowed.isinf() & value.isfinite()).any():
        raise JitkitError(
            f"A weight has grown beyond the range of {storage.dtype}, in which the file stores it. "
            "Train with a lower learning rate, or save to another format."
        )
    return narrowed
