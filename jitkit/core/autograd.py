"""Walking the autograd graph."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor


def backward_nodes(outputs: Iterable[Any], stop_at: Collection[str] = ()) -> set[Any]:
    """The nodes behind the tensors among `outputs`, up to those with a name in `stop_at`."""
    pending, seen = [value.grad_fn for value in outputs if isinstance(value, Tensor)], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.name() not in stop_at:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return seen


def reached_leaves(outputs: Iterable[Any], stop_at: Collection[str] = ()) -> set[int]:
    """The ids of the tensors that a gradient can reach. Its values would not tell: a dead ReLU gives zeros, too."""
    return {id(node.variable) for node in backward_nodes(outputs, stop_at) if hasattr(node, "variable")}
