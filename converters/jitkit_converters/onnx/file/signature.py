"""The inputs and outputs that a graph declares."""

from onnx import GraphProto, TypeProto, ValueInfoProto

from jitkit_converters.onnx.file.tensors import PACKED_BITS, type_name
from jitkit_converters.onnx.ops.dtypes import DTYPES
from jitkit_converters.protocol import Axis, Signature, ValueSpec


def fed_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a caller gives. Old files list their weights as inputs too."""
    stored = {tensor.name for tensor in graph.initializer} | {item.values.name for item in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in stored]


def signature_of(graph: GraphProto) -> Signature:
    return Signature(tuple(map(spec_of, fed_inputs(graph))), tuple(map(spec_of, graph.output)))


def spec_of(value: ValueInfoProto) -> ValueSpec:
    kind = value.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        return ValueSpec(value.name, kind="other", required=kind != "optional_type")
    declared = value.type.tensor_type
    shape: list[Axis] = []
    for axis in declared.shape.dim:
        fixed = axis.HasField("dim_value") and axis.dim_value >= 0  # Paddle writes -1 for a free axis.
        shape.append(axis.dim_value if fixed else axis.dim_param or None)
    return ValueSpec(value.name, DTYPES.get(declared.elem_type), tuple(shape) if declared.HasField("shape") else None)


def unsupported_values(graph: GraphProto) -> list[str]:
    """The inputs and outputs whose elements torch has no type for."""
    values = [("input", value) for value in fed_inputs(graph)] + [("output", value) for value in graph.output]
    return [
        f"the {role} {value.name!r} of type {type_name(element)}"
        for role, value in values
        if (element := _element_type(value.type)) and (element not in DTYPES or element in PACKED_BITS)
    ]


def _element_type(declared: TypeProto) -> int:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type.elem_type
