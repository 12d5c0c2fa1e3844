"""Random changes to whole batches of images.

Each sample has its own random numbers in 0..1. They are drawn for the whole batch, so processes agree however it is
split.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.modalities.image.geometry import Geometry, affine
from jitkit.modalities.image.resize import Size
from jitkit.modalities.protocol import Draws

_LEAST_AREA = 0.4
_MOST_STRETCH = 4 / 3
_MOST_DEGREES = 15
_MOST_JITTER = 0.3


@dataclass(frozen=True)
class Augmentation:
    draws: int
    """How many numbers of its own it takes. With none, it shares the first three."""
    move: Callable[[Tensor, Size], Tensor] | None = None
    """As `Geometry.moves` holds it."""
    apply: Callable[[Tensor, Tensor, float], Tensor] | None = None
    """To the pixels, given the value of white. Without it, they are resampled by `move`."""


def _offsets(draws: Tensor, size: int) -> Tensor:
    reach = max(round(size / 14), 1)
    return (draws * (2 * reach + 1)).long() - reach


def _shift(images: Tensor, draws: Tensor, white: float) -> Tensor:
    """By up to a fourteenth of the size (2 pixels of 28), repeating the edge."""
    count, channels, height, width = images.shape
    for axis, size, draw in ((2, height, draws[:, 0]), (3, width, draws[:, 1])):
        index = (torch.arange(size, device=images.device) + _offsets(draw, size)[:, None]).clamp_(0, size - 1)
        index = index.reshape(count, 1, *((size, 1) if axis == 2 else (1, size)))
        images = images.gather(axis, index.expand(count, channels, height, width))
    return images


def _shift_move(draws: Tensor, size: Size) -> Tensor:
    y, x = (2 * _offsets(draws[:, axis], side) / side for axis, side in enumerate(size))
    return affine(torch.ones_like(x), 0, x, 0, 1, y)


def _flip(images: Tensor, draws: Tensor, white: float) -> Tensor:
    return torch.where(draws[:, 2, None, None, None] < 0.5, images.flip(3), images)


def _flip_move(draws: Tensor, size: Size) -> Tensor:
    return affine(torch.where(draws[:, 2] < 0.5, -1.0, 1.0), 0, 0, 0, 1, 0)


def _crop_move(draws: Tensor, size: Size) -> Tensor:
    area, stretch = _LEAST_AREA + (1 - _LEAST_AREA) * draws[:, 0], _MOST_STRETCH ** (2 * draws[:, 1] - 1)
    width, height = (area * stretch).sqrt().clamp(max=1), (area / stretch).sqrt().clamp(max=1)
    return affine(width, 0, (1 - width) * (2 * draws[:, 2] - 1), 0, height, (1 - height) * (2 * draws[:, 3] - 1))


def _rotate_move(draws: Tensor, size: Size) -> Tensor:
    angle, aspect = math.radians(_MOST_DEGREES) * (2 * draws[:, 0] - 1), size[0] / size[1]
    return affine(angle.cos(), -angle.sin() * aspect, 0, angle.sin() / aspect, angle.cos(), 0)


def _color(images: Tensor, draws: Tensor, white: float) -> Tensor:
    brightness, contrast, saturation = (1 + _MOST_JITTER * (2 * draws - 1)).T[..., None, None, None]
    pixels = images.float()
    grey = pixels.mean(1, keepdim=True)
    changed = grey.mean((2, 3), keepdim=True).lerp(grey.lerp(pixels, saturation), contrast) * brightness
    # Values that were stored already normalised lie outside black and white, and stay there.
    return changed.clamp(pixels.amin((1, 2, 3), True).clamp(max=0), pixels.amax((1, 2, 3), True).clamp(min=white))


AUGMENTATIONS = {
    "shift": Augmentation(0, _shift_move, _shift),
    "flip": Augmentation(0, _flip_move, _flip),
    "crop": Augmentation(4, _crop_move),
    "color": Augmentation(3, apply=_color),
    "rotate": Augmentation(1, _rotate_move),
}


def augment(
    images: Tensor, geometry: Geometry, names: Sequence[str], draws: Draws, white: float
) -> tuple[Tensor, Geometry]:
    """If one of the moves needs resampling, all are made together, so that the image is blurred only once."""
    chosen, shared, moves = [AUGMENTATIONS[name] for name in names], draws(3), []
    resampled = any(each.apply is None for each in chosen)
    for each in chosen:
        numbers = draws(each.draws) if each.draws else shared
        if each.move:
            moves.append(partial(each.move, numbers, geometry.input_size))
        if each.apply and not (resampled and each.move):
            images = each.apply(images, numbers, white)
    geometry = replace(geometry, moves=moves)
    if resampled:
        grid = F.affine_grid(geometry.moved[:, :2], list(images.shape), align_corners=False)
        images = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    return images, geometry


def are_photos(images: Tensor, white: float) -> bool:
    """Digits, drawings and scans are mostly background, of one shade."""
    shades = (images.float().mean(1).flatten(1) * (32 / white)).round()
    return float((shades == shades.mode(1, keepdim=True).values).float().mean(1).median()) < 0.4
