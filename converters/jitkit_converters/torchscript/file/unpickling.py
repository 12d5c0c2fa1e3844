"""A reader for the pickles that libtorch writes. It imports nothing and calls nothing that a pickle names."""

import struct
from collections.abc import Callable
from typing import Any

from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.faults import Fault, NotAllowed, OverLimit
from jitkit_converters.torchscript.file.stored import (
    STORAGE_DTYPES,
    Global,
    Reduced,
    Storage,
    StoredObject,
    StoredTensor,
    parts,
)

LIST_BUILDERS = {"build_intlist", "build_doublelist", "build_boollist", "build_tensorlist"}
SCHEMES = {"per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams"}
GLOBALS = {
    "torch._utils": {"_rebuild_tensor_v2", "_rebuild_qtensor"},
    "torch.jit._pickle": {*LIST_BUILDERS, "restore_type_tag", "build_tensor_from_id"},
    "torch": {*STORAGE_DTYPES, *SCHEMES, "device"},
    "collections": {"OrderedDict"},
    "builtins": {"complex"},
    "__main__": {"TensorID", "IntList"},  # torch 1.1
}
UNREAD_TENSORS = {"_rebuild_sparse_tensor": "a sparse tensor", "QUInt4x2Storage": "a 4-bit tensor"}
STOP, BINGET, BININT1, LONG_BINPUT = b".hKr"
KEY_TYPES = (str, int, float, bool, complex, StoredTensor)
CONTAINERS = (tuple, list, dict, StoredObject, Reduced)


class UnreadTensor(Fault):
    verdict = "cannot be read by jitkit"
    advice = "Export the model again with dense tensors of 8 bits or more."


def unpickle(data: bytes, folder: str) -> Any:
    """The value of a pickle whose storages lie in `folder`."""
    if len(data) > limits.PICKLE_BYTES:
        raise OverLimit(f"a pickle has {len(data):,} bytes, and the limit is {limits.PICKLE_BYTES:,}")
    try:
        value = _Machine(data, folder).run()
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise Fault(f"the pickle that describes its {folder} is cut short or malformed") from error
    _measure(value, 0, {})
    return value


class _Machine:
    def __init__(self, data: bytes, folder: str) -> None:
        self.data = data
        self.position = 0
        self.folder = folder
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.storages: dict[tuple[str, str], Storage] = {}

    def run(self) -> Any:
        data, memo, at = self.data, self.memo, 0
        # The first three make up most of a pickle, and a call for each would double the time of this loop.
        while (code := data[at]) != STOP:
            if code == BINGET:
                self.stack.append(memo[data[at + 1]])
                at += 2
            elif code == BININT1:
                self.stack.append(data[at + 1])
                at += 2
            elif code == LONG_BINPUT:
                memo[U32.unpack_from(data, at + 1)[0]] = self.stack[-1]
                at += 5
            elif code in OPCODES:
                self.position = at + 1
                OPCODES[code](self)
                at = self.position
            else:
                raise Fault(f"a pickle has the instruction {code:#04x}, which libtorch does not write")
        return self.stack.pop()

    def number(self, layout: struct.Struct) -> Any:
        (value,) = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return value

    def take(self, count: int) -> bytes:
        self.position += count
        return self.data[self.position - count : self.position]

    def text(self, layout: struct.Struct) -> None:
        # Strings of TorchScript are bytes, and need not be valid UTF-8.
        self.stack.append(self.take(self.number(layout)).decode("utf-8", "surrogateescape"))

    def line(self) -> str:
        return self.take(self.data.index(b"\n", self.position) + 1 - self.position)[:-1].decode()

    def remember(self) -> None:
        self.memo[self.number(U8)] = self.stack[-1]

    def mark(self) -> None:
        self.outer.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def extend(self, items: list[Any]) -> None:
        list.extend(self.stack[-1], items)

    def update(self, items: list[Any]) -> None:
        if not all(type(key) in KEY_TYPES for key in items[::2]):
            raise Fault("a pickle has a dict key of a type that TorchScript does not have")
        dict.update(self.stack[-1], zip(items[::2], items[1::2], strict=True))

    def name_global(self) -> None:
        name = Global(self.line(), self.line())
        if name.name in UNREAD_TENSORS:
            raise UnreadTensor(f"it holds {UNREAD_TENSORS[name.name]}")
        if name.name not in GLOBALS.get(name.module, ()) and not _is_stored_class(name):
            raise NotAllowed(f"a pickle asks for {name}")
        self.stack.append(name)

    def new_object(self) -> None:
        kind, arguments = self.last(2)
        if type(kind) is not Global or arguments != () or not (_is_stored_class(kind) or kind.module == "__main__"):
            raise Fault("a pickle makes an object of something that is no stored class")
        self.stack.append(StoredObject(kind))

    def build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not StoredObject:
            raise Fault("a pickle gives attributes to something that is no object")
        self.stack[-1].state = state

    def reduce(self) -> None:
        function, arguments = self.last(2)
        if type(function) is not Global:
            raise Fault("a pickle calls something that is no function")
        if function == ("torch._utils", "_rebuild_tensor_v2"):
            storage, offset, shape, strides, requires_grad, _hooks, *flags = arguments
            if any(flags):
                raise UnreadTensor("it holds a tensor with a pending conjugation or negation")
            self.stack.append(checked(StoredTensor(storage, offset, shape, strides, requires_grad)))
        elif function == ("torch._utils", "_rebuild_qtensor"):
            storage, offset, shape, strides, quantizer, requires_grad, _hooks = arguments
            self.stack.append(checked(StoredTensor(storage, offset, shape, strides, requires_grad, quantizer)))
        elif function == ("builtins", "complex"):
            self.stack.append(complex(*arguments))
        else:
            self.stack.append(Reduced(function, arguments))

    def name_storage(self) -> None:
        tag, kind, key, location, numel = self.stack.pop()[:5]
        if tag != "storage" or kind.name not in STORAGE_DTYPES or {type(key), type(location)} != {str}:
            raise Fault("a pickle refers to something that is no storage")
        storage = Storage(self.folder, key, kind.name, numel, location)
        self.stack.append(self.storages.setdefault((key, kind.name), storage))


