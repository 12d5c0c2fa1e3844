"""Traced paths as steps without side effects, in which the same computation is the same object on every path."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node, map_arg

from jitkit_converters import torch_compat
from jitkit_converters.export import nodes
from jitkit_converters.export.errors import CaptureError
from jitkit_converters.export.paths import MARK
from jitkit_converters.torch_compat import OpOverload, tree_flatten, tree_leaves

aten = torch.ops.aten


@dataclass(eq=False)
class Step:
    """A call. Without a target, it is what the graph is given: `args` holds a position, a name or a constant."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    value: Any = None
    """A stand-in for the result."""
    modules: dict[str, Any] = field(default_factory=dict)
    """The exporter's record of the submodule calls within which it runs."""

    @property
    def is_number(self) -> bool:
        """A number is computed again wherever it is needed, since a branch takes and gives only tensors."""
        return self.target is not None and isinstance(self.value, torch.SymInt | torch.SymFloat | torch.SymBool)

    @property
    def is_stored(self) -> bool:
        return self.target is None and not isinstance(self.args[0], int)


@dataclass(frozen=True)
class Route:
    """One path: the steps before each decision and after the last, and what each decision tests."""

    segments: list[list[Step]]
    conditions: list[Step]
    outputs: list[Any]


def read_by(items: Any) -> Iterator[Step]:
    """The steps in `items`, with what a number is computed from in place of the number."""
    for leaf in tree_leaves(items):
        if isinstance(leaf, Step):
            yield from read_by((leaf.args, leaf.kwargs)) if leaf.is_number else (leaf,)


def routes(programs: Iterable[ExportedProgram], training: bool) -> list[Route]:
    programs = list(programs)
    try:
        interned: dict[Any, Step] = {}
        return [_Reader(interned, training).read(program) for program in programs]
    except _SideEffect:
        if training:
            raise CaptureError("its branches write into tensors that they share.") from None
    interned = {}
    return [_Reader(interned, training).read(program.run_decompositions({})) for program in programs]


class _SideEffect(Exception):
    """A call writes into a tensor that is read under another name."""


class _Reader:
    def __init__(self, interned: dict[Any, Step], training: bool) -> None:
        self._interned, self._training = interned, training
        self._seen: Counter[Any] = Counter()
        self._segments: list[list[Step]] = [[]]
        self._conditions: list[Step] = []

    def read(self, program: ExportedProgram) -> Route:
        signature, given, position = program.graph_signature, [], 0
        for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
            source: Any = position if spec.kind == InputKind.USER_INPUT else spec.target
            position += spec.kind == InputKind.USER_INPUT
            key = source
            if spec.kind == InputKind.CONSTANT_TENSOR:
                source = program.constants[source]
                if torch_compat.LIFTED_TENSOR in key:
                    key = (source.dtype, source.shape, repr(source.tolist()))
            given.append(self._interned.setdefault(key, Step(None, (source,), value=nodes.value(node))))
        kinds = [spec.kind for spec in signature.output_specs]
        if {*kinds} - {OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION}:
            raise CaptureError("it both branches on its input's values and keeps state. Pass the state in and out.")
        results = zip(self._inline(program.graph_module, given), kinds, strict=True)
        return Route(
            self._segments, self._conditions, [each for each, kind in results if kind == OutputKind.USER_OUTPUT]
        )

    def _inline(self, source: GraphModule, given: Iterable[Any]) -> list[Any]:
        made: dict[Node, Any] = dict(zip(source.graph.find_nodes(op="placeholder"), given, strict=True))
        for node in source.graph.nodes:
            if node.op == "get_attr":
                made[node] = getattr(source, node.target)
            elif node.op == "call_function":
                args, kwargs = nodes.plain_output(map_arg((node.args, node.kwargs), made.__getitem__))
                made[node] = self._call(node, args, kwargs)
        results: Any = source.graph.output_node().args[0]
        return list(map_arg(results, made.__getitem__))

    def _call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target = node.target
        if target is torch_compat.ASSERT_ASYNC and args[1] == MARK:
            is_number = args[0].target is aten.scalar_tensor.default
            self._conditions.append(args[0].args[0] if is_number else args[0])
            self._segments.append([])
            return None
        if nodes.operator_name(node) in nodes.BOOKKEEPING:
            return None
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            results = self._inline(args[1], args[2:])
            return [each if args[0] else self._detached(each) for each in results]
        if args and isinstance(args[0], list) and not isinstance(target, OpOverload) and len(args) == 2:
            return args[0][args[1]]
        if nodes.mutates(node) and not (self._training and _updates_a_buffer(node, args)):
            target = _without_side_effect(node)
        return self._add(Step(target, args, kwargs, nodes.value(node), node.meta.get("nn_module_stack", {})))

    def _detached(self, step: Any) -> Any:
        if not isinstance(step, Step) or not isinstance(step.value, Tensor):
            return step
        return self._add(Step(aten.detach.default, (step,), {}, step.value, step.modules))

    def _add(self, step: Step) -> Step:
        leaves, structure = tree_flatten((step.args, step.kwargs))
        key = (step.target, str(structure), *map(_identity, leaves))
        if step.is_number:
            return self._interned.setdefault(key, step)
        # Two calls of dropout on one tensor are two steps.
        self._seen[key] += 1
        step = self._interned.setdefault((key, self._seen[key], tuple(step.modules)), step)
        self._segments[-1].append(step)
        return step


def _identity(leaf: Any) -> Any:
    return (
        leaf if isinstance(leaf, Step) else leaf.print_readable(False) if isinstance(leaf, GraphModule) else repr(leaf)
    )


def _updates_a_buffer(node: Node, args: tuple[Any, ...]) -> bool:
    """As BatchNorm counts its batches."""
    return not node.users and isinstance(args[0], Step) and args[0].is_stored


def _without_side_effect(node: Node) -> OpOverload:
    """`relu` for `relu_`, provided that nothing reads the overwritten tensor afterwards."""
    assert isinstance(node.target, OpOverload)
    name, written = nodes.operator_name(node), node.args[0]
    pure: OpOverload | None = getattr(
        getattr(aten, name.removesuffix("_"), None), torch_compat.overload_name(node.target), None
    )
    if (
        pure is None
        or torch_compat.schema_of(pure).is_mutable
        or not isinstance(written, Node)
        or _names(pure) != _names(node.target)
    ):
        raise _SideEffect
    if name == "detach_":
        return pure
    before = nodes.value(written)
    earlier = [other for other in node.graph.nodes if other < node]
    aliases = [
        other
        for other in earlier
        if any(torch_compat.shares_memory(before, x) for x in tree_leaves(nodes.value(other)))
    ]
    if any(alias.op == "placeholder" or any(user > node for user in alias.users) for alias in aliases):
        raise _SideEffect
    # Written in place, a result keeps its dtype whatever the other operands are.
    args, kwargs = map_arg((node.args, node.kwargs), nodes.value)
    if name == "copy_" or pure(*args, **kwargs).dtype != before.dtype:
        raise _SideEffect
    return pure


def _names(op: OpOverload) -> list[str]:
    return [argument.name for argument in torch_compat.schema_of(op).arguments][1:]
