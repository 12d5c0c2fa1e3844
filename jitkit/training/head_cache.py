"""Training a head alone on inputs of many shapes, which share no graph to cut: what enters the head is cached."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from jitkit.adapt.features import LayerInput
from jitkit.core.difference import difference
from jitkit.core.state import find_state
from jitkit.core.tolerances import SPLIT_GRAPH
from jitkit.modalities.protocol import Inputs
from jitkit.speed.products import fast_products
from jitkit.tasks.batches import SplitBatches
from jitkit.training.network import Network

_PASS_SIZE = 256


@torch.no_grad()
def cache_head_inputs(
    network: Network, batches: SplitBatches, budget: int, onednn: bool
) -> Callable[..., Tensor] | None:
    """Gives `batches` the features of its samples, and returns what takes those; or None, and changes nothing."""
    weight, *biases = sorted(network.optimized().values(), key=Tensor.numel, reverse=True)
    state, probe, count = find_state(network.model), batches.probe(), len(batches.source)
    plain = state and state.is_pure and state.runs_whole_batches and not network.changing_buffers
    if not plain or network.low_rank or weight.dim() != 2 or [bias.dim() for bias in biases] not in ([], [1]):
        return None

    def run(inputs: Inputs, size: int, width: int) -> tuple[Tensor | None, Tensor]:
        with fast_products(onednn), LayerInput(weight) as seen:
            outputs = network.plain(*inputs)
        return seen.features(size, width), outputs

    for axis, width in enumerate(weight.shape):

        def rest(features: Tensor, axis: int = axis) -> Tensor:
            return functional.linear(features.to(weight.dtype), weight.movedim(axis, 1), *biases)

        fits = count * width * 4 <= budget and all(len(bias) == weight.shape[1 - axis] for bias in biases)
        features = run(probe, 4, width)[0] if fits else None
        # Other rows beside them, and other random numbers: neither may change a sample's scores.
        first_two = batches.inputs(torch.arange(2) % count)
        if features is None or not difference(rest(features[:2]), run(first_two, 2, width)[1]).within(SPLIT_GRAPH):
            continue
        pieces = torch.arange(count).split(_PASS_SIZE)
        parts = [part for piece in pieces for part in batches.preprocessor.parts(batches.source, piece)]
        store = features.new_empty(count, width)
        for part, prepared in zip(parts, batches.prepared(parts), strict=True):
            if (features := run(prepared.inputs, len(part), width)[0]) is None:
                return None
            store[part] = features
        batches.features = [store]
        return rest
    return None
