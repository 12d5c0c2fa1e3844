"""Finding where an export at one batch size wrote that size into the graph. All of it is a guess: see `batch`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.batch import batch_size
from jitkit_converters.onnx.passes.graph import INITIAL_STATES, Graph, Node, Reference
from jitkit_converters.protocol import Signature

_SHAPE_INPUT = {"Reshape": 1, "Resize": 3}


@dataclass(frozen=True)
class Literal:
    """An input of a node that has the batch size in it."""

    index: int
    axis: int
    is_shape: bool
    """Whether the input is a shape whose entry `axis` is a multiple of the batch size, or a tensor with that axis."""


def fixed_batch(signature: Signature) -> int | None:
    shape = next((spec.shape for spec in signature.inputs if spec.shape), None)
    if shape is None or not isinstance(shape[0], int) or shape[0] < 1:
        return None
    # Beside a free axis, a first axis above 1 is more likely time, as in a recurrent layer, than the batch.
    return shape[0] if shape[0] == 1 or all(isinstance(size, int) for size in shape) else None


def scaled(shape: list[Any], *, axis: int, stored: int) -> list[Any]:
    return [*shape[:axis], shape[axis] // stored * batch_size(stored), *shape[axis + 1 :]]


def repeated(x: Tensor, *, axis: int, stored: int) -> Tensor:
    size = batch_size(stored)
    if x.ndim <= max(axis, 1) or x.shape[axis] != stored or (isinstance(size, int) and size == stored):
        return x
    return x.narrow(axis, 0, 1).expand(*x.shape[:axis], size, *x.shape[axis + 1 :])


class Finder:
    def __init__(self, graph: Graph, constants: Mapping[str, Tensor], batch: int) -> None:
        self._varying, self._producers, self._consumers = graph.varying(), graph.producers(), graph.consumers()
        self._constants, self._batch = constants, batch
        self._computed = self._varying | graph.varying(
            name for node in graph.walk() if node.op_type == "Shape" for name in node.outputs
        )

    def literals(self, node: Node) -> Iterator[Literal]:
        if node.step or node.domain or self._varying.isdisjoint(node.inputs):
            return
        if node.op_type in _SHAPE_INPUT and node.inputs[0] in self._varying:
            axis = self._batch_axis(node)
            if axis is not None:
                yield Literal(_SHAPE_INPUT[node.op_type], axis, is_shape=True)
        elif node.op_type == "Concat" and node.attributes.get("axis", 1) != 0:
            fixed = [index for index, name in enumerate(node.inputs) if name not in self._computed]
            yield from (Literal(index, 0, is_shape=False) for index in fixed)
        for index in INITIAL_STATES.get(node.op_type, ()):
            if node.input(index) and node.inputs[index] not in self._computed:
                yield Literal(index, 1 - node.attributes.get("layout", 0), is_shape=False)

    def shape(self, node: Node) -> list[int] | None:
        """The shape that a node asks for, if it is a constant."""
        stored = self._constants.get(node.input(_SHAPE_INPUT[node.op_type]))
        return node.attributes.get("shape") if stored is None else stored.flatten().tolist()

    def _batch_axis(self, node: Node) -> int | None:
        shape = self.shape(node)
        if shape is None:
            joined = self._producers.get(node.input(_SHAPE_INPUT[node.op_type]))
            first = self._constants.get(joined.inputs[0]) if joined and joined.op_type == "Concat" else None
            return 0 if first is not None and first.flatten()[:1].tolist() == [self._batch] else None
        if not shape or shape[0] <= 0 or node.attributes.get("axes", [0])[0] != 0:
            return None
        if shape[0] != self._batch and len(shape) > 2 and (shape[1] == self._batch or self._moves_second_axis(node)):
            return 1 if shape[1] > 0 else None  # Time comes first, as in torch's attention.
        is_free = shape[0] != self._batch and -1 in shape
        return None if is_free or shape[0] % self._batch else 0

    def _moves_second_axis(self, node: Node) -> bool:
        orders = [after.attributes.get("perm") for after in self._consumers[node.outputs[0]]]
        return [1, 0, 2] in orders or [1, 2, 0] in orders


def with_free_batch(graph: Graph, constants: dict[str, Tensor], batch: int) -> Graph:
    finder = Finder(graph, constants, batch)

    def rule(node: Node) -> Iterator[Node]:
        for literal in list(finder.literals(node)):
            name = f"{node.key}\0batch{literal.index}"
            settings = {"axis": literal.axis, "stored": batch}
            source = node.input(literal.index)
            if source:
                node = node.with_input(literal.index, name)
            else:
                source = f"{name}\0stored"
                constants[source] = torch.tensor(node.attributes["shape"])
                node = replace(node, attributes={"shape": Reference(name)})
            repair = Node("", (source,), (name,), settings, node.label, step=repeated)
            yield replace(repair, step=scaled, step_static=(0,)) if literal.is_shape else repair
        yield node

    return graph.rewrite(rule)
