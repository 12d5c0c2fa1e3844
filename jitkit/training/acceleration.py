"""Putting a run on its fast paths: rewritten graphs, cached features and CUDA graphs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from jitkit.core.isolation import unchanged
from jitkit.speed.graph_cache import GraphCache
from jitkit.tasks.batches import Batches, SplitBatches
from jitkit.training.feature_cache import Cached, Forward, Refill, cache_features
from jitkit.training.network import Network
from jitkit.training.recipe import Recipe
from jitkit_converters.torch_compat import exclusive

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
    refill: Refill | None = None


@exclusive()
def accelerate(network: Network, train: Batches, val: Batches | None, recipe: Recipe, channels_last: bool) -> Paths:
    """With `channels_last`, weights may change their layout in memory while an epoch runs."""
    graphs = GraphCache(network.model, network.plain, recipe.fast and recipe.precision != "fp16" and not recipe.compile)
    budget = recipe.cache_mb << 20
    training = _prepare(network, graphs, train, recipe, budget, training=True)
    budget -= training.nbytes
    validation = _prepare(network, graphs, val, recipe, budget, training=False) if val else Cached(graphs, 0)
    if channels_last and train.features is None:
        network.channels_last, graphs.channels_last = graphs.weights, bool(graphs.weights)
    replayable = _is_replayable(network, graphs, train, recipe)
    caches = {"training": training, "validation": validation}
    cached = [f"frozen layers cached for {name}" for name, cache in caches.items() if cache.forward is not graphs]
    choices = (*graphs.rewrites, *cached, *["steps as CUDA graphs"] * replayable)
    return Paths(training.forward, validation.forward, choices, replayable, training.refill)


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
) -> Cached:
    partly_frozen = any(treatment == "frozen" for _, _, treatment in network.rows())
    with unchanged(network.model), torch.set_grad_enabled(training):
        network.model.train(training)
        repeats = recipe.fast and partly_frozen and recipe.epochs > 1 and not batches.preprocessor.augment
        if repeats and (cache := cache_features(network, graphs, batches, budget)):
            return cache
        if isinstance(batches, SplitBatches):
            batches.keep_on_device()
        for number, (example, calls) in enumerate(batches.examples()):
            if recipe.compile and training and number == 0:
                graphs.compile(example)
            else:
                graphs.prepare(example, calls * recipe.epochs)
    return Cached(graphs, 0)
