"""A confusion matrix of pixels, counted in each mask's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkit.core.results import ClassResult
from jitkit.core.sections import PANEL_SIDE
from jitkit.data.masks import VOID
from jitkit.modalities.image.geometry import Geometry
from jitkit.tasks.pixels import KeepingWorst, resized
from jitkit.tasks.protocol import Batch, Task

_VALUES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class ClassOverlap(ClassResult):
    """Its samples are pixels. The scores are None for a class that is neither there nor predicted."""

    iou: float | None = None
    dice: float | None = None


def mask_of(logits: Tensor, geometry: Geometry | None, index: int, size: Any = None) -> Tensor:
    """The class of each pixel of the image, from [K, h, w] over its input."""
    size = tuple(size or (geometry.sizes[index].tolist() if geometry else logits.shape[1:]))
    logits = torch.cat([torch.zeros_like(logits), logits]) if len(logits) == 1 else logits
    step = max(_VALUES_AT_ONCE // math.prod(size), 1)
    best, mask = logits.new_full(size, -math.inf), logits.new_zeros(size, dtype=torch.long)
    for start in range(0, len(logits), step):
        part = logits[start : start + step]
        values, labels = (geometry.map_to_image(part, index, size) if geometry else resized(part[None], size)[0]).max(0)
        mask, best = (labels + start).where(values > best, mask), values.maximum(best)
    return mask


class PixelCounts(KeepingWorst):
    def __init__(self, task: Task, names: Sequence[str]) -> None:
        super().__init__(task)
        self._names = names

    def batch_sums(self, outputs: Tensor, batch: Batch) -> dict[str, Any]:
        count, failed = len(self._names), outputs.isnan().flatten(1).any(1)
        total = outputs.new_zeros((count, count), dtype=torch.long)
        geometry = batch.targets.geometry
        for index, mask in enumerate(batch.targets.own):
            truth = mask.long()
            predicted = mask_of(outputs[index], geometry, index, truth.shape).where(~failed[index], (truth + 1) % count)
            matrix = (truth * count + predicted)[truth != VOID].bincount(minlength=count**2).reshape(count, count)
            total += matrix
            if matrix.any():
                score = float(_overlaps(matrix.cpu())[0].nanmean())
                self.offer(batch, index, score, partial(_shrunk, truth, predicted))
        return {"confusion": total, "not_finite": failed.sum()}

    def metrics(self, sums: dict[str, Tensor]) -> dict[str, float]:
        matrix = sums["confusion"].double()
        iou, dice = (float(each.nanmean()) for each in _overlaps(matrix))
        return {"miou": iou, "dice": dice, "pixel_accuracy": float(matrix.trace() / matrix.sum())}

    def more_fields(self, sums: dict[str, Tensor]) -> dict[str, Any]:
        matrix = sums["confusion"]
        right = matrix.diag().double()
        scores = torch.stack([right / matrix.sum(0), right / matrix.sum(1), *_overlaps(matrix)], 1).tolist()
        classes = tuple(
            ClassOverlap(name, pixels, *(None if math.isnan(score) else score for score in row))
            for name, pixels, row in zip(self._names, matrix.sum(1).tolist(), scores, strict=True)
        )
        return {"classes": classes, "confusion": tuple(map(tuple, matrix.tolist())), "details": self.worst()}


def _overlaps(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's IoU and Dice."""
    right, both = matrix.diag().double(), matrix.sum(0) + matrix.sum(1)
    return right / (both - right), 2 * right / both


def _shrunk(*masks: Tensor) -> list[np.ndarray]:
    step = math.ceil(max(masks[0].shape) / PANEL_SIDE)
    return [mask[step // 2 :: step, step // 2 :: step].short().cpu().numpy() for mask in masks]
