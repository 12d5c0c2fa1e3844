"""Stored images at a model's size."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.data.pictures import MAX_PIXELS, MEMORY_BYTES
from jitkit.data.split import Images, ImageShape
from jitkit.modalities.image.resize import Resize, Size
from jitkit_converters.errors import JitkitError


class ImageLoader:
    """Reads images as a model's record says, and keeps photos once they are resized, up to `MEMORY_BYTES`."""

    def __init__(self, recorded: Mapping[str, Any]) -> None:
        self._recorded, self._room, self._lock = recorded, MEMORY_BYTES, threading.Lock()
        self._columns: dict[Images, Images] = {}
        self._kept: dict[tuple[Images, ImageShape, Resize], dict[int, Tensor]] = {}

    def column(self, images: Images) -> Images:
        with self._lock:
            if images not in self._columns:
                self._columns[images] = images.following(self._recorded)
            return self._columns[images]

    def load(self, stored: Images, rows: Tensor, shape: ImageShape, resize: Resize) -> tuple[Tensor, float, Tensor]:
        """The pixels, the value of white, and the images' own sizes."""
        images = self.column(stored)
        sizes = images.sizes(rows)
        if not len(rows) or not images.slow_at(shape):
            return _placed(images, rows, sizes, shape, resize), images.pixel_max, sizes
        kept, numbers = self._kept.setdefault((images, shape, resize), {}), rows.tolist()
        found = {row: kept[row] for row in numbers if row in kept}
        if missing := [place for place, row in enumerate(numbers) if row not in found]:
            pixels = _placed(images, rows[missing], sizes[missing], shape, resize)
            fresh = dict(zip(rows[missing].tolist(), pixels, strict=True))
            found |= fresh
            with self._lock:
                if pixels.nbytes <= self._room:
                    self._room -= pixels.nbytes
                    kept |= fresh
        return torch.stack([found[row] for row in numbers]), images.pixel_max, sizes


def _placed(images: Images, rows: Tensor, sizes: Tensor, shape: ImageShape, resize: Resize) -> Tensor:
    if resize == Resize():
        return images.take(rows, shape)
    batch = torch.empty(len(rows), *shape)
    for height, width in sizes.unique(dim=0).tolist():
        alike = (sizes == sizes.new_tensor([height, width])).all(1)
        batch[alike] = _placed_alike(images, rows[alike], (height, width), shape, resize)
    return batch


def _placed_alike(images: Images, rows: Tensor, own: Size, shape: ImageShape, resize: Resize) -> Tensor:
    height, width, top, left = resize.placement(own, shape[1:])
    if math.prod((height, width)) > MAX_PIXELS:
        raise JitkitError(f"{images.locate(int(rows[0]))} is too narrow to crop. Remove it, or use --resize squash.")
    if resize.interpolation == "bilinear" or own == (height, width):
        pixels = images.take(rows, (shape[0], height, width)).float()
    else:
        # Detail beyond four times the target is lost anyway, and a JPEG decodes faster without it.
        large = images.take(rows, (shape[0], min(own[0], 4 * height), min(own[1], 4 * width))).float()
        pixels = F.interpolate(large, (height, width), mode="bicubic", antialias=True)
        pixels = pixels.clamp(
            large.amin((1, 2, 3), True).clamp(max=0), large.amax((1, 2, 3), True).clamp(min=images.pixel_max)
        )
    margins = (left, shape[2] - width - left, top, shape[1] - height - top)
    return F.pad(pixels, margins, value=resize.fill * images.pixel_max / 255)
