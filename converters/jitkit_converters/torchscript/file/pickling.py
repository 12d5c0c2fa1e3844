"""A writer of the pickles that libtorch reads, which knows fewer instructions than Python writes."""

import pickle
import struct
from collections.abc import Collection
from itertools import count
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.torchscript.file.stored import (
    STORAGE_DTYPES,
    Global,
    Reduced,
    Storage,
    StoredObject,
    StoredTensor,
)

STORAGE_KINDS = {dtype: kind for kind, dtype in STORAGE_DTYPES.items() if not kind.startswith("Q")}
NO_HOOKS = Global("collections", "OrderedDict")


class NewStorages:
    """Gives each tensor a storage of its own in one folder of an archive."""

    def __init__(self, folder: str, taken: Collection[str] = ()) -> None:
        self._folder = folder
        self._keys = (str(key) for key in count() if f"{folder}/{key}" not in taken)
        self.tensors: dict[str, Tensor] = {}
        """By the names of their entries; `raw_bytes` gives what to write there."""

    def add(
        self, tensor: Tensor, requires_grad: bool = False, kind: str | None = None, location: str = "cpu"
    ) -> StoredTensor:
        storage = Storage(self._folder, next(self._keys), kind or STORAGE_KINDS[tensor.dtype], tensor.numel(), location)
        self.tensors[storage.entry] = tensor
        strides = torch.empty(tensor.shape, device="meta").stride()
        return StoredTensor(storage, 0, tuple(tensor.shape), strides, requires_grad)


def raw_bytes(tensor: Tensor) -> memoryview:
    """The elements of `tensor`, in row-major order."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def dumps(value: Any) -> bytes:
    """The pickle of scalars, containers and the records of `stored`. What is one object stays one."""
    writer = _Writer()
    writer.write(value)
    return pickle.PROTO + b"\x02" + bytes(writer.out) + pickle.STOP


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray()
        # The value is kept so that no other takes its id.
        self.memo: dict[Any, tuple[int, Any]] = {}

    def write(self, value: Any) -> None:
        if value is None or isinstance(value, bool | int | float) or (type(value) is tuple and not value):
            self.out += _scalar(value)
            return
        key = value if isinstance(value, str | Global) else id(value)
        if key in self.memo:
            self._index(pickle.BINGET, pickle.LONG_BINGET, self.memo[key][0])
            return
        self._compound(value)
        self._index(pickle.BINPUT, pickle.LONG_BINPUT, len(self.memo))
        self.memo[key] = len(self.memo), value

    def _index(self, short: bytes, long: bytes, index: int) -> None:
        self.out += short + bytes([index]) if index < 256 else long + struct.pack("<I", index)

    def _sequence(self, start: bytes, items: Any, end: bytes) -> None:
        self.out += start
        for item in items:
            self.write(item)
        self.out += end

    def _compound(self, value: Any) -> None:
        match value:
            case str():
                data = value.encode("utf-8", "surrogateescape")
                self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
            case Global(module, name):
                self.out += pickle.GLOBAL + f"{module}\n{name}\n".encode()
            case tuple():
                self._sequence(pickle.MARK, value, pickle.TUPLE)
            case list():
                self._sequence(pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS)
            case dict():
                items = [part for item in value.items() for part in item]
                self._sequence(pickle.EMPTY_DICT + pickle.MARK, items, pickle.SETITEMS)
            case complex():
                self._compound(Reduced(Global("builtins", "complex"), (value.real, value.imag)))
            case Reduced():
                self._sequence(b"", [value.function, value.arguments], pickle.REDUCE)
            case StoredObject():
                self.write(value.kind)
                self._sequence(pickle.EMPTY_TUPLE + pickle.NEWOBJ, [value.state], pickle.BUILD)
            case Storage():
                fields = ("storage", Global("torch", value.kind), value.key, value.location, value.numel)
                self._sequence(pickle.MARK, fields, pickle.TUPLE + pickle.BINPERSID)
            case StoredTensor():
                self._compound(_rebuilding(value))
            case _:
                raise TypeError(f"TorchScript cannot store a {type(value).__name__}")


def _rebuilding(tensor: StoredTensor) -> Reduced:
    layout = (tensor.storage, tensor.offset, tensor.shape, tensor.strides)
    flags = (tensor.requires_grad, Reduced(NO_HOOKS, ()))
    if tensor.quantizer is None:
        return Reduced(Global("torch._utils", "_rebuild_tensor_v2"), (*layout, *flags))
    return Reduced(Global("torch._utils", "_rebuild_qtensor"), (*layout, tensor.quantizer, *flags))


def _scalar(value: Any) -> bytes:
    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if -(1 << 31) <= value < 1 << 31:
            return pickle.BININT + struct.pack("<i", value)
        case int():
            return pickle.LONG1 + b"\x08" + struct.pack("<q", value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
    return pickle.EMPTY_TUPLE
