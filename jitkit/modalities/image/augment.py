"""Random shifts and flips, on whole batches."""

import torch
from torch import Tensor


def shift(images: Tensor, draws: Tensor) -> Tensor:
    """Moves each image by up to a fourteenth of its size (2 pixels of 28), repeating the edge."""
    count, channels, height, width = images.shape
    for axis, size, draw in ((2, height, draws[:, 0]), (3, width, draws[:, 1])):
        reach = max(round(size / 14), 1)
        offsets = (draw * (2 * reach + 1)).long() - reach
        index = (torch.arange(size, device=images.device) + offsets[:, None]).clamp_(0, size - 1)
        index = index.reshape(count, 1, *((size, 1) if axis == 2 else (1, size)))
        images = images.gather(axis, index.expand(count, channels, height, width))
    return images


def flip(images: Tensor, draws: Tensor) -> Tensor:
    """Mirrors half of the images from left to right."""
    return torch.where(draws[:, 2, None, None, None] < 0.5, images.flip(3), images)


AUGMENTATIONS = {"shift": shift, "flip": flip}
DRAWS = 3
"""Random numbers in 0..1 for each image. They are drawn for the whole batch, so processes agree however it is split."""