def _is_stored_class(name: Global) -> bool:
    return name.module.partition(".")[0] == "__torch__"


def checked(tensor: StoredTensor) -> StoredTensor:
    """`tensor`, if it lies within the storage that it declares."""
    shape, strides, storage = tensor.shape, tensor.strides, tensor.storage
    numbers = (storage.numel, tensor.offset, *shape, *strides)
    if (
        (type(storage), type(shape), type(strides), type(tensor.requires_grad)) != (Storage, tuple, tuple, bool)
        or not len(shape) == len(strides) <= limits.TENSOR_AXES
        or set(map(type, numbers)) != {int}
        or not 0 <= min(numbers) <= max(numbers) < 1 << 62
        or not (tensor.quantizer is None or _is_quantizer(tensor.quantizer))
    ):
        raise Fault("the description of a tensor is malformed")
    end = tensor.offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and end >= storage.numel:
        raise Fault(f"a tensor of shape {list(shape)} reaches beyond its storage {storage.entry}")
    return tensor


def _is_quantizer(quantizer: Any) -> bool:
    layouts = ([Global, float, int], [Global, StoredTensor, StoredTensor, int], [Global, list, list, int])
    return type(quantizer) is tuple and [type(part) for part in quantizer] in layouts


def _measure(value: Any, depth: int, seen: dict[int, tuple[int, int, int]]) -> tuple[int, int, int]:
    """The height, values and objects of `value` with sharing undone, so that later walks need no guard."""
    if id(value) not in seen:
        if depth > limits.NESTING:
            raise OverLimit(f"a pickle is nested more than {limits.NESTING} deep, or contains itself")
        inner = parts(value)
        height, values, objects = 0, len(inner), int(type(value) is StoredObject)
        for part in inner:
            if type(part) in CONTAINERS or (type(part) is StoredTensor and part.quantizer):
                below = _measure(part, depth + 1, seen)
                height, values, objects = max(height, below[0] + 1), values + below[1], objects + below[2]
        if values > limits.VALUES or objects > limits.OBJECTS:
            raise OverLimit(f"a pickle unfolds to more than {limits.VALUES:,} values or {limits.OBJECTS:,} objects")
        if height > limits.NESTING:
            raise OverLimit(f"a pickle is nested more than {limits.NESTING} deep")
        seen[id(value)] = height, values, objects
    return seen[id(value)]


U8, U16, U32, U64, I32, F64 = (struct.Struct(layout) for layout in ("<B", "<H", "<I", "<Q", "<i", ">d"))
_STEPS: dict[bytes, Callable[[_Machine], Any]] = {
    b"\x80": lambda m: m.number(U8),
    b"N": lambda m: m.stack.append(None),
    b"\x88": lambda m: m.stack.append(True),
    b"\x89": lambda m: m.stack.append(False),
    b"M": lambda m: m.stack.append(m.number(U16)),
    b"J": lambda m: m.stack.append(m.number(I32)),
    b"\x8a": lambda m: m.stack.append(int.from_bytes(m.take(m.number(U8)), "little", signed=True)),
    b"G": lambda m: m.stack.append(m.number(F64)),
    b"X": lambda m: m.text(U32),
    b"\x8d": lambda m: m.text(U64),
    b"(": _Machine.mark,
    b")": lambda m: m.stack.append(()),
    b"t": lambda m: m.push(tuple(m.marked())),
    b"\x85": lambda m: m.push(tuple(m.last(1))),
    b"\x86": lambda m: m.push(tuple(m.last(2))),
    b"\x87": lambda m: m.push(tuple(m.last(3))),
    b"]": lambda m: m.stack.append([]),
    b"a": lambda m: m.extend(m.last(1)),
    b"e": lambda m: m.extend(m.marked()),
    b"}": lambda m: m.stack.append({}),
    b"s": lambda m: m.update(m.last(2)),
    b"u": lambda m: m.update(m.marked()),
    b"q": _Machine.remember,
    b"j": lambda m: m.stack.append(m.memo[m.number(U32)]),
    b"c": _Machine.name_global,
    b"\x81": _Machine.new_object,
    b"b": _Machine.build,
    b"R": _Machine.reduce,
    b"Q": _Machine.name_storage,
}
OPCODES = {code[0]: step for code, step in _STEPS.items()}
