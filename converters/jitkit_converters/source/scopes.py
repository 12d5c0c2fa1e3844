"""Splitting one flat graph back into the calls of the modules that made it."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from jitkit_converters.export import nodes
from jitkit_converters.source.tree import Part, held_by, scope_of
from jitkit_converters.torch_compat import size_expr

_SIZE = torch.ops.aten.sym_size.int


@dataclass(eq=False)
class Call:
    """One run of a module's code."""

    part: Part
    steps: list[Node | Call] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: Any = None
    """A node, or a tuple of them; the root returns whatever the model does."""
    conditions: nodes.Conditions = ()
    """Those that hold for all of it, which its caller checks."""

    def nodes(self) -> Iterator[Node]:
        for step in self.steps:
            yield from step.nodes() if isinstance(step, Call) else (step,)


def split_into_calls(graph: Graph, root: Part, axis_names: dict[str, str]) -> dict[Part, list[Call]]:
    """The calls of each module, in their order."""
    for node in graph.nodes:
        if node.target is operator.getitem and isinstance(node.args[0], Node):
            node.meta["scope"] = scope_of(node.args[0])
    _Sizes(graph, axis_names).localise()
    top = Call(root, inputs=list(graph.find_nodes(op="placeholder")), outputs=graph.output_node().args[0])
    calls: dict[Part, list[Call]] = defaultdict(list, {root: [top]})
    open_calls: list[tuple[str, Call]] = [("", top)]
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        scope = scope_of(node)
        while [key for key, _ in open_calls[1:]] != [key for key, _ in scope[: len(open_calls) - 1]]:
            open_calls.pop()
        for key, part in scope[len(open_calls) - 1 :]:
            calls[part].append(call := Call(part))
            open_calls[-1][1].steps.append(call)
            open_calls.append((key, call))
        open_calls[-1][1].steps.append(node)
    for call in (call for each in calls.values() for call in each if call is not top):
        _connect(call)
    return dict(calls)


def _connect(call: Call) -> None:
    inside = dict.fromkeys(call.nodes())
    levels = zip(*map(nodes.conditions, inside), strict=False)
    call.conditions = tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    needed = [
        each
        for node in inside
        for each in (*node.all_input_nodes, *(test for test, _ in nodes.conditions(node)[len(call.conditions) :]))
    ]
    outer = [each for each in dict.fromkeys(needed) if each not in inside and not _is_own(each, call.part)]
    call.inputs = sorted(outer, key=lambda each: each.op == "get_attr" or not isinstance(nodes.value(each), Tensor))
    results = [node for node in inside if any(user not in inside for user in node.users)]
    call.outputs = results[0] if len(results) == 1 else tuple(results)


def _is_own(node: Node, part: Part) -> bool:
    held = held_by(node)
    return nodes.is_training_flag(node) or (held is not None and held.owner.within(part))


class _Sizes:
    """The exporter reads each size once, at the top. Here each module reads it from a tensor of its own."""

    def __init__(self, graph: Graph, axis_names: dict[str, str]) -> None:
        self._graph, self._axis_names = graph, axis_names
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._visible: dict[Any, dict[Node, None]] = defaultdict(dict)
        self._made: dict[Any, Node] = {}
        for node in graph.nodes:
            for each in (*node.all_input_nodes, node):
                is_tensor = isinstance(nodes.value(each), Tensor)
                if is_tensor and not nodes.conditions(each) and each.op != "get_attr":
                    self._visible[scope_of(node)][each] = None

    def localise(self) -> None:
        for user in list(self._graph.nodes):
            if user.op == "call_function" and not self._is_size(user):
                for size in filter(self._is_size, user.all_input_nodes):
                    user.replace_input_with(size, self._local(size, user))
        nodes.remove_unused(self._graph)

    def _is_size(self, node: Node) -> bool:
        is_arithmetic = node.op == "call_function" and not node.kwargs and node.target is not nodes.choose
        return isinstance(nodes.value(node), SymInt) and (node.target is _SIZE or is_arithmetic)

    def _local(self, size: Node, user: Node) -> Node:
        key = (scope_of(user), nodes.conditions(user), size_expr(nodes.value(size)))
        if key not in self._made:
            self._made[key] = self._make(size, user)
        return self._made[key]

    def _make(self, size: Node, user: Node) -> Node:
        wanted = size_expr(nodes.value(size))
        lengths = [
            (tensor, axis, size_expr(length))
            for tensor in self._visible[scope_of(user)]
            if self._position[tensor] < self._position[user]
            for axis, length in enumerate(nodes.value(tensor).shape)
            if isinstance(length, SymInt)
        ]
        for tensor, axis, length in lengths:
            if length == wanted:
                return self._add(size, user, _SIZE, (), {"self": tensor, "dim": axis})
        if size.target is not _SIZE:
            args = torch.fx.map_arg(size.args, lambda each: self._local(each, user) if self._is_size(each) else each)
            return self._add(size, user, size.target, args, {})
        for tensor, axis, length in lengths:
            if (factor := length / wanted).is_Integer:
                whole = self._add(size, user, _SIZE, (), {"self": tensor, "dim": axis})
                return self._add(size, user, operator.floordiv, (whole, int(factor)), {})
        return size

    def _add(self, size: Node, user: Node, target: Any, args: Any, kwargs: dict[str, Any]) -> Node:
        with self._graph.inserting_before(user):
            node = self._graph.call_function(target, args, kwargs)
        node.meta.update(val=nodes.value(size), scope=scope_of(user), conditions=nodes.conditions(user))
        node.meta["label"] = self._axis_names.get(str(nodes.value(size)), "size")
        return node
