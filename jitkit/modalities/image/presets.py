"""Guessing how a model wants its pixels, and why it may be doing no better than chance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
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
from jitkit.modalities.protocol import Inputs, Judge, Trial
from jitkit.probing.maps import MapSpec, find_scores
from jitkit_converters.errors import JitkitError

_SAMPLES = 256
_PIXELS = 1 << 20  # Fewer samples of large images, so that the trial takes seconds.
_LARGE_IMAGE = 400 * 400
_BENCHMARK_CLASSES = (19, 21, 150)
"""Of Cityscapes, Pascal VOC and ADE20K, whose segmenters are built on ImageNet's backbones."""
_CLEAR_GAP = 0.5
_CLEAR_LEAD = 0.2
_MASTERED = 0.85


@dataclass(frozen=True)
class Sample:
    """Some images that are tried in several ways."""

    layout: Layout
    positions: Tensor
    pixels: Tensor
    pixel_max: float

    @staticmethod
    def positions_in(split: Split, layout: Layout) -> Tensor:
        least = 32 if math.prod(layout.image[1:]) <= _LARGE_IMAGE else 8
        count = min(max(_PIXELS // math.prod(layout.image), least), _SAMPLES)
        return torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:count]

    def batches(self, norm: Normalization, size: int = 64) -> Iterator[Inputs]:
        return ((self.layout.arranged(part, self.pixel_max, norm),) for part in self.pixels.split(size))


def guess_normalization(model: nn.Module, sample: Sample, judge: Judge | None) -> tuple[Normalization, str, bool]:
    """A preset, the reason, and whether that is more than a guess.

    The first BatchNorm's statistics rule presets out, and accuracy decides among the rest only by a clear lead: on
    data of another kind than the model's own, a wrong scaling may well score a little better.
    """
    layout = sample.layout
    if not layout.dtype.is_floating_point:
        return PRESETS["raw"], "the model takes integers", True
    presets = [preset for preset in PRESETS.values() if layout.image[0] == 3 or preset.name != "imagenet"]
    usual = PRESETS["imagenet" if layout.image[0] == 3 and _is_from_imagenet(model, layout) else "unit"]
    gaps = _gaps(model, sample, [p for p in presets if layout.image[0] != 3 or p.name != "mnist"])
    plausible = [preset for preset, gap in gaps.items() if gap <= min(gaps.values()) + _CLEAR_GAP] or presets
    if usual.name == "imagenet" and usual not in plausible and gaps[usual] <= min(gaps.values()) + 4 * _CLEAR_GAP:
        plausible.append(usual)
    by_statistics = "it fits the statistics of the model's first BatchNorm best"
    tried = {p: judge(sample.batches(p), sample.positions) for p in presets} if judge else {}
    leaders = _leaders(tried, len(sample.pixels))
    # Where the model masters the data, the data is of its own kind, and the answers outweigh the statistics.
    mastered = bool(leaders) and tried[leaders[0]].score >= _MASTERED
    if len(plausible) == 1 and not (mastered and plausible[0] not in leaders):
        return plausible[0], by_statistics, True
    leaders = _leaders({p: tried[p] for p in plausible if p in tried}, len(sample.pixels)) if not mastered else leaders
    if mastered or len(leaders) == 1 or (leaders and usual not in leaders):
        # Scaling the input often leaves the answers alone, but not the confidence in them.
        close = [p for p in leaders if tried[p].score >= tried[leaders[0]].score - 0.02]
        best = min(close, key=lambda preset: tried[preset].loss - 0.05 * (preset == usual))
        reason = f"the best preset on {len(sample.pixels)} samples, with {tried[best].score:.1%} right"
        return best, reason, len(leaders) == 1 and mastered
    if usual in plausible:
        return usual, "the usual one for such a model; the samples do not tell", False
    return min(plausible, key=lambda preset: gaps[preset]), by_statistics, False


def _leaders(tried: dict[Normalization, Trial], count: int) -> list[Normalization]:
    """The best preset, if it is above chance, and those that it does not clearly beat."""
    ranked = sorted(tried, key=lambda preset: -tried[preset].score)
    if not ranked or not (top := tried[ranked[0]]).above_chance:
        return []
    noise = 2 * math.sqrt(2 * max(top.score * (1 - top.score), 0.02) / count)
    lead = noise if top.score >= _MASTERED else max(noise, _CLEAR_LEAD)
    return [preset for preset in ranked if tried[preset].score >= top.score - lead]


def _gaps(model: nn.Module, sample: Sample, presets: list[Normalization]) -> dict[Normalization, float]:
    """Empty for a model without a trained BatchNorm."""
    state, gaps = find_state(model), {}
    for preset in presets if state is None or state.runs_whole_batches else ():
        with evaluating(model), suppress(_Found), _FirstBatchNorm() as first:
            model(*next(sample.batches(preset, 32)))
        if first.gap is None:
            return {}
        gaps[preset] = first.gap if math.isfinite(first.gap) else math.inf
    return gaps


def near_chance_warning(sample: Sample, norm: Normalization, judge: Judge) -> str | None:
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


def _is_from_imagenet(model: nn.Module, layout: Layout) -> bool:
    """By its thousand classes, as a backbone that makes many features of a photo, or as a usual segmenter."""
    try:
        output = find_scores(model, (layout.noise(3, device_of(model)),))
    except JitkitError:
        return False
    if isinstance(output, MapSpec) and output.num_classes < 192:
        return output.num_classes in _BENCHMARK_CLASSES
    backbone = output.num_classes >= 192 and min(layout.image[1:]) >= 96 and not layout.channels_last
    return backbone or (output.num_classes >= 1000 and output.rank == 2)


class _Found(BaseException):
    """Ends a forward pass, past any handler of errors in it."""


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
            raise _Found
        return function(*args, **(kwargs or {}))
