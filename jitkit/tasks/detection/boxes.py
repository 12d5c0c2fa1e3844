"""Arithmetic on boxes of x1, y1, x2, y2."""

import math

import torch
from torch import Tensor

from jitkit_converters.regions import survivors

SCORE, CLASS = 5, 4
"""The columns of a detection that follow its box."""
LEAST_SCORE, CONFIDENT = 0.001, 0.25
_EPSILON = 1e-7
_NMS_OVERLAP = 0.5
_MOST_RANKED, _MOST_FAINT, _MOST_KEPT = 3000, 100, 1000


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def sides(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:4] - boxes[..., :2]).clamp(min=0)


def areas(boxes: Tensor) -> Tensor:
    width, height = sides(boxes).unbind(-1)
    return width * height


def corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Broadcasts."""
    width, height = ((a[..., i + 2].minimum(b[..., i + 2]) - a[..., i].maximum(b[..., i])).clamp(min=0) for i in (0, 1))
    shared = width * height
    return shared / (areas(a) + areas(b) - shared + _EPSILON)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """Zheng et al., "Distance-IoU Loss" (2020), equations 9 to 11."""
    overlap = iou(a, b)
    diagonal = (a[..., 2:4].maximum(b[..., 2:4]) - a[..., :2].minimum(b[..., :2])).square().sum(-1)
    distance = (centres(a) - centres(b)).square().sum(-1) / (diagonal + _EPSILON)
    first, second = (torch.atan2(*(sides(each) + 1e-3).unbind(-1)) for each in (a, b))
    aspect = (2 / math.pi * (first - second)).square()
    return overlap - distance - aspect * (aspect / (1 - overlap + aspect + _EPSILON)).detach()


def suppressed(candidates: Tensor) -> Tensor:
    """From one image's [K, 4 + classes] to its detections, [M, 6], best first: NMS within each class."""
    scores = candidates[:, 4:].where(candidates[:, :4].isfinite().all(1, keepdim=True), 0)
    rows, labels = (scores >= LEAST_SCORE).nonzero(as_tuple=True)
    order = scores[rows, labels].argsort(descending=True, stable=True)[:_MOST_RANKED]
    rows, labels = rows[order], labels[order]
    found = torch.cat([candidates[rows, :4], labels[:, None], scores[rows, labels][:, None]], 1).cpu()
    # In a third axis each class has a unit interval of its own, so that boxes of two classes share nothing.
    low, high = found[:, [0, 1, CLASS]], found[:, [2, 3, CLASS]] + found.new_tensor([0, 0, 1])
    kept: list[int] = []
    for least, most in ((CONFIDENT, _MOST_KEPT), (0, _MOST_FAINT)):
        if len(kept) < most:
            kept = survivors(low, high, (found[:, SCORE] >= least).nonzero()[:, 0], most, _NMS_OVERLAP)
    return found[kept]
