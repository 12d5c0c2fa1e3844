"""Stored methods as the steps from which `learned.places` tells what was learned. A constant is known by its index."""

import ast
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from jitkit_converters.learned.places import Kind, Step
from jitkit_converters.torchscript.file.syntax import (
    Function,
    argument,
    assignments,
    attribute_of,
    constant_of,
    literal_of,
    operator_of,
)

_OPERATORS = {
    Kind.LAYER: "mv dot vdot inner outer ger kron tensordot linalg_matmul linalg_vecdot linalg_multi_dot chain_matmul "
    "addmv addbmm baddbmm addr conv_tbc cdist cosine_similarity scaled_dot_product_attention deform_conv2d",
    Kind.LOOKUP: "embedding embedding_bag",
    Kind.NORM: "layer_norm group_norm rms_norm batch_norm instance_norm",
    Kind.VIEW: "t transpose permute view reshape expand expand_as repeat to contiguous unsqueeze squeeze slice select "
    "flatten unflatten narrow view_as reshape_as type_as view_as_complex view_as_real conj numpy_T mT movedim tile "
    "chunk split split_with_sizes unbind clone neg pow square dropout __interpolate",
    Kind.SCALE: "mul addcmul",
    Kind.DIVIDE: "div true_divide",
    Kind.SHIFT: "add sub rsub",
    Kind.JOIN: "cat concat stack",
    Kind.SQUASH: "tanh sigmoid softmax softplus exp clamp clip hardtanh hardsigmoid",
    Kind.RECIPROCAL: "rsqrt reciprocal",
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names.split()}
_SELECTIONS = {"index", "index_select", "gather", "take"}
_GROUPS = {"conv1d": 6, "conv2d": 6, "conv3d": 6, "_convolution": 8, "convolution": 8}
_SIZES = {"size", "dim", "numel", "len", "shape", "dtype", "device", "layout", "zeros_like", "ones_like", "new_zeros"}
_UNKNOWN = "what an attribute or an earlier round of a loop holds"


@dataclass
class Dataflow:
    layers: Collection[str]
    """Further operators that have weights."""
    steps: list[Step] = field(default_factory=list)
    inputs: set[Hashable] = field(default_factory=set)
    varying: set[Hashable] = field(default_factory=lambda: {_UNKNOWN})

    def add(self, method: Function) -> None:
        variables: dict[str, tuple[Hashable, ...]] = {name: ((method, name),) for name in method.arguments[1:]}
        self.inputs.update(value for (value,) in variables.values())
        self.varying.update(self.inputs)
        loops = [node for node in method.nodes if isinstance(node, ast.For | ast.While)]
        looped = {name for loop in loops for node in ast.walk(loop) for name, _ in assignments(node)}
        values: dict[ast.AST, tuple[Hashable, ...]] = {}

        def of(nodes: Iterable[ast.AST]) -> tuple[Hashable, ...]:
            parts = (variables.get(node.id, ()) if type(node) is ast.Name else values.get(node, ()) for node in nodes)
            return tuple(dict.fromkeys(value for part in parts for value in part))

        for node in method.nodes:
            if isinstance(node, ast.stmt):
                for name, value in assignments(node):
                    is_carried = name in looped and name not in method.definitions
                    variables[name] = (*of([ast.Name(name), value]), *[_UNKNOWN] * is_carried)
            elif (index := constant_of(node)) is not None:
                values[node] = (index,)
            elif type(node) is ast.Call and (operator := operator_of(node)):
                read = of([*node.args, *node.keywords])
                if operator in ("aten::append", "aten::_set_item") and node.args and type(node.args[0]) is ast.Name:
                    variables[node.args[0].id] = read
                values[node] = self._step(node, operator, of(node.args[:1]), read)
            elif isinstance(node, ast.expr) and attribute_of(node) and method.own_attribute(node):
                values[node] = (_UNKNOWN,)
            else:
                values[node] = of(ast.iter_child_nodes(node))

    def _step(
        self, call: ast.Call, operator: str, first: tuple[Hashable, ...], read: tuple[Hashable, ...]
    ) -> tuple[Hashable, ...]:
        name = operator.partition("::")[2].removesuffix("_")
        kind = _KINDS.get(name, Kind.LAYER if operator in self.layers else Kind.OTHER)
        if name in _SELECTIONS:
            kind = Kind.LOOKUP if self.varying.isdisjoint(first) else Kind.VIEW
        elif operator.startswith(("quantized::linear", "quantized::conv", "quantized::emb", "aten::quantized_")):
            kind = Kind.OPAQUE
        read = first if kind is Kind.VIEW else read
        if name in _SIZES or not read:
            return ()
        groups = literal_of(argument(call, _GROUPS[name], "groups")) if name in _GROUPS else None
        self.steps.append(Step(kind, read, (call,), groups not in (None, 1)))
        if not self.varying.isdisjoint(read):
            self.varying.add(call)
        return (call,)
