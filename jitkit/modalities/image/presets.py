"""Guessing how a model wants its pixels, and why it may be doing no better than chance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core.devices import device_of
from jitkit.core.intercept import running_statistics
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state
from jitkit.data.split import Split
from jitkit.modalities.image.layout import Layout
from jitkit.modalities.image.normalization import PRESETS, Normalization
from jitkit.modalities.protocol import Inputs, Judge
from jitkit.probing.outputs import find_output
from jitkit_converters.errors import JitkitError

_SAMPLES = 256
_PIXELS = 1 << 20  # Fewer samples of large images, so that the trial takes seconds.


@dataclass(frozen=True)
class _Sample:
    """Some images that are tried in several ways."""

    layout: Layout
    positions: Tensor
    pixels: Tensor
    pixel_max: float

    @staticmethod
    def of(model: nn.Module, layout: Layout, split: Split) -> _Sample:
        count = min(max(_PIXELS // math.prod(layout.image), 32), _SAMPLES)
        positions = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:count]
        pixels = split.images.take(split.rows[positions], layout.image).to(device_of(model))
        return _Sample(layout, positions, pixels, split.images.pixel_max)

    def batches(self, norm: Normalization, size: int = 64) -> Iterator[Inputs]:
        return ((self.layout.arranged(part, self.pixel_max, norm),) for part in self.pixels.split(size))


def guess_normalization(
    model: nn.Module, layout: Layout, split: Split, judge: Judge | None
) -> tuple[Normalization, str]:
    """A preset and the reason: the one that scores best, else the one that fits the first BatchNorm."""
    if not layout.dtype.is_floating_point:
        return PRESETS["raw"], "the model takes integers"
    colour, sample = layout.image[0] == 3, _Sample.of(model, layout, split)
    presets = [preset for preset in PRESETS.values() if colour or preset.name != "imagenet"]
    if judge is not None:
        tried = {preset: judge(sample.batches(preset), sample.positions) for preset in presets}
        top = max(tried.values(), key=lambda trial: trial.score)
        if top.above_chance:
            # Scaling the input often leaves the answers alone, but not the confidence in them.
            best = min((p for p in presets if tried[p].score >= top.score - 0.02), key=lambda p: tried[p].loss)
            return best, f"the best preset on {len(sample.pixels)} samples, with {tried[best].score:.1%} right"
    usual = PRESETS["imagenet" if colour and _class_count(model, layout) >= 1000 else "unit"]
    state = find_state(model)
    if state is None or state.runs_whole_batches:
        gaps = {p: _gap(model, next(sample.batches(p, 32))) for p in presets if not colour or p.name != "mnist"}
        closest = min(gaps, key=lambda preset: gaps[preset])
        if gaps[closest] < gaps[usual] - (2.0 if usual.name == "imagenet" else 0.5):
            return closest, "it fits the statistics of the model's first BatchNorm best"
    return usual, "the usual one for such a model; the samples do not tell"


def near_chance_warning(
    model: nn.Module, layout: Layout, norm: Normalization, split: Split, judge: Judge
) -> str | None:
    sample = _Sample.of(model, layout, split)
    if len(sample.pixels) < 30:
        return None
    trial = judge(sample.batches(norm), sample.positions)
    if trial.above_chance or trial.score > 0.75:
        return None
    ways = {"inverted": sample.pixel_max - sample.pixels.float()}
    if sample.pixels.shape[2] == sample.pixels.shape[3]:
        ways["transposed"] = sample.pixels.transpose(2, 3)
    tried = {how: judge(replace(sample, pixels=pixels).batches(norm), sample.positions) for how, pixels in ways.items()}
    found = "".join(f" It gets {t.score:.0%} with the images {how}." for how, t in tried.items() if t.above_chance)
    return (
        f"The model starts near chance ({trial.score:.0%} on a sample). That is normal if it is untrained or the task "
        "is new. Otherwise the likely causes are the normalisation (--normalize), inverted or transposed images "
        f"(--invert, --transpose), or another label order.{found}"
    )


def _class_count(model: nn.Module, layout: Layout) -> int:
    try:
        output = find_output(model, (layout.noise(3, device_of(model)),))
    except JitkitError:
        return 0
    return output.num_classes if output.rank == 2 else 0


def _gap(model: nn.Module, inputs: Inputs) -> float:
    with evaluating(model), _FirstBatchNorm() as first:
        model(*inputs)
    return first.gap if first.gap is not None and math.isfinite(first.gap) else math.inf


class _FirstBatchNorm(TorchFunctionMode):
    """How far the input of the first trained BatchNorm is from the statistics that it stores."""

    gap: float | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        statistics = running_statistics(function, args, kwargs or {})
        if self.gap is None and len(statistics) == 2 and statistics[0].any():
            mean, variance = statistics
            own_variance, own_mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), 1)
            spread = ((own_variance + 1e-8) / (variance + 1e-8)).log().abs()
            self.gap = float((spread + (own_mean - mean).abs() / (variance + 1e-8).sqrt()).median())
        return function(*args, **(kwargs or {}))
