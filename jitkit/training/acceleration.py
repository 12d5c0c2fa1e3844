"""Putting a run on its fast paths: rewritten graphs, and a frozen beginning that is computed once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jitkit.core.isolation import unchanged
from jitkit.speed.graph_cache import GraphCache
from jitkit.speed.prefix import Halves, cut, holds
from jitkit.tasks.batches import ImageBatches
from jitkit.training.network import Network
from jitkit.training.recipe import Recipe

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Paths:
    train: Forward
    val: Forward
    choices: tuple[str, ...] = ()


def accelerate(network: Network, train: ImageBatches, val: ImageBatches | None, recipe: Recipe, relay: bool) -> Paths:
    """With `relay`, weights may change their layout in memory while an epoch runs."""
    rewrite = recipe.fast and recipe.precision == "fp32" and not recipe.compile
    programs = GraphCache(network.model, network.plain, rewrite)
    budget = recipe.cache_mb << 20
    training = _prepare(network, programs, train, recipe, budget, training=True)
    budget -= sum(feature.nbytes for feature in train.features or ())
    validation = _prepare(network, programs, val, recipe, budget, training=False) if val else programs
    if relay and train.features is None:
        network.channels_last, programs.relaid = programs.weights, bool(programs.weights)
    cached = [name for name, batches in (("training", train), ("validation", val)) if batches and batches.features]
    return Paths(training, validation, (*programs.rewrites, *(f"frozen layers cached for {name}" for name in cached)))


def _prepare(
    network: Network, programs: GraphCache, batches: ImageBatches, recipe: Recipe, budget: int, *, training: bool
) -> Forward:
    partly_frozen = any(treatment == "frozen" for _, _, treatment in network.rows())
    with unchanged(network.model), torch.set_grad_enabled(training):
        network.model.train(training)
        if recipe.fast and partly_frozen and recipe.epochs > 1 and not batches.augment:
            rest = _cache_prefix(network, programs, batches, budget)
            if rest is not None:
                return rest
        batches.keep_on_device()
        for size, calls in Counter(batches.own_sizes()).items():
            example = batches.inputs(torch.arange(size))
            if recipe.compile and training and size == batches.own_sizes()[0]:
                programs.compile(example)
            else:
                programs.prepare(example, calls * recipe.epochs)
    return programs


def _cache_prefix(network: Network, programs: GraphCache, batches: ImageBatches, budget: int) -> Forward | None:
    """Gives `batches` the features of its samples, and returns what takes those; or None, and changes nothing."""
    changing = [*network.optimized().values(), *network.changing_buffers]
    halves: dict[int, Halves] = {}
    for size in dict.fromkeys(batches.own_sizes()):
        example = batches.inputs(torch.arange(size))
        graph = programs.graph(example)
        found = None if graph is None else cut(graph, changing)
        if graph is None or found is None or any(found.shapes != other.shapes for other in halves.values()):
            return None
        needed = sum(map(math.prod, found.shapes)) * example.element_size() * len(batches.split)
        if needed > budget or (not halves and (size < 2 or not holds(found, graph, example))):
            return None
        halves[size] = found
    size, first = next(iter(halves.items()))
    batches.features = _features(first.prefix, batches, size)
    return lambda *features: halves[len(features[0])].rest.forward(*features)


@torch.no_grad()
def _features(prefix: Forward, batches: ImageBatches, size: int) -> list[Tensor]:
    """In fixed batches, so that a resumed run gets the same bits."""
    count, stores = len(batches.split), list[Tensor]()
    for start, inputs in zip(range(0, count, size), batches.padded_inputs(size), strict=True):
        features = prefix(inputs)
        stores = stores or [feature.new_empty(count, *feature.shape[1:]) for feature in features]
        for store, feature in zip(stores, features, strict=True):
            store[start : start + size] = feature[: count - start]
    return stores
