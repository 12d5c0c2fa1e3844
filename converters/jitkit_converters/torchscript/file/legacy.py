"""The layout of torch 1.0 to 1.2: a `model.json` with the module tree and a table of all tensors."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from jitkit_converters.torchscript.file import limits
from jitkit_converters.torchscript.file.archive import Archive
from jitkit_converters.torchscript.file.faults import Fault, OverLimit
from jitkit_converters.torchscript.file.stored import (
    STORAGE_DTYPES,
    Global,
    Reduced,
    Storage,
    StoredObject,
    StoredTensor,
)
from jitkit_converters.torchscript.file.syntax import Class, Function, Program, refusal
from jitkit_converters.torchscript.file.unpickling import checked, unpickle

KINDS = {
    "FLOAT": "FloatStorage",
    "DOUBLE": "DoubleStorage",
    "FLOAT16": "HalfStorage",
    "INT64": "LongStorage",
    "INT32": "IntStorage",
    "INT16": "ShortStorage",
    "INT8": "CharStorage",
    "UINT8": "ByteStorage",
    "BOOL": "BoolStorage",
}


def read_model(archive: Archive) -> tuple[Program, StoredObject, tuple[StoredTensor, ...]]:
    """The same records as a newer archive gives. The table of tensors serves as the constants."""
    model = json.loads(archive.read("model.json"))
    reader = _ModelReader(archive, tuple(_tensor(archive, entry) for entry in model.get("tensors", ())))
    return reader.program, reader.module(model["mainModule"], 0), reader.tensors


def with_tensors(model_json: bytes, moved: Mapping[int, StoredTensor]) -> bytes:
    """`model.json` with some rows of the table of tensors replaced."""
    model = json.loads(model_json)
    for index, tensor in moved.items():
        layout = {"dims": [*map(str, tensor.shape)], "strides": [*map(str, tensor.strides)], "offset": "0"}
        model["tensors"][index].update(layout, data={"key": tensor.storage.entry})
    return json.dumps(model, separators=(",", ":")).encode()


def _tensor(archive: Archive, entry: dict[str, Any]) -> StoredTensor:
    if entry["dataType"] not in KINDS or entry.get("isQuantized"):
        raise Fault(f"its model.json has a tensor of the unknown type {entry['dataType']}")
    kind, name = KINDS[entry["dataType"]], entry["data"]["key"]
    folder, _, key = name.partition("/")
    storage = Storage(folder, key, kind, archive.size(name) // STORAGE_DTYPES[kind].itemsize)
    shape, strides = (tuple(map(int, entry.get(field, ()))) for field in ("dims", "strides"))
    return checked(StoredTensor(storage, int(entry.get("offset", 0)), shape, strides, bool(entry.get("requiresGrad"))))


class _ModelReader:
    def __init__(self, archive: Archive, tensors: tuple[StoredTensor, ...]) -> None:
        self.archive = archive
        self.tensors = tensors
        self.program = Program()
        self.attributes = unpickle(archive.read("attributes.pkl"), "tensors") if "attributes.pkl" in archive else ()
        for name in archive:
            if name.startswith("libs/") and name.endswith(".py"):
                self.program.add_file(name, archive.read(name))

    def module(self, entry: dict[str, Any], depth: int) -> StoredObject:
        if depth > limits.NESTING or len(self.program.classes) > limits.OBJECTS:
            raise OverLimit(f"its modules are more than {limits.OBJECTS:,}, or nested more than {limits.NESTING} deep")
        kind = Global(f"__torch__.module_{len(self.program.classes)}", "Module")
        source = self.program.classes[str(kind)] = Class(str(kind), "module")
        state: dict[str, Any] = {}
        source.lists = {"__parameters__": [], "__buffers__": []}
        for tensor in entry.get("parameters", ()):
            state[tensor["name"]] = self.tensors[int(tensor["tensorId"])]
            source.lists["__buffers__" if tensor.get("isBuffer") else "__parameters__"].append(tensor["name"])
        for attribute in entry.get("attributes", ()):
            index = int(attribute["id"])
            state[attribute["name"]] = self.value(self.attributes[index]) if index >= 0 else None
            if attribute["type"] == "Tensor":
                source.lists["__buffers__"].append(attribute["name"])
        state.update({child["name"]: self.module(child, depth + 1) for child in entry.get("submodules", ())})
        # torch 1.0 keeps the mode in a tensor.
        state["training"] = False
        source.attributes = {name: ast.Name("Any") for name in state}
        if "torchscriptArena" in entry:
            self.add_methods(source, entry["torchscriptArena"]["key"])
        if "__setstate__" in source.methods:
            return StoredObject(kind, self.value(self.attributes[int(entry["getStateAttributeId"])]))
        return StoredObject(kind, state)

    def add_methods(self, source: Class, file: str) -> None:
        if file in self.program.texts or not (file.startswith("code/") and file.endswith(".py")):
            raise Fault(f"its model.json names {file} as a module's own code")
        source.file = file
        for node in self.program.parse(file, self.archive.read(file)):
            if not isinstance(node, ast.FunctionDef):
                raise refusal(node, file)
            source.methods[node.name] = Function(node, file)

    def value(self, stored: Any) -> Any:
        """An attribute, with tensors in place of their numbers in the table."""
        match stored:
            case Reduced(Global(_, "build_tensor_from_id"), (int(index),)) | StoredObject(Global(_, "TensorID"), index):
                return self.tensors[index[0] if isinstance(index, tuple) else index]
            case StoredObject(Global(_, "IntList"), items):
                return self.value(items[0] if isinstance(items, tuple) else items)
            case Reduced(Global("torch.jit._pickle", _), (items, *_)):
                return self.value(items)
            case list() | tuple():
                return type(stored)(map(self.value, stored))
            case dict():
                return {key: self.value(item) for key, item in stored.items()}
        return stored
