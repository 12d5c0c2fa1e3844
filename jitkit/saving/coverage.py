"""Inputs that lead a graph through both sides of each of its branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from jitkit.core.isolation import evaluating
from jitkit.probing.running import cloned
from jitkit.probing.samples import Samples
from jitkit.probing.values import with_leaf
from jitkit_converters.export.nodes import graph_modules
from jitkit_converters.export.program import Capture, stored_tensors
from jitkit_converters.torch_compat import tree_leaves

_COND = torch.ops.higher_order.cond
_FOR_FLOATS: list[Callable[[Tensor], Tensor]] = [
    *(lambda x, factor=factor: x * factor for factor in (-1, 10, -10, 0.1, -0.1, 0, 100, -100)),
    lambda x: x - x.mean(),
    lambda x: x.abs(),
    lambda x: -x.abs(),
]
_FOR_OTHERS: list[Callable[[Tensor], Tensor]] = [torch.zeros_like, torch.ones_like, lambda x: x + x, lambda x: x // 2]


def inputs_for_branches(captured: Capture, samples: Samples) -> tuple[list[tuple[Any, ...]], int]:
    """Inputs each of which takes a side that none before it took, and how many sides are left."""
    root = captured.program.graph_module
    branches = [(module, node) for module in graph_modules(root) for node in module.graph.nodes if node.target is _COND]
    left = {module.get_submodule(side.target) for module, node in branches for side in node.args[1:3]}
    found = []
    for inputs in _candidates(samples):
        if not left:
            break
        taken: set[GraphModule] = set()
        # What the model refuses proves nothing.
        with suppress(Exception), evaluating(captured.module):
            given = cloned(tree_leaves(inputs))
            _Follower(root, taken).run(*stored_tensors(captured.module, captured.program), *given)
            if left & taken:
                found.append(inputs)
                left -= taken
    return found, len(left)


def _candidates(samples: Samples) -> Iterator[tuple[Any, ...]]:
    yield samples.inputs
    for seed, batch in enumerate((2, 1)):
        inputs = samples.make(samples.sizes(batch), seed)
        yield inputs
        for index, leaf in enumerate(tree_leaves(inputs)):
            if isinstance(leaf, Tensor):
                for change in _FOR_FLOATS if leaf.is_floating_point() else _FOR_OTHERS:
                    with suppress(RuntimeError):  # Not every dtype has each of them.
                        yield with_leaf(inputs, index, change(leaf))


class _Follower(Interpreter):
    def __init__(self, module: GraphModule, taken: set[GraphModule]) -> None:
        super().__init__(module)
        self._taken = taken

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is not _COND:
            return target(*args, **kwargs)
        condition, if_true, if_false, operands = args
        self._taken.add(side := if_true if condition else if_false)
        return _Follower(side, self._taken).run(*operands)
