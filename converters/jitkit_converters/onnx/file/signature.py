"""The inputs and outputs that a graph declares."""

from onnx import GraphProto, TensorProto, TypeProto, ValueInfoProto

from jitkit_converters.onnx.file.protos import text
from jitkit_converters.onnx.file.tensors import PACKED_BITS
from jitkit_converters.onnx.ops.dtypes import DTYPES, type_name
from jitkit_converters.protocol import Axis, Signature, ValueSpec


def fed_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a caller gives. Old files list their weights as inputs too."""
    stored = {tensor.name for tensor in graph.initializer} | {item.values.name for item in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in stored]


def signature_of(graph: GraphProto) -> Signature:
    return Signature(tuple(map(spec_of, fed_inputs(graph))), tuple(map(spec_of, graph.output)), _class_labels(graph))


def _class_labels(graph: GraphProto) -> tuple[str, ...]:
    """Those of a ZipMap or a classifier, or those that an ArgMax picks from. The last one decides."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    decisions = {name for node in graph.node if node.op_type == "ArgMax" for name in node.output}
    found: list[list[bytes | int]] = []
    for node in (node for node in graph.node if node.domain == "ai.onnx.ml"):
        found += [[*item.strings, *item.ints] for item in node.attribute if str(item.name).startswith("classlabels")]
        picks = node.op_type == "ArrayFeatureExtractor" and decisions.intersection(node.input[1:])
        if picks and (table := stored.get(node.input[0])):
            found.append([*table.string_data, *table.int32_data, *table.int64_data])
    labels = next(filter(None, reversed(found)), [])
    return tuple(str(label) if isinstance(label, int) else text(label) for label in labels)


def label_tables(graph: GraphProto) -> dict[str, list[str]]:
    """The stored lists of strings that are only picked from, as class labels are."""
    tables = {t.name: t for t in graph.initializer if t.data_type == TensorProto.STRING and len(t.dims) == 1}
    for node in graph.node if tables else ():
        for name in node.input[node.op_type == "ArrayFeatureExtractor" :]:
            tables.pop(name, None)
    return {name: list(map(text, table.string_data)) for name, table in tables.items()}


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
    has_names = label_tables(graph) or any(
        item.name == "classlabels_strings" for n in graph.node for item in n.attribute
    )
    outputs = [value for value in graph.output if not (has_names and _element_type(value.type) == TensorProto.STRING)]
    values = [("input", value) for value in fed_inputs(graph)] + [("output", value) for value in outputs]
    return [
        f"the {role} {value.name!r} of type {type_name(element)}"
        for role, value in values
        if (element := _element_type(value.type)) and (element not in DTYPES or element in PACKED_BITS)
    ]


def _element_type(declared: TypeProto) -> int:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared.tensor_type.elem_type
