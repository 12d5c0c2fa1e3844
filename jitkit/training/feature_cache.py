"""Computing a model's frozen layers once for each sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitkit.adapt.features import LayerInput
from jitkit.core.difference import difference
from jitkit.core.state import find_state
from jitkit.core.tolerances import SPLIT_GRAPH
from jitkit.modalities.protocol import Inputs
from jitkit.speed.graph_cache import GraphCache, contiguous, shapes_of
from jitkit.speed.prefix import Halves, cuts, holds
from jitkit.tasks.batches import Batches, SplitBatches, digest_of
from jitkit.tasks.protocol import Batch
from jitkit.training.network import Network

Forward = Callable[..., Any]
Refill = Callable[[Iterable[Batch]], None]

_PASS_SIZE = 256
_WORTH_HASHING = 1_000_000
"""Fewer frozen weights, if none is a convolution's, run faster than a sample is looked up."""
_ENTRY_BYTES = 1024
_EPOCHS_OF_FILLING = 4
"""A sample of a short last batch is met again later. The limit bounds what a resumed run reads again."""


@dataclass(frozen=True)
class Cached:
    forward: Forward
    """Takes the batches' inputs, which for a split are now its features."""
    nbytes: int
    refill: Refill | None = None
    """Takes the batches that a resumed run has behind it: a feature's last bits may depend on its place in a batch."""


def cache_features(network: Network, graphs: GraphCache, batches: Batches, budget: int) -> Cached | None:
    """None where nothing can be cached in `budget` bytes; then nothing is changed."""
    if not isinstance(batches, SplitBatches):
        return _by_content(network, graphs, batches, budget)
    one_tensor = batches.preprocessor.uniform and len(batches.probe()) == 1
    at_head = None if one_tensor else _at_head(network, graphs, batches, budget)
    return at_head or _at_cut(network, graphs, batches, budget)


