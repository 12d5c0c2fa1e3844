"""The bodies by which the specification defines operators, and the types that some of those bodies depend on."""

from collections import deque
from collections.abc import Iterable

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, ValueInfoProto

from jitkit_converters.onnx.passes.graph import Node


def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


class Types:
    """The type of each value. Few files need any, so inference runs only when one is asked for."""

    def __init__(self) -> None:
        self._types: dict[str, TypeProto] = {}
        self._waiting: deque[tuple[Node, list[AttributeProto]] | tuple[str, str]] = deque()

    def declare(self, name: str, value: ValueInfoProto | None) -> None:
        if value is not None and value.type.WhichOneof("value"):
            self._types[name] = value.type

    def declare_tensor(self, name: str, data_type: int, shape: Iterable[int]) -> None:
        self._types[name] = onnx.helper.make_tensor_type_proto(data_type, list(shape))

    def note(self, node: Node, attributes: Iterable[AttributeProto]) -> None:
        self._waiting.append((node, list(attributes)))

    def note_like(self, name: str, other: str) -> None:
        """`name` has the element type of `other`, unless the file declares it."""
        self._waiting.append((name, other))

    def of(self, name: str) -> TypeProto | None:
        while self._waiting:
            match self._waiting.popleft():
                case (Node() as node, list() as attributes):
                    self._infer(node, attributes)
                case (str() as value, str() as other) if other in self._types:
                    element = self._types[other].tensor_type.elem_type
                    like = onnx.helper.make_tensor_type_proto(element, None) if element else self._types[other]
                    self._types.setdefault(value, like)
        return self._types.get(name)

    def _infer(self, node: Node, attributes: list[AttributeProto]) -> None:
        schema = schema_of(node.domain, node.op_type, node.opset)
        if schema is None or not all(name in self._types for name in node.inputs if name):
            return
        inputs = {name: self._types[name] for name in node.inputs if name}
        imports = [onnx.helper.make_opsetid(node.domain, node.opset)]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, _proto(node, attributes), inputs, opset_imports=imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return
        for name, declared in inferred.items():
            if declared.WhichOneof("value"):
                self._types.setdefault(name, declared)


def specified_body(node: Node, attributes: list[AttributeProto], types: Types) -> FunctionProto | None:
    """The function that the specification gives for a node, with the defaults of its attributes."""
    schema = schema_of(node.domain, node.op_type, node.opset)
    if schema is None:
        return None
    proto = _proto(node, attributes)
    kinds = {name: item.type.value for name, item in schema.attributes.items()}  # type: ignore[attr-defined]
    takes_inputs = schema.min_input <= len(node.inputs) <= schema.max_input
    if not takes_inputs or any(kinds.get(item.name) != item.type for item in attributes):
        return None
    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        serialized = schema.get_function_with_opset_version(_nearest(versions, node.opset))  # type: ignore[attr-defined]
    elif versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        inputs = [types.of(name) if name else TypeProto() for name in node.inputs]
        known = [declared.SerializeToString() for declared in inputs if declared is not None]
        if len(known) < len(inputs):
            return None
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _nearest(versions, node.opset), proto.SerializeToString(), known
        )
    else:
        return None
    body = FunctionProto.FromString(serialized)
    body.attribute_proto.extend(item.default_value for item in schema.attributes.values() if item.default_value.name)
    return body if body.node else None


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _proto(node: Node, attributes: list[AttributeProto]) -> NodeProto:
    return NodeProto(
        op_type=node.op_type, domain=node.domain, input=node.inputs, output=node.outputs, attribute=attributes
    )
