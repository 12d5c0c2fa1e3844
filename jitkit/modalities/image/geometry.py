"""Where each image lies in a model's input, so that boxes, masks and outputs can follow it both ways."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.modalities.image.resize import Resize, Size


@dataclass(frozen=True, eq=False)
class Geometry:
    """Of one batch. Nothing is computed until a task asks.

    Boxes are x1, y1, x2, y2 in pixels, with 0 at the outer edge of the first pixel. A map is any [C, h, w] that covers
    a whole image or a whole input, at any resolution.
    """

    sizes: Tensor
    """[N, 2]: each image's own height and width."""
    input_size: Size
    resize: Resize
    moves: Sequence[Callable[[], Tensor]] = ()
    """The augmentations in their order. Each gives [N, 3, 3], from normalised coordinates after it to those before."""
    corners: Tensor | None = None
    """[N, 2]: where set, each input is a window of its unscaled image, with its top and left there."""

    @cached_property
    def theta(self) -> Tensor:
        """[N, 2, 3], from the input's normalised coordinates to the image's, as `affine_grid` takes it."""
        height, width = self.input_size
        if self.corners is None:
            places = [self.resize.placement((h, w), self.input_size) for h, w in self.sizes.tolist()]
        else:
            places = torch.cat([self.sizes, -self.corners], 1).tolist()
        rows = [
            [[width / w, 0, (width - 2 * left) / w - 1], [0, height / h, (height - 2 * top) / h - 1]]
            for h, w, top, left in places
        ]
        return torch.tensor(rows, device=self.sizes.device) @ self.moved

    @cached_property
    def moved(self) -> Tensor:
        """[N, 3, 3], from the input's normalised coordinates to those of the input without augmentation."""
        total = torch.eye(3, device=self.sizes.device).expand(len(self.sizes), 3, 3)
        for move in self.moves:
            total = total @ move()
        return total

    def boxes_to_input(self, boxes: Tensor, index: int | Tensor, *, clip: bool = True) -> Tensor:
        """[K, 4] in the pixels of the images `index`: one for all, or one for each. A box cropped away is empty."""
        boxes = _around(boxes, self._to_input[index])
        return _clipped(boxes, boxes.new_tensor(self.input_size)) if clip else boxes

    def boxes_to_image(self, boxes: Tensor, index: int | Tensor, *, clip: bool = True) -> Tensor:
        boxes = _around(boxes, self._to_image[index])
        return _clipped(boxes, self.sizes[index].to(boxes)) if clip else boxes

    def maps_to_input(
        self,
        maps: Sequence[Tensor] | Tensor,
        size: Size | None = None,
        *,
        nearest: bool = False,
        fill: float | None = None,
    ) -> Tensor:
        """A map of each image as [N, C, *size] over the inputs: at their size, unless another is given.

        Where an input shows nothing of its image there is `fill`, or else the edge is repeated. With `nearest`, as
        masks need, the dtype is kept.
        """
        size = size or self.input_size
        carried = [_sampled(each, theta, size, nearest) for each, theta in zip(maps, self.theta, strict=True)]
        batch = torch.stack(carried)
        return batch if fill is None else batch.masked_fill(~self.covered(size), fill)

    def covered(self, size: Size | None = None) -> Tensor:
        """[N, 1, *size]: where an input shows its image, and not padding."""
        size = size or self.input_size
        return _inside(self.theta, size) & _inside(self.moved[:, :2], size)

    def map_to_image(
        self, output: Tensor, index: int, size: Size | None = None, *, nearest: bool = False, fill: float | None = None
    ) -> Tensor:
        """A map of one input as [C, *size] over its image, at the image's own size unless another is given.

        What was cropped away is `fill`, or else repeats the edge.
        """
        height, width = size or self.sizes[index].tolist()
        theta = torch.linalg.inv(_square(self.theta[index]))[:2]
        carried = _sampled(output, theta, (height, width), nearest)
        return carried if fill is None else carried.masked_fill(~_inside(theta[None], (height, width))[0], fill)

    @cached_property
    def _to_image(self) -> Tensor:
        """[N, 3, 3], between pixels."""
        from_pixels = torch.linalg.inv(_to_pixels(self.theta.new_tensor(self.input_size)))
        return _to_pixels(self.sizes.to(self.theta)) @ _square(self.theta) @ from_pixels

    @cached_property
    def _to_input(self) -> Tensor:
        return torch.linalg.inv(self._to_image)


def affine(
    xx: Tensor, xy: Tensor | float, x: Tensor | float, yx: Tensor | float, yy: Tensor | float, y: Tensor | float
) -> Tensor:
    """[..., 3, 3] from the entries of the first two rows."""
    entries = [e if isinstance(e, Tensor) else torch.full_like(xx, e) for e in (xx, xy, x, yx, yy, y, 0.0, 0.0, 1.0)]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def _to_pixels(sizes: Tensor) -> Tensor:
    height, width = (sizes / 2).unbind(-1)
    return affine(width, 0, width, 0, height, height)


def _square(theta: Tensor) -> Tensor:
    return affine(*theta.flatten(-2).unbind(-1))


def _around(boxes: Tensor, matrix: Tensor) -> Tensor:
    """The upright boxes around the moved corners."""
    corners = boxes.to(matrix)[:, [0, 1, 2, 1, 0, 3, 2, 3]].unflatten(1, (4, 2))
    moved = corners @ matrix[..., :2, :2].mT + matrix[..., None, :2, 2]
    return torch.cat([moved.amin(1), moved.amax(1)], 1)


def _clipped(boxes: Tensor, sizes: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(sizes[..., [1, 0, 1, 0]])


def _grid(theta: Tensor, size: Size) -> Tensor:
    return F.affine_grid(theta, [len(theta), 1, *size], align_corners=False)


def _inside(theta: Tensor, size: Size) -> Tensor:
    return (_grid(theta, size).abs() <= 1).all(-1)[:, None]


def _sampled(values: Tensor, theta: Tensor, size: Size, nearest: bool) -> Tensor:
    source = values.to(theta)[None]
    if not nearest:
        # Sampling alone would alias where it shrinks a map.
        spans = theta[:, :2].norm(dim=1).flip(0).tolist()
        needed = [
            min(side, max(round(to / span), 1)) for side, to, span in zip(source.shape[2:], size, spans, strict=True)
        ]
        if needed != list(source.shape[2:]):
            source = F.interpolate(source, needed, mode="bilinear", antialias=True)
    mode = "nearest" if nearest else "bilinear"
    carried = F.grid_sample(source, _grid(theta[None], size), mode, "border", align_corners=False)[0]
    return carried.to(values.dtype) if nearest else carried
