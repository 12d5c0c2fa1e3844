"""Parsing an ONNX file, and finding the nodes and tensors in it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from jitkit_converters.errors import JitkitError

MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's own limit; larger models keep their weights in external data."""

Slot = TensorProto | AttributeProto
"""Where numbers are stored: a tensor, or an attribute that holds floats."""

Site = tuple[GraphProto | FunctionProto, NodeProto]
"""A node with the graph that it lies in."""

_FIELD_TYPES = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}


class DamageError(Exception):
    """What is wrong inside a file. Whoever opened the file adds its name and the next step."""


def damaged(path: Path, cause: object) -> JitkitError:
    return JitkitError(f"{path} is a damaged ONNX file: {cause}.\nDownload, copy or export it again.")


def parse(path: Path) -> ModelProto:
    """The model in a file, with its external data left unread."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise JitkitError(f"{path} is over 2 GiB, which no ONNX file can be.\nExport it with external data.")
        model = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise JitkitError(f"Cannot read {path}: {error.strerror}.\nCheck the path and its permissions.") from error
    except DecodeError as error:
        raise damaged(path, "it is cut short or corrupt, or its graphs nest too deeply to parse") from error
    if not model.graph.output:
        raise damaged(path, "it holds no graph with an output")
    if model.ir_version >= 3 and not model.opset_import:
        raise damaged(path, "it names no opset, so it was probably cut short after its graph")
    return model


def domain_of(proto: NodeProto | FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    declared = {domain_of(entry): entry.version for entry in owner.opset_import}
    return declared or ({"": 1} if isinstance(owner, ModelProto) else {})


def scopes(model: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    """Every graph, subgraph and local function."""
    waiting: list[GraphProto | FunctionProto] = [*model.functions, model.graph]
    while waiting:
        scope = waiting.pop()
        yield scope
        waiting.extend(item.g for node in scope.node for item in node.attribute if item.HasField("g"))


def sites(model: ModelProto) -> list[Site]:
    """Every node. A position in this list finds the same node in a copy of the model."""
    return [(scope, node) for scope in scopes(model) for node in scope.node]


def slots(model: ModelProto) -> list[Slot]:
    """Every place that stores numbers. A position in this list finds the same place in a copy of the model."""
    found: list[Slot] = []
    for scope in scopes(model):
        attributes = [item for node in scope.node for item in node.attribute]
        sparse = [item.sparse_tensor for item in attributes if item.HasField("sparse_tensor")]
        if isinstance(scope, GraphProto):
            found.extend(scope.initializer)
            sparse.extend(scope.sparse_initializer)
        else:
            attributes.extend(scope.attribute_proto)
        found.extend(item.t for item in attributes if item.HasField("t"))
        found.extend(item for item in attributes if item.floats or item.name == "value_float")
        found.extend(part for tensor in sparse for part in (tensor.values, tensor.indices))
    return found


def tensor_slots(model: ModelProto) -> list[TensorProto]:
    return [slot for slot in slots(model) if isinstance(slot, TensorProto)]


def attribute_value(attribute: AttributeProto) -> Any:
    """An attribute as Python values, with text decoded; tensors and graphs stay protos."""
    if attribute.type == AttributeProto.UNDEFINED:  # The first IR version had no type field.
        filled = [field.name for field, _ in attribute.ListFields() if field.name in _FIELD_TYPES]
        attribute.type = _FIELD_TYPES[filled[0]] if filled else AttributeProto.INTS
        value = attribute_value(attribute)
        attribute.ClearField("type")
        return value
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return list(map(text, value))
    return text(value) if isinstance(value, bytes) else value


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is no UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
