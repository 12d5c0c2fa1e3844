"""How a model that makes images scales its input and its output."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.core.devices import device_of
from jitkit.core.intercept import Calls
from jitkit.core.isolation import evaluating
from jitkit.data.image_pairs import TARGET
from jitkit.data.split import Images, Split
from jitkit.modalities.image.normalization import PRESETS, Normalization
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.probing.maps import MapSpec
from jitkit.probing.untrained import is_untrained

_SAMPLES = 4
_COARSE = 32
"""Scalings are first compared on so many pixels a side, where noise and blur play no part."""
_CLEAR_FACTOR = 2
"""Convolutions and ReLU do about as well at any scale, so a rarer scaling must beat a usual one clearly."""
_SURE_FACTOR = 1.2
_USUAL = [PRESETS[name] for name in ("unit", "signed", "raw", "imagenet")]


@dataclass(frozen=True)
class Scalings:
    input: Normalization
    output: Normalization
    sure: bool


def as_pixels(values: Tensor, scaling: Normalization) -> Tensor:
    """[N, C, H, W] in 0..1."""
    mean, std = (
        values.new_tensor(each)[:, None, None] if len(each) == values.shape[1] > 1 else sum(each) / len(each)
        for each in (scaling.mean, scaling.std)
    )
    return values * std + mean


def find_scalings(model: nn.Module, images: ImagePreprocessor, output: MapSpec, split: Split) -> Scalings:
    """The pair under which the output is most like the targets; without those, like the input."""
    positions = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:_SAMPLES]
    pixels, white, geometry = images.windows(split, positions)
    pixels = images.ordered(pixels).to(device_of(model))
    references = [pixels.float() / white]
    if isinstance(targets := split.columns.get(TARGET), Images):
        carried = geometry.maps_to_input(own_pixels(targets, split.rows[positions], output.num_classes), output.size)
        references.append(images.ordered(carried).to(pixels.device))
    usual = [each for each in _USUAL if len(each.mean) <= images.layout.image[0]]
    if "normalization" not in images.undecided:
        usual = [images.normalization]
    elif not images.layout.dtype.is_floating_point:
        usual = [PRESETS["raw"]]
    elif is_untrained(model):
        usual = usual[:1]  # With a skip connection it would favour raw values, beside which its own share vanishes.
    errors, made = {}, {}
    for fed in usual:
        with evaluating(model):
            made[fed] = output.scores(model(images.layout.arranged(pixels, white, fed))).movedim(-1, 1)
        for read in dict.fromkeys([fed, *_USUAL[:3]]):
            result = as_pixels(made[fed], read)
            errors[fed, read] = min(_unexplained(_coarse(result), _coarse(each)) for each in references)
    least = min(errors.values())
    if least >= 0.5:
        read = _by_range(model, images, pixels / white, made[usual[0]], usual[0])
        return Scalings(read if read.name == "raw" and read in usual else usual[0], read, False)
    close = sorted((p for p in errors if errors[p] <= 2 * least + 0.01), key=lambda pair: pair[0] != pair[1])
    if len(references) == 1:
        return Scalings(*close[0], len(close) == 1)
    errors = {(fed, read): _unexplained(as_pixels(made[fed], read), references[1]) for fed, read in close}
    chosen = next(pair for pair in close if errors[pair] <= _CLEAR_FACTOR * min(errors.values()))
    return Scalings(*chosen, errors[chosen] <= _SURE_FACTOR * min(errors.values()))


def resembles_input(model: nn.Module, images: ImagePreprocessor, output: MapSpec, split: Split) -> bool:
    pixels, white, _ = images.windows(split, torch.arange(min(len(split), _SAMPLES)))
    pixels = pixels.to(device_of(model))
    with evaluating(model):
        made = output.scores(model(images.layout.arranged(pixels, white, images.normalization))).movedim(-1, 1)
    return bool(torch.stack([_coarse(made).flatten(), _coarse(pixels.float()).flatten()]).corrcoef()[0, 1] > 0.98)


def own_pixels(targets: Images, rows: Tensor, channels: int) -> list[Tensor]:
    """Each at its own size, in 0..1."""
    sized = zip(rows.split(1), targets.sizes(rows).tolist(), strict=True)
    return [targets.take(row, (channels, height, width))[0] / targets.pixel_max for row, (height, width) in sized]


def _coarse(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images.mean(1, keepdim=True), _COARSE)


def _unexplained(images: Tensor, reference: Tensor) -> float:
    share = float(F.mse_loss(images, reference) / reference.var().clamp(min=1e-6))
    return share if math.isfinite(share) else math.inf


def _by_range(
    model: nn.Module, images: ImagePreprocessor, pixels: Tensor, made: Tensor, fed: Normalization
) -> Normalization:
    """For a model whose output is nothing like its input or the targets yet."""
    with evaluating(model), Calls(("tanh", "sigmoid")) as calls:
        model(images.layout.arranged(pixels, 1, fed))
    if calls.seen and calls.last_inputs[-1].shape[1:].numel() == made[0].numel() and made.abs().max() <= 1:
        return PRESETS["signed" if calls.seen[-1] == "tanh" and made.min() < 0 else "unit"]
    return PRESETS["raw"] if made.mean() > 16 else fed