def _at_cut(network: Network, graphs: GraphCache, batches: SplitBatches, budget: int) -> Cached | None:
    count, examples = len(batches.source), [inputs for inputs, _ in batches.examples()]
    if not examples or (first := _halves(network, graphs, examples[0], budget // count)) is None:
        return None
    size = len(examples[0][0])
    rests = {size: first.rest}
    for inputs in examples[1:]:
        if (same := next((each for each in _cuts(network, graphs, inputs) if each.rows == first.rows), None)) is None:
            return None
        rests[len(inputs[0])] = same.rest
    # In batches of one size, the last filled up, so that a resumed run gets the same bits.
    pieces = torch.arange(math.ceil(count / size) * size).clamp(max=count - 1).split(size)

    def rest(*features: Tensor) -> Any:
        return contiguous(graphs.run(rests[len(features[0])].forward, *features))

    return _stored(batches, pieces, lambda inputs, _: graphs.run(first.prefix, *inputs), rest)


@torch.no_grad()
def _at_head(network: Network, graphs: GraphCache, batches: SplitBatches, budget: int) -> Cached | None:
    """A head that trains alone needs no graph, which inputs of many shapes would not share: its input is watched."""
    weight, *biases = sorted(network.optimized().values(), key=Tensor.numel, reverse=True)
    state, count = find_state(network.model), len(batches.source)
    plain = state and state.is_pure and state.runs_whole_batches and not network.changing_buffers
    if not plain or network.low_rank or weight.dim() != 2 or [bias.dim() for bias in biases] not in ([], [1]):
        return None

    def prefix(width: int, inputs: Inputs, size: int) -> list[Tensor]:
        def watched() -> Tensor | None:
            with LayerInput(weight) as seen:
                network.plain(*inputs)
            return seen.features(size, width)

        return [] if (features := graphs.run(watched)) is None else [features]

    def rest(axis: int, features: Tensor) -> Tensor:
        return functional.linear(features.to(weight.dtype), weight.movedim(axis, 1), *biases)

    for axis, width in enumerate(weight.shape):
        fits = count * width * 4 <= budget and all(len(bias) == weight.shape[1 - axis] for bias in biases)
        if fits and (features := prefix(width, batches.probe(), 4)):
            # Other rows beside them, and other random numbers: neither may change a sample's scores.
            scores = graphs.run(network.plain, *batches.inputs(torch.arange(2) % count))
            if isinstance(scores, Tensor) and difference(rest(axis, features[0][:2]), scores).within(SPLIT_GRAPH):
                pieces = torch.arange(count).split(_PASS_SIZE)
                parts = [part for piece in pieces for part in batches.preprocessor.parts(batches.source, piece)]
                return _stored(batches, parts, partial(prefix, width), partial(rest, axis))
    return None


@torch.no_grad()
def _stored(
    batches: SplitBatches, pieces: Sequence[Tensor], prefix: Callable[[Inputs, int], Sequence[Tensor]], rest: Forward
) -> Cached | None:
    """Gives `batches` the features of its samples, unless `prefix` has none for some. A piece may end in repeats."""
    stores: list[Tensor] = []
    for piece, prepared in zip(pieces, batches.prepared(pieces), strict=True):
        if not (features := prefix(prepared.inputs, len(piece))):
            return None
        stores = stores or [feature.new_empty(len(batches.source), *feature.shape[1:]) for feature in features]
        positions = piece.unique_consecutive()
        for store, feature in zip(stores, features, strict=True):
            store[positions] = feature[: len(positions)]
    batches.features = stores
    return Cached(rest, sum(store.nbytes for store in stores))


def _by_content(network: Network, graphs: GraphCache, batches: Batches, budget: int) -> Cached | None:
    """A loader's samples have no numbers, so they are known by their bytes, as they come."""
    frozen = [shape for _, shape, treatment in network.rows() if treatment == "frozen"]
    costly = any(len(shape) > 2 for shape in frozen) or sum(map(math.prod, frozen)) >= _WORTH_HASHING
    if not costly or batches.device.type != "cpu" or batches.shard.count > 1:
        return None
    example = batches.probe()
    if not all(shape and shape[0] for shape in shapes_of(example)) or not _samples_recur(batches, example):
        return None
    most = (len(batches) + 1) * len(example[0])  # With a last batch that the loader drops.
    if (halves := _halves(network, graphs, example, budget // most - _ENTRY_BYTES)) is None:
        return None
    cache = _ContentCache(graphs, halves, shapes_of(example), most, _EPOCHS_OF_FILLING * len(batches))
    return Cached(cache, (halves.nbytes + _ENTRY_BYTES) * most, cache.refill)


def _samples_recur(batches: Batches, example: Inputs) -> bool:
    """Whether the beginnings of two epochs share a sample. Shuffled, and not augmented, they would share eight."""
    shapes, count = shapes_of(example), math.ceil(math.sqrt(8 * len(batches) / len(example[0])))

    def keys(seed: int) -> set[str]:
        some = (batch.inputs for batch in islice(batches.epoch(seed), count))
        return {key for inputs in some if shapes_of(inputs) == shapes for key in _keys(inputs)}

    return not keys(1).isdisjoint(keys(2))


def _keys(inputs: Inputs) -> list[str]:
    return [digest_of(row) for row in zip(*inputs, strict=True)]


class _ContentCache:
    """Keeps the features of at most `most` samples, from the first `calls` batches."""

    def __init__(self, graphs: GraphCache, halves: Halves, shapes: Hashable, most: int, calls: int) -> None:
        self._graphs, self._halves, self._shapes, self._most, self._calls = graphs, halves, shapes, most, calls
        self._known: dict[str, list[Tensor]] = {}

    def __call__(self, *inputs: Any) -> Any:
        if (features := self._features(inputs)) is None:
            return self._graphs(*inputs)
        return contiguous(self._graphs.run(self._halves.rest.forward, *features))

    def refill(self, batches: Iterable[Batch]) -> None:
        for batch in takewhile(lambda _: self._calls > 0, batches):
            self._features(batch.inputs)

    @torch.no_grad()
    def _features(self, inputs: Inputs) -> Sequence[Tensor] | None:
        self._calls -= 1
        if shapes_of(inputs) != self._shapes or any(each.requires_grad for each in inputs):
            return None
        keys = _keys(inputs)
        if all(key in self._known for key in keys):
            return [torch.stack(rows) for rows in zip(*(self._known[key] for key in keys), strict=True)]
        if self._calls < 0 or len(self._known) >= self._most:
            return None
        with torch.autocast("cpu", enabled=False):  # As for a split, and alike within a step and in `refill`.
            features: Sequence[Tensor] = contiguous(self._graphs.run(self._halves.prefix, *inputs))
        for row, key in enumerate(keys):
            if key not in self._known and len(self._known) < self._most:
                self._known[key] = [feature[row].clone() for feature in features]
        return features


def _halves(network: Network, graphs: GraphCache, example: Inputs, room: int) -> Halves | None:
    """`room` is in bytes for each sample."""
    fitting = (halves for halves in _cuts(network, graphs, example) if halves.nbytes <= room)
    return next((each for each in fitting if graphs.run(holds, each, graphs.graph(example), example)), None)


def _cuts(network: Network, graphs: GraphCache, example: Inputs) -> list[Halves]:
    graph = graphs.graph(example)
    return [] if graph is None else cuts(graph, [*network.optimized().values(), *network.changing_buffers])
