"""Images that keep their scale: random windows of them in training, and else whole or tile by tile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jitkit.core.progress import Progress
from jitkit.core.transfer import sent
from jitkit.data.split import Split
from jitkit.modalities.image import embedding
from jitkit.modalities.image.geometry import Geometry
from jitkit.modalities.image.preprocessor import ImagePreprocessor
from jitkit.modalities.image.resize import Resize, Size
from jitkit.modalities.protocol import Draws, Inputs, Prepared, Preprocessor
from jitkit_converters.protocol import ImageSteps

_MOST_MARGIN = 32


@dataclass(frozen=True)
class UnscaledImages(ImagePreprocessor):
    """Resizing would change the very noise and blur that a model is to remove.

    Outside of training the input is a list of batches of one image, unless all have the layout's size.
    """

    uniform: bool = False

    @classmethod
    def of(cls, images: ImagePreprocessor, uniform: bool) -> UnscaledImages:
        values = {each.name: getattr(images, each.name) for each in fields(ImagePreprocessor)}
        return replace(cls(**values), resize=Resize(), layout=replace(images.layout, doubt=None), uniform=uniform)

    def load(self, split: Split, positions: Tensor) -> Any:
        if self.uniform:
            return super().load(split, positions)
        images, rows = self.loader.column(split.images), split.rows[positions]
        sizes, channels = images.sizes(rows), self.layout.image[0]
        pixels = [images.take(row, (channels, h, w)) for row, (h, w) in zip(rows.split(1), sizes.tolist(), strict=True)]
        return pixels, images.pixel_max, sizes

    def __call__(self, raw: Any, draws: Draws | None = None) -> Prepared:
        if self.uniform:
            return super().__call__(raw, draws)
        pixels, white, sizes = raw
        if draws is not None:
            return self.prepared(*self._windows(raw, draws(2)), white, draws)
        each = [self.layout.sized(x.shape[2:]).arranged(self.ordered(x), white, self.normalization) for x in pixels]
        return Prepared((each,), Geometry(sizes, self.layout.image[1:], Resize()))

    def inputs(self, split: Split, positions: Tensor, device: torch.device) -> Inputs:
        pixels, white, geometry = self.windows(split, positions)
        return self.prepared(sent(pixels, device), geometry, white, None).inputs

    def windows(self, split: Split, positions: Tensor) -> tuple[Tensor, float, Geometry]:
        """The central ones."""
        if self.uniform:
            return super().windows(split, positions)
        raw = self.load(split, positions)
        pixels, geometry = self._windows(raw, torch.full((len(positions), 2), 0.5))
        return pixels, raw[1], geometry

    def _windows(self, raw: Any, draws: Tensor) -> tuple[Tensor, Geometry]:
        (pixels, _, sizes), size = raw, self.layout.image[1:]
        corners = (draws * ((sizes - sizes.new_tensor(size)).clamp(min=0) + 1)).long()
        cut = [_window(x.float(), top, left, size) for x, (top, left) in zip(pixels, corners.tolist(), strict=True)]
        return torch.cat(cut), Geometry(sizes, size, Resize(), corners=corners)

    def groups(self, model: nn.Module, split: Split, progress: Progress) -> Iterator[tuple[Self, Tensor]]:
        yield self, torch.arange(len(split))

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"--resize": "auto (not resized)"}

    def embedded(self) -> tuple[ImageSteps, Preprocessor]:
        return embedding.embedded(self, resizes=False)

    def placing(self) -> str:
        return "do not resize it, but cut it into tiles of {} x {} if the file takes no other size".format(
            *self.layout.image[1:]
        )


def _window(image: Tensor, top: int, left: int, size: Size) -> Tensor:
    part = image[..., top : top + size[0], left : left + size[1]]
    return F.pad(part, (0, size[1] - part.shape[3], 0, size[0] - part.shape[2]), mode="replicate")


def tiled(run: Callable[[Tensor], Tensor], image: Tensor, tile: Size, scale: float) -> Tensor:
    """What `run` makes of [1, C, H, W]. Tiles overlap, and each gives the pixels that are nearest to its centre."""
    rows, columns = (_spans(side, length) for side, length in zip(image.shape[2:], tile, strict=True))
    strips = []
    for top, *kept_rows in rows:
        pieces = []
        for left, *kept_columns in columns:
            output = run(_window(image.float(), top, left, tile).to(image.dtype))
            (a, b), (c, d) = (
                [round(place * scale) - round(start * scale) for place in kept]
                for start, kept in ((top, kept_rows), (left, kept_columns))
            )
            pieces.append(output[..., a:b, c:d])
        strips.append(torch.cat(pieces, 3))
    return torch.cat(strips, 2)


def _spans(side: int, tile: int) -> list[tuple[int, int, int]]:
    """Where each tile starts, and the first and the end of the places that it gives."""
    starts = [*range(0, side - tile, tile - 2 * min(tile // 4, _MOST_MARGIN)), max(side - tile, 0)]
    borders = [0, *((a + b + tile) // 2 for a, b in itertools.pairwise(starts)), side]
    return list(zip(starts, borders, borders[1:], strict=False))
