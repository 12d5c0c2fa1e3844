"""Guessing how a model wants its pixels, and why it may be doing no better than chance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from jitkit.core.devices import device_of
from jitkit.core.intercept import running_statistics
from jitkit.core.isolation import evaluating
from jitkit.core.state import find_state
from jitkit.data.split import Split
from jitkit.modalities.image.layout import Layout, Preprocessing
from jitkit.modalities.image.normalization import PRESETS, Normalization
from jitkit.probing.outputs import OutputSpec

_SAMPLES = 256
_PIXELS = 1 << 20  # Fewer samples of large images, so that the trial takes seconds.


@dataclass(frozen=True)
class Sample:
    """Some images that are tried in several ways."""

    pixels: Tensor
    white: float
    labels: Tensor | None = None

    @staticmethod
    def of(split: Split, layout: Layout, labelled: bool = True) -> Sample:
        count = min(max(_PIXELS // math.prod(layout.image), 32), _SAMPLES)
        part = split.subset(torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:count])
        usable = labelled and part.labels.dim() == 1
        return Sample(split.images.take(part.rows, layout.image), split.images.white, part.labels if usable else None)

    def above_chance(self, accuracy: float) -> bool:
        """Well above what always naming the commonest class gets."""
        assert self.labels is not None
        chance = max(float(self.labels.bincount().max()) / len(self.labels), 0.1)
        return accuracy > chance + 0.2 * (1 - chance) + math.sqrt(chance * (1 - chance) / len(self.labels))


def guess_normalization(
    model: nn.Module, layout: Layout, ending: OutputSpec, sample: Sample
) -> tuple[Normalization, str]:
    """A preset and the reason: the one that classifies best, else the one that fits the first BatchNorm."""
    if not layout.dtype.is_floating_point:
        return PRESETS["raw"], "the model takes integers"
    colour = layout.image[0] == 3
    presets = [preset for preset in PRESETS.values() if colour or preset.name != "imagenet"]
    if sample.labels is not None:
        tried = {preset: _try(model, Preprocessing(layout, preset), ending, sample) for preset in presets}
        top = max(accuracy for accuracy, _ in tried.values())
        if sample.above_chance(top):
            # Scaling the input often leaves the answers alone, but not the confidence in them.
            best = min((p for p in presets if tried[p][0] >= top - 0.02), key=lambda preset: tried[preset][1])
            return best, f"the best preset on {len(sample.labels)} samples, with {tried[best][0]:.1%} right"
    usual = PRESETS["imagenet" if colour and ending.num_classes >= 1000 else "unit"]
    state = find_state(model)
    if state is None or state.runs_whole_batches:
        plausible = [preset for preset in presets if not colour or preset.name != "mnist"]
        gaps = {preset: _gap(model, Preprocessing(layout, preset), sample) for preset in plausible}
        closest = min(gaps, key=lambda preset: gaps[preset])
        if gaps[closest] < gaps[usual] - (2.0 if usual.name == "imagenet" else 0.5):
            return closest, "it fits the statistics of the model's first BatchNorm best"
    return usual, "the usual one for such a model; the samples do not tell"


def near_chance_warning(
    model: nn.Module, preprocessing: Preprocessing, ending: OutputSpec, sample: Sample
) -> str | None:
    """If the model does no better than chance on `sample`: a message, with the cause where one can be found."""
    if sample.labels is None or len(sample.labels) < 30:
        return None
    accuracy = _try(model, preprocessing, ending, sample)[0]
    if sample.above_chance(accuracy) or accuracy > 0.75:
        return None
    ways = {"inverted": sample.white - sample.pixels.float()}
    if sample.pixels.shape[2] == sample.pixels.shape[3]:
        ways["transposed"] = sample.pixels.transpose(2, 3)
    found = ""
    for how, pixels in ways.items():
        better = _try(model, preprocessing, ending, Sample(pixels, sample.white, sample.labels))[0]
        if sample.above_chance(better):
            found += f" It gets {better:.0%} with the images {how}."
    return (
        f"The model starts near chance ({accuracy:.0%} on a sample). That is normal if it is untrained or the task is "
        "new. Otherwise the likely causes are the normalisation (--normalize), inverted or transposed images "
        f"(--invert, --transpose), or another label order.{found}"
    )


def _try(model: nn.Module, preprocessing: Preprocessing, ending: OutputSpec, sample: Sample) -> tuple[float, float]:
    """Accuracy and loss."""
    assert sample.labels is not None
    with evaluating(model):
        inputs = (preprocessing(part.to(device_of(model)), sample.white) for part in sample.pixels.split(64))
        logits = torch.cat([ending.logits(model, x) for x in inputs]).cpu()
    if ending.num_classes == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    loss = float(functional.cross_entropy(logits, sample.labels))
    return (float((logits.argmax(1) == sample.labels).float().mean()), loss) if math.isfinite(loss) else (0.0, math.inf)


def _gap(model: nn.Module, preprocessing: Preprocessing, sample: Sample) -> float:
    with evaluating(model), _FirstBatchNorm() as first:
        model(preprocessing(sample.pixels[:32].to(device_of(model)), sample.white))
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
