"""A graph for any batch size from code that only works sample by sample."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from jitkit_converters.capture.program import Capture, Example, capture, export, in_mode, quiet, stored_tensors
from jitkit_converters.capture.recurrent import RECURRENT

_WITHOUT_BATCHING_RULE = (*RECURRENT, torch.ops.aten.scaled_dot_product_attention.default)


def capture_samplewise(module: nn.Module, example: Example, batch_axes: Collection[str]) -> Capture:
    """Captures one sample, and maps that graph over the batch. The result knows eval mode only."""
    leaves, structure = pytree.tree_flatten(example.inputs)
    axes = tuple(next((axis for axis, name in free.items() if name in batch_axes), None) for free in example.free)
    first = [leaf if axis is None else leaf.narrow(axis, 0, 1) for leaf, axis in zip(leaves, axes, strict=True)]
    others = tuple({axis: name for axis, name in free.items() if name not in batch_axes} for free in example.free)
    single = replace(example, inputs=structure.unflatten(first), free=others)
    with quiet():
        table = torch.export.default_decompositions()
        program = export(module, single, training=False)
        program = program.run_decompositions({op: table[op] for op in _WITHOUT_BATCHING_RULE if op in table})
    with in_mode(module, False), torch.no_grad():
        output_axes = list(map(_grown_axis, *(pytree.tree_leaves(module(*each.inputs)) for each in (single, example))))

    def forward(self: nn.Module, *inputs: Any) -> Any:
        stored = stored_tensors(self, program)
        samples = [
            leaf if axis is None else leaf.unsqueeze(axis + 1)
            for leaf, axis in zip(pytree.tree_leaves(inputs), axes, strict=True)
        ]
        stacked = torch.vmap(lambda *given: program.graph_module(*stored, *given), axes)(*samples)
        results = [
            each[0] if axis is None else each.movedim(0, axis).squeeze(axis + 1)
            for each, axis in zip(stacked[-len(output_axes) :], output_axes, strict=True)
        ]
        return program.call_spec.out_spec.unflatten(results)

    return capture(module, example, forward)


def _grown_axis(single: Any, several: Any) -> int | None:
    pairs = zip(getattr(single, "shape", ()), getattr(several, "shape", ()), strict=False)
    return next((axis for axis, (one, more) in enumerate(pairs) if one != more), None)
