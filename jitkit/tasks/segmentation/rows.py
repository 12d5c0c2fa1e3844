"""Pixels as rows of features, so that a segmenter's last convolution can be solved like a dense layer."""

import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.tasks.pixels import Maps


def pixel_rows(entered: Tensor, weight: Tensor, logits: Tensor, mask: Tensor, count: int) -> list[Tensor] | None:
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


def as_image(logits: Tensor, labels: Tensor) -> tuple[Tensor, Maps]:
    """Rows as the task's loss and metric take them: as one image, one pixel high."""
    return logits.T[None, :, None], Maps(labels[None, None], labels[None, None])
