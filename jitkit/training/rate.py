"""The rate, measured on the model: how far one step moves the outputs on another batch, as a share of their spread."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from jitkit.adapt.usage import requiring_grad
from jitkit.core.devices import device_of, seed_devices
from jitkit.core.isolation import unchanged
from jitkit.tasks.batches import Batches
from jitkit.training.history import Start
from jitkit.training.network import Network
from jitkit.training.recipe import Recipe
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves

_FOR_ALL_WRONG = 2.2
"""The share for a model that gets everything wrong. It falls in proportion as the model has more to lose."""
_DEEP_LAYERS, _DEEP_CAUTION, _MOST_WHEN_DEEP = 12, 0.4, 0.6
"""A deep model has more to forget, and learns a small data set by heart at any rate."""
_UNDER_A_RANDOM_HEAD = 0.4
_SHORT_RUN = 256
"""Beyond this many steps, an untrained network ends better with shorter ones."""
_LEAST_SPREAD = 0.4
"""Fresh layers give outputs near 0, which have to grow."""
_SMALL_SHARE = 0.05
"""Behind a normalisation the movement levels off, so it is measured near this share and taken as linear."""
_STEADY_STEP = {"sgd": 8.0, "rmsprop": 3.0}
"""How much further than Adam's these optimizers' steps reach, once they have built up."""
_LOWEST, _FROM_SCRATCH, _UNMEASURED = 1e-7, (1e-3, 0.02), 1e-4


@dataclass(frozen=True)
class Outset:
    headroom: float
    """As `Task.headroom` gives it."""
    samples: int
    untrained: bool
    start: Start


def measured_rates(
    network: Network, batches: Batches, recipe: Recipe, outset: Outset
) -> tuple[float, float | None, str]:
    """The peak rate, the body's where that differs, and the reason."""
    tensors, probe = network.optimized(), _Probe(network, batches, recipe)
    # Large batches have steadier gradients, and much data makes up for what a long step breaks.
    steady = min(max((recipe.batch_size or 32) * recipe.accumulate / 32, 0.5), 8) ** 0.25
    share = (_FOR_ALL_WRONG * outset.headroom + 0.15 * min(outset.samples / 50_000, 1)) * steady
    if outset.untrained and not recipe.head_only:
        solved = outset.start == "solved head"
        steps = recipe.epochs * outset.samples / ((recipe.batch_size or 32) * recipe.accumulate)
        patient = _FOR_ALL_WRONG * (_SHORT_RUN / max(steps, _SHORT_RUN)) ** 0.5
        rate = probe.rate(tensors.values(), max(share, 1) if solved else patient, _LEAST_SPREAD)
        return min(max(rate, 0 if solved else _FROM_SCRATCH[0]), _FROM_SCRATCH[1]), None, "for an untrained network"
    if outset.start == "random head" or recipe.body_lr is not None:
        with suppress(JitkitError):
            network.head = network.head or batches.task.head(network.model, batches.probe())
        if head := _among(tensors, network.head):
            rate = probe.rate(head.values(), share, _LEAST_SPREAD)
            body = [tensor for name, tensor in tensors.items() if name not in head]
            body_rate = probe.rate(body, _UNDER_A_RANDOM_HEAD * steady) if body and recipe.body_lr is None else rate
            return rate, body_rate if body_rate < rate else None, "measured on the head"
    if sum(p.dim() > 1 for p in network.model.parameters()) > _DEEP_LAYERS and not recipe.head_only:
        caution = min(max(_DEEP_CAUTION * (outset.samples / 200) ** 0.25, _DEEP_CAUTION), 1)
        share = min(share * caution, _MOST_WHEN_DEEP * steady)
    return probe.rate(tensors.values(), share), None, f"one step moves the outputs by {share:.2g} of their spread"


def _among(tensors: Mapping[str, Tensor], names: set[str]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.rsplit(".lora_")[0] in names}


class _Probe:
    """The direction of a first step on one batch, and the outputs on a second."""

    def __init__(self, network: Network, batches: Batches, recipe: Recipe) -> None:
        self._network, self._optimizer = network, recipe.optimizer
        some = list(islice(batches.epoch(recipe.seed), 2))
        tensors, self._inputs = list(network.optimized().values()), some[-1].inputs
        with requiring_grad(network.model, network.trained.values()), torch.enable_grad(), unchanged(network.model):
            loss = batches.task.loss(self._run(some[0].inputs), some[0].targets)
            gradients = torch.autograd.grad(loss, tensors, allow_unused=True)
        self._steps = {
            id(tensor): gradient if recipe.optimizer == "sgd" else gradient.div(gradient.abs() + 1e-8)
            for tensor, gradient in zip(tensors, gradients, strict=True)
            if gradient is not None
        }
        self._outputs = self._outputs_now()
        spreads = [y - (y.mean(0) if y.dim() and len(y) > 1 else y.mean()) for y in self._outputs]
        self._spread = _size(spreads) or _size(self._outputs)

    def rate(self, tensors: Iterable[Tensor], share: float, least_spread: float = 0.0) -> float:
        moving, spread = [t for t in tensors if id(t) in self._steps], max(self._spread, least_spread)
        rate, slope = 1e-5, math.nan
        for _ in range(3):
            moved = self._movement(moving, rate) / spread if spread else math.nan
            slope = moved / rate
            if not moved >= 0 or _SMALL_SHARE / 30 < moved < _SMALL_SHARE * 3:
                break
            rate *= min(_SMALL_SHARE / (moved or 1e-9), 100)
        found = share / slope / _STEADY_STEP.get(self._optimizer, 1) if 0 < slope < math.inf else _UNMEASURED
        return float(f"{min(max(found, _LOWEST), 0.05):.1e}")

    @torch.no_grad()
    def _movement(self, tensors: list[Tensor], rate: float) -> float:
        kept = [tensor.clone() for tensor in tensors]
        try:
            for tensor in tensors:
                tensor.sub_(self._steps[id(tensor)], alpha=rate)
            outputs = self._outputs_now()
        finally:
            for tensor, value in zip(tensors, kept, strict=True):
                tensor.copy_(value)
        return _size([y - old for y, old in zip(outputs, self._outputs, strict=False) if y.shape == old.shape])

    @torch.no_grad()
    def _outputs_now(self) -> list[Tensor]:
        with unchanged(self._network.model):
            leaves = tree_leaves(self._run(self._inputs))
        return [y.clone() for y in leaves if isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex())]

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        """Dropout drops the same each time."""
        self._network.model.train()
        seed_devices(0, device_of(self._network))
        return self._network.plain(*inputs)


def _size(tensors: list[Tensor]) -> float:
    """The root mean square of all their elements."""
    count = sum(map(Tensor.numel, tensors))
    return math.sqrt(sum(float(t.abs().float().square().sum()) for t in tensors) / count) if count else 0.0
