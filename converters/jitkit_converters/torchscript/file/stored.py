"""The values of an archive's pickles, as inert records. Containers and scalars are Python's own.

Records compare by identity: one stored value is one record, however often the pickle refers to it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UInt16Storage": torch.uint16,
    "UInt32Storage": torch.uint32,
    "UInt64Storage": torch.uint64,
    "Float8_e4m3fnStorage": torch.float8_e4m3fn,
    "Float8_e5m2Storage": torch.float8_e5m2,
    # Quantized storages are read as their integers: torch's quantized dtypes are deprecated.
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
}


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(frozen=True, eq=False)
class Storage:
    folder: str
    key: str
    kind: str
    """A key of `STORAGE_DTYPES`."""
    numel: int
    location: str = "cpu"

    @property
    def entry(self) -> str:
        return f"{self.folder}/{self.key}"

    @property
    def dtype(self) -> torch.dtype:
        return STORAGE_DTYPES[self.kind]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool = False
    quantizer: tuple[Any, ...] | None = None
    """The scheme, then a scale and a zero point, or tensors of both and their axis."""

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for tensors that are the same numbers in the same bytes."""
        return self.storage.entry, self.storage.kind, self.offset, self.shape, self.strides

    def view(self, raw: Tensor) -> Tensor:
        """This tensor within the bytes of its storage. It shares their memory, but autograd sees no view."""
        tensor = torch.empty(0, dtype=self.storage.dtype, device="cpu")
        if 0 in self.shape:
            return tensor.reshape(self.shape)
        return tensor.set_(raw.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(eq=False)
class StoredObject:
    """A module or another object. Its state is a dict of attributes, or whatever its `__getstate__` gave."""

    kind: Global
    state: Any = None


@dataclass(frozen=True, eq=False)
class Reduced:
    """A call that the pickle asks for and that is never made: a typed list or dict, a device, an enum's member."""

    function: Global
    arguments: Any


COMPOUNDS = {tuple, list, dict, StoredObject, StoredTensor, Reduced}


def parts(value: Any) -> Any:
    """The values directly inside `value`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return value
    if kind is dict:
        return [*value, *value.values()]
    if kind is StoredObject:
        return (value.state,)
    if kind is Reduced:
        return (value.arguments,)
    return (value.quantizer or ()) if kind is StoredTensor else ()


def walk(value: Any) -> list[Any]:
    """`value` and all inside it, in the pickle's order."""
    found, pending = [], [value]
    while pending:
        found.append(value := pending.pop())
        if type(value) in COMPOUNDS:
            pending += parts(value)[::-1]
    return found


def tensors_in(value: Any) -> Iterator[StoredTensor]:
    return (part for part in walk(value) if type(part) is StoredTensor)


def named_tensors(stored: StoredObject, prefix: str = "") -> Iterator[tuple[str, StoredTensor]]:
    for name, value in stored.state.items() if type(stored.state) is dict else ():
        if type(value) is StoredTensor:
            yield f"{prefix}{name}", value
        elif type(value) is StoredObject:
            yield from named_tensors(value, f"{prefix}{name}.")


def untagged(value: Any) -> Any:
    """The list or dict inside the call that records its element type."""
    if isinstance(value, Reduced) and value.function.module == "torch.jit._pickle":
        return value.arguments[0]
    return value


def substituted(value: Any, new: Mapping[Any, Any], done: dict[int, Any] | None = None) -> Any:
    """`value` with `new` records in place of some tensors and objects. A part without any stays the same object."""
    if isinstance(value, StoredTensor | StoredObject) and value in new:
        return new[value]
    inner = parts(value)
    if not inner:
        return value
    done = {} if done is None else done
    if id(value) not in done:
        items = [substituted(part, new, done) for part in inner]
        same = all(a is b for a, b in zip(items, inner, strict=True))
        done[id(value)] = value if same else _with_parts(value, items)
    return done[id(value)]


def _with_parts(value: Any, items: list[Any]) -> Any:
    match value:
        case dict():
            return dict(zip(items[: len(value)], items[len(value) :], strict=True))
        case StoredObject():
            return StoredObject(value.kind, items[0])
        case Reduced():
            return Reduced(value.function, items[0])
        case StoredTensor():
            return replace(value, quantizer=tuple(items))
    return type(value)(items)
