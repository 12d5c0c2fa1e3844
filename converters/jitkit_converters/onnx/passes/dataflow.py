"""A graph as the steps from which `learned.places` tells what was learned."""

from collections.abc import Iterator

from jitkit_converters.learned.places import Kind, Step
from jitkit_converters.onnx.passes import control, quantized
from jitkit_converters.onnx.passes.graph import VIEWS, Graph, Node

_OPERATORS = {
    Kind.VIEW: " ".join(VIEWS) + " Cast CastLike Split Neg Dropout QuantizeLinear DequantizeLinear",
    Kind.SCALE: "Mul QLinearMul",
    Kind.DIVIDE: "Div",
    Kind.SHIFT: "Add Sub Sum QLinearAdd",
    Kind.JOIN: "Concat QLinearConcat ScatterND",
    Kind.SQUASH: "Tanh Sigmoid Softmax Exp Clip Softplus Softsign HardSigmoid QLinearSigmoid QLinearSoftmax",
    Kind.RECIPROCAL: "Reciprocal",
    Kind.LOOKUP: "Gather GatherElements GatherND",
    Kind.NORM: "BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization "
    "SimplifiedLayerNormalization LpNormalization MeanVarianceNormalization",
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names.split()}


def steps_of(graph: Graph, varying: set[str]) -> Iterator[Step]:
    for node in graph.walk():
        if node.op_type == "If":
            yield from (Step(Kind.VIEW, (inner,), (outer,)) for inner, outer in control.results_of(node))
        elif node.bodies:
            inside = {_kind(inner, varying) for body in node.bodies.values() for inner in body.walk()}
            results = [name for body in node.bodies.values() for name in body.outputs]
            read = tuple(name for name in (*node.reads, *results) if name in varying)
            yield Step(Kind.OPAQUE if Kind.LAYER in inside else Kind.OTHER, read, node.outputs)
        elif node.op_type not in ("Shape", "Size"):
            kind, grouped = _kind(node, varying), node.attributes.get("group", 1) != 1
            yield Step(kind, node.inputs[:1] if kind is Kind.VIEW else node.reads, node.outputs, grouped)


def _kind(node: Node, varying: set[str]) -> Kind:
    kind, operator = _KINDS.get(node.op_type), node.operator
    if (kind is Kind.LOOKUP or node.op_type == "Pow") and node.inputs[0] in varying:
        return Kind.VIEW
    if kind is Kind.DIVIDE and node.inputs[0] not in varying:  # How exporters spell rsqrt.
        return Kind.RECIPROCAL
    has_weights = operator is not None and bool(operator.weights or operator.learned)
    is_layer = has_weights or any(operand.is_weight for operand in quantized.operands(node).values())
    return kind or (Kind.LAYER if is_layer else Kind.OTHER)
