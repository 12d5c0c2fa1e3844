"""A model's graph with its functions expanded, its nodes in order, and every value under a name of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jitkit_converters.onnx.ops import registry
from jitkit_converters.protocol import ValueSpec

VIEWS = frozenset({"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Slice"})
"""Operators that only rearrange the elements of their first input."""
INITIAL_STATES = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
"""The inputs at which recurrent layers take their states."""


@dataclass(frozen=True)
class Reference:
    """An attribute that is a value of the graph, such as a weight."""

    name: str


@dataclass(frozen=True)
class Node:
    op_type: str
    inputs: tuple[str, ...]
    """An omitted input or output is the empty string."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""
    """How messages name the node."""
    domain: str = ""
    opset: int = 0
    site: int | None = None
    """Its position in `protos.sites`, unless it comes from a function or a rewrite."""
    bodies: Mapping[str, Graph] = field(default_factory=dict)
    step: Callable[..., Any] | None = None
    """What the node computes, if it is control flow or a rewrite made it."""
    step_static: Container[int] = ()
    """The inputs that `step` takes as Python values."""

    @property
    def operator(self) -> registry.Operator | None:
        return None if self.step else registry.find(self.domain, self.op_type, self.opset)

    @property
    def static(self) -> Container[int]:
        return operator.static if (operator := self.operator) else self.step_static

    @property
    def key(self) -> str:
        """One of its outputs: a name that no other node has."""
        return max(self.outputs)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that the node needs, those that its bodies take from outside included."""
        referenced = [value.name for value in self.attributes.values() if isinstance(value, Reference)]
        captured = [name for body in self.bodies.values() for name in body.captured]
        return (*filter(None, self.inputs), *referenced, *captured)

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def with_input(self, index: int, name: str) -> Node:
        return replace(self, inputs=(*self.inputs[:index], name, *self.inputs[index + 1 :]))


@dataclass(frozen=True)
class Graph:
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    declared_outputs: tuple[ValueSpec, ...] = ()

    @cached_property
    def captured(self) -> tuple[str, ...]:
        """The values that the graph reads and does not make: stored tensors, and those of graphs around it."""
        own = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return tuple(name for name in dict.fromkeys(read) if name not in own)

    def walk(self) -> Iterator[Node]:
        """Every node, each after those of its bodies."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.walk()
            yield node

    def rewrite(self, rule: Callable[[Node], Iterable[Node]]) -> Graph:
        """Put what `rule` gives in the place of each node, in the order of `walk`."""
        nodes: list[Node] = []
        for node in self.nodes:
            bodies = {name: body.rewrite(rule) for name, body in node.bodies.items()}
            nodes.extend(rule(replace(node, bodies=bodies) if bodies else node))
        return replace(self, nodes=tuple(nodes))

    def pruned(self) -> Graph:
        """The graph less the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                bodies = {name: body.pruned() for name, body in node.bodies.items()}
                kept.append(replace(node, bodies=bodies) if bodies else node)
                needed.update(kept[-1].reads)
        return replace(self, nodes=tuple(reversed(kept)))

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.walk() for name in node.outputs if name}

    def consumers(self) -> defaultdict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.walk():
            for name in filter(None, node.inputs):
                found[name].append(node)
        return found

    def varying(self, sources: Iterable[str] | None = None) -> set[str]:
        """The values that depend on the elements of `sources`, not just on their shapes: by default, of all inputs."""
        if sources is None:
            bodies = [body for node in self.walk() for body in node.bodies.values()]
            sources = [name for graph in (self, *bodies) for name in graph.inputs]
        found = set(sources)
        for node in self.walk():
            read = node.inputs[:1] if node.op_type in VIEWS or node.op_type == "CastLike" else node.reads
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(read):
                found.update(filter(None, node.outputs))
        return found


def reachable(starts: Iterable[str], edges: Mapping[str, list[str]]) -> set[str]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        for name in edges.get(waiting.pop(), ()):
            if name not in found:
                found.add(name)
                waiting.append(name)
    return found
