"""Putting a run on its fast paths: rewritten graphs, and a frozen prefix that is computed once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitkit.core.isolation import unchanged
from jitkit.speed.graph_cache import GraphCache
from jitkit.speed.prefix import Halves, cut, holds
from jitkit.speed.products import fast_products
from jitkit.tasks.batches import Batches, SplitBatches
from jitkit.training.head_cache import cache_head_inputs
from jitkit.training.network import Network
from jitkit.training.recipe import Recipe
from jitkit_converters.torch_compat import exclusive

Forward = Callable[..., Any]

_MOST_REPLAYED_WEIGHTS = 12_000_000
"""Larger models keep the GPU busy anyway, and a graph holds its activations for good."""
_WORTH_REPLAYING = 32


@dataclass(frozen=True)
class Paths:
    train: Forward
    val: Forward
    choices: tuple[str, ...] = ()
    replayable: bool = False
    """Whether whole steps are to be replayed as CUDA graphs."""


@exclusive()
def accelerate(network: Network, train: Batches, val: Batches | None, recipe: Recipe, channels_last: bool) -> Paths:
    """With `channels_last`, weights may change their layout in memory while an epoch runs."""
    graphs = GraphCache(network.model, network.plain, recipe.fast and recipe.precision != "fp16" and not recipe.compile)
    budget = recipe.cache_mb << 20
    training = _prepare(network, graphs, train, recipe, budget, training=True)
    budget -= sum(feature.nbytes for feature in train.features or ())
    validation = _prepare(network, graphs, val, recipe, budget, training=False) if val else graphs
    if channels_last and train.features is None:
        network.channels_last, graphs.channels_last = graphs.weights, bool(graphs.weights)
    cached = [name for name, batches in (("training", train), ("validation", val)) if batches and batches.features]
    choices = (*graphs.rewrites, *(f"frozen layers cached for {name}" for name in cached))
    replayable = _is_replayable(network, graphs, train, recipe)
    return Paths(training, validation, (*choices, *["steps as CUDA graphs"] * replayable), replayable)


def _is_replayable(network: Network, graphs: GraphCache, train: Batches, recipe: Recipe) -> bool:
    """A step must launch the same kernels for every batch of a shape, which a captured forward pass shows."""
    plain = recipe.fast and not recipe.compile and recipe.accumulate == train.shard.count == 1
    fused = recipe.precision != "fp16" and recipe.optimizer != "rmsprop"
    small = sum(map(Tensor.numel, network.model.parameters())) <= _MOST_REPLAYED_WEIGHTS or bool(train.features)
    if train.device.type != "cuda" or not (plain and fused and small and isinstance(train, SplitBatches)):
        return False
    example, calls = next(train.examples(), ((), 0))
    with unchanged(network.model):
        network.model.train()
        return calls * recipe.epochs >= _WORTH_REPLAYING and graphs.graph(example) is not None


def _prepare(
    network: Network, graphs: GraphCache, batches: Batches, recipe: Recipe, budget: int, *, training: bool
) -> Forward:
    partly_frozen = any(treatment == "frozen" for _, _, treatment in network.rows())
    with unchanged(network.model), torch.set_grad_enabled(training):
        network.model.train(training)
        if isinstance(batches, SplitBatches):
            repeats = recipe.fast and partly_frozen and recipe.epochs > 1 and not batches.preprocessor.augment
            if repeats and (rest := _cache_prefix(network, graphs, batches, budget)):
                return rest
            uncut = repeats and not (batches.preprocessor.uniform and len(batches.probe()) == 1)
            if uncut and (rest := cache_head_inputs(network, batches, budget, graphs.onednn)):
                return rest
            batches.keep_on_device()
        for number, (example, calls) in enumerate(batches.examples()):
            if recipe.compile and training and number == 0:
                graphs.compile(example)
            else:
                graphs.prepare(example, calls * recipe.epochs)
    return graphs


def _cache_prefix(network: Network, graphs: GraphCache, batches: SplitBatches, budget: int) -> Forward | None:
    """Gives `batches` the features of its samples, and returns what takes those; or None, and changes nothing."""
    changing = [*network.optimized().values(), *network.changing_buffers]
    halves: dict[int, Halves] = {}
    for inputs, _ in batches.examples():
        example, graph = inputs[0], graphs.graph(inputs) if len(inputs) == 1 else None
        found = None if graph is None else cut(graph, changing)
        if graph is None or found is None or any(found.shapes != other.shapes for other in halves.values()):
            return None
        needed = sum(map(math.prod, found.shapes)) * max(example.element_size(), 4) * len(batches.source)
        if needed > budget or (not halves and (len(example) < 2 or not holds(found, graph, example))):
            return None
        halves[len(example)] = found
    if not halves:
        return None
    size, first = next(iter(halves.items()))
    with fast_products(graphs.onednn):
        batches.features = _features(first.prefix, batches, size)

    def rest(*features: Tensor) -> Any:
        with fast_products(graphs.onednn):
            return halves[len(features[0])].rest.forward(*features)

    return rest


@torch.no_grad()
def _features(prefix: Forward, batches: SplitBatches, size: int) -> list[Tensor]:
    """In batches of one size, the last filled up, so that a resumed run gets the same bits."""
    count, stores = len(batches.source), list[Tensor]()
    pieces = torch.arange(math.ceil(count / size) * size).clamp(max=count - 1).split(size)
    for start, prepared in zip(range(0, count, size), batches.prepared(pieces), strict=True):
        features = prefix(*prepared.inputs)
        stores = stores or [feature.new_empty(count, *feature.shape[1:]) for feature in features]
        for store, feature in zip(stores, features, strict=True):
            store[start : start + size] = feature[: count - start]
    return stores
