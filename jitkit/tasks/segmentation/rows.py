"""Pixels as rows of features, so that a segmenter's last convolution can be solved like a dense layer."""

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.adapt.features import FOLDS, HeadSamples, LayerInput, row_of
from jitkit.probing.maps import MapSpec
from jitkit.tasks.pixels import Maps
from jitkit.tasks.protocol import Batch

_IMAGES, _PIXELS_OF_EACH = 32, 256


def pixel_samples(model: nn.Module, output: MapSpec, weight: Tensor, batches: Iterable[Batch]) -> HeadSamples | None:
    images = ((row_of(batch.inputs, i), mask) for batch in batches for i, mask in enumerate(batch.targets.carried))
    parts = []
    for inputs, mask in islice(images, _IMAGES):
        with LayerInput(weight) as seen:
            logits = output.logits(model, *inputs).movedim(-1, 1)
        if len(seen.entered) != 1 or not (rows := _pixel_rows(seen.entered[0], weight, logits, mask, _PIXELS_OF_EACH)):
            return None
        parts.append(rows)
    # The images take turns, so that each lies in one fold.
    parts = parts[: len(parts) // FOLDS * FOLDS or None]
    features, logits, labels = (torch.stack(column, 1).flatten(0, 1) for column in zip(*parts, strict=True))
    return HeadSamples(features, logits, labels, _as_image, slack=0.3)  # A file may align its resize in another way.


def _pixel_rows(entered: Tensor, weight: Tensor, logits: Tensor, mask: Tensor, count: int) -> list[Tensor] | None:
    """Features, logits and labels of `count` random pixels of one image, from what `entered` the layer of `weight`.

    The features are interpolated, as the logits are on their way to the mask.
    """
    if entered.dim() != 4 or weight.dim() != 4 or entered.shape[1] != weight.shape[1]:
        return None
    kernel = weight.shape[2:]
    patches = F.unfold(entered[:1], kernel, padding=(kernel[0] // 2, kernel[1] // 2))
    if patches.shape[2] != entered.shape[2:].numel():
        return None
    places = torch.randint(mask.numel(), (count,), generator=torch.Generator().manual_seed(int(mask.sum())))
    places, (height, width) = places.to(mask.device), mask.shape
    grid = torch.stack([(2 * (places % width) + 1) / width, (2 * (places // width) + 1) / height], 1)[None, None] - 1
    maps = patches.unflatten(2, entered.shape[2:]), logits.float()
    rows = [F.grid_sample(each, grid, padding_mode="border", align_corners=False)[0, :, 0].T for each in maps]
    return [*rows, mask.flatten()[places]]


def _as_image(logits: Tensor, labels: Tensor) -> tuple[Tensor, Maps]:
    """Rows as the task's loss and metric take them: as one image, one pixel high."""
    return logits.T[None, :, None], Maps(labels[None, None], labels[None, None])
