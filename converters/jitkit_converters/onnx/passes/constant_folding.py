"""Computing small constants once, at load: the shapes, pads and scales that exporters build from pieces."""

import math

from torch import Tensor

from jitkit_converters.onnx.passes import acceptance
from jitkit_converters.onnx.passes.graph import VIEWS, Graph, Node

_MAX_ELEMENTS = 256
_GROWING = frozenset({"ConstantOfShape", "Expand", "Tile"})
_FOLDED = VIEWS | _GROWING | {"Cast", "CastLike", "Concat", "Gather", "Shape", "Size", "ReduceProd", "Where", "Not"}
_FOLDED |= {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Sqrt", "Floor", "Ceil", "Min", "Max", "Equal", "Less", "Greater"}


def fold(graph: Graph, constants: dict[str, Tensor]) -> Graph:
    """The graph less the nodes whose results are now in `constants`."""

    def rule(node: Node) -> list[Node]:
        result = _evaluate(node, constants) if node.op_type in _FOLDED and len(node.outputs) == 1 else None
        if result is None:
            return [node]
        constants[node.outputs[0]] = result
        return []

    return graph.rewrite(rule)


def _evaluate(node: Node, constants: dict[str, Tensor]) -> Tensor | None:
    operator = node.operator
    if node.domain or operator is None or "training" in acceptance.interface(operator.function).keywords:
        return None
    if not all(name in constants and constants[name].numel() <= _MAX_ELEMENTS for name in node.reads):
        return None
    try:
        inputs = [constants.get(name) for name in node.inputs]
        values = [x.tolist() if x is not None and index in operator.static else x for index, x in enumerate(inputs)]
        if node.op_type in _GROWING and math.prod(constants[node.inputs[-1]].flatten().tolist()) > _MAX_ELEMENTS:
            return None
        result = operator.function(*values, **node.attributes)
    except (RuntimeError, ValueError, IndexError, TypeError):
        return None  # The node may lie in a branch that is never taken; if it runs, its error is reported then.
    return result.contiguous() if result.numel() <= _MAX_ELEMENTS else None
