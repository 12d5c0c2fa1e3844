"""Pooling over boxes and suppressing those that overlap, which several formats have as operators."""

import math

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


def _neighbours(start: float, extent: float, bins: int, ratio: int, size: int, x: Tensor) -> tuple[Tensor, Tensor]:
    """The two pixels around each sample along one axis, and their weights, both as [bins, samples, 2]."""
    samples = ratio or max(math.ceil(extent / bins), 1)
    steps = torch.arange(bins * samples, dtype=torch.float64).reshape(bins, samples)
    positions = start + (steps + 0.5) * extent / (bins * samples)
    inside = (positions >= -1) & (positions <= size) & bool(ratio or extent > 0)
    positions = positions.clamp(0, size - 1)
    low = positions.floor()
    weights = torch.stack([1 - positions + low, positions - low], -1) * inside[..., None]
    return torch.stack([low, (low + 1).clamp(max=size - 1)], -1).long().to(x.device), weights.to(x)


def roi_align(
    x: Tensor,
    rois: list[list[float]],
    batch_indices: list[int],
    size: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    half_pixel: bool,
    mode: str,
) -> Tensor:
    output_height, output_width = size
    shift, smallest = (0.5, -math.inf) if half_pixel else (0.0, 1.0)
    pooled = []
    for box, index in zip(rois, batch_indices, strict=True):
        left, top, right, bottom = (edge * spatial_scale - shift for edge in box)
        rows, down = _neighbours(top, max(bottom - top, smallest), output_height, sampling_ratio, x.shape[2], x)
        columns, across = _neighbours(left, max(right - left, smallest), output_width, sampling_ratio, x.shape[3], x)
        terms = x[index][:, rows][..., columns] * down[..., None, None, None] * across
        pooled.append(terms.sum((3, 6)).mean((2, 4)) if mode == "avg" else terms.amax((2, 3, 5, 6)))
    return torch.stack(pooled) if pooled else x.new_zeros(0, x.shape[1], output_height, output_width)


@wrap_torch_function(lambda low, *rest: (low,))  # So that a function mode sees that a model has NMS.
def survivors(low: Tensor, high: Tensor, candidates: Tensor, most: int, threshold: float) -> list[int]:
    areas, kept = (high - low).prod(-1), list[int]()
    while len(candidates) and len(kept) < most:
        best, rest = candidates[0], candidates[1:]
        kept.append(int(best))
        shared = (high[rest].minimum(high[best]) - low[rest].maximum(low[best])).clamp(min=0).prod(-1)
        candidates = rest[~(shared / (areas[rest] + areas[best] - shared) > threshold)]
    return kept
