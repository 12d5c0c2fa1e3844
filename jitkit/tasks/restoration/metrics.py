"""PSNR and SSIM, in each target's own pixels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.tasks.pixels import KeepingWorst, as_picture
from jitkit.tasks.protocol import Batch, Task

_WINDOW, _SIGMA = 11, 1.5
_LEAST_ERROR = 1e-10
"""Caps the PSNR of an exact copy at 100 dB."""
_DETAIL = 320


def ssim(image: Tensor, target: Tensor) -> Tensor:
    """Wang and others (2004), on [C, H, W] in 0..1, over the places where the whole window fits."""
    reach = (min(_WINDOW, *image.shape[1:]) - 1) // 2
    weights = (-torch.arange(-reach, reach + 1).square() / (2 * _SIGMA**2)).softmax(0).to(image)
    x, y = image - 0.5, target - 0.5  # Centred, so that the variances lose less to rounding.
    planes = torch.cat([x, y, x * x + y * y, x * y])[None]
    for shape in ((-1, 1), (1, -1)):
        planes = F.conv2d(planes, weights.reshape(shape).expand(planes.shape[1], 1, -1, -1), groups=planes.shape[1])
    mean_x, mean_y, squares, product = planes[0].chunk(4)
    structure = (2 * (product - mean_x * mean_y) + 0.03**2) / (squares - mean_x.square() - mean_y.square() + 0.03**2)
    mean_x, mean_y = mean_x + 0.5, mean_y + 0.5
    return (structure * (2 * mean_x * mean_y + 0.01**2) / (mean_x.square() + mean_y.square() + 0.01**2)).mean()


class Fidelity(KeepingWorst):
    def __init__(self, task: Task, restored: Callable[..., Tensor]) -> None:
        super().__init__(task)
        self._restored = restored

    def batch_sums(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        rows, geometry = [], batch.targets.geometry
        for index, target in enumerate(batch.targets.own):
            target = target if geometry is None or geometry.corners is None else batch.targets.carried[index]
            image = self._restored(outputs, geometry, index, target.shape[1:]).to(target)
            failed = image.isnan().any()
            image = image.clamp(0, 1).where(~failed, (target < 0.5).to(target))
            error = F.mse_loss(image, target)
            psnr, spread = -10 * error.clamp(min=_LEAST_ERROR).log10(), target.var((1, 2), correction=0).mean()
            rows.append(torch.stack([psnr, ssim(image, target), error, spread, failed.to(error)]))
            self.offer(batch, index, float(psnr), partial(_detail, target, image))
        return dict(zip(("psnr", "ssim", "error", "spread", "not_finite"), torch.stack(rows).sum(0), strict=True))

    def metrics(self, sums: dict[str, Tensor]) -> dict[str, float]:
        return {name: float(sums[name] / sums["samples"]) for name in ("psnr", "ssim")}

    def more_fields(self, sums: dict[str, Tensor]) -> dict[str, Any]:
        """With the squared error as a share of that of a flat image."""
        return {"details": (self.worst(), float(sums["error"] / sums["spread"]) if sums["spread"] else math.nan)}


def _detail(target: Tensor, image: Tensor) -> tuple[Any, ...]:
    """The part with the most error, and where it is as shares of the sides. Shrinking would hide the error."""
    errors, (height, width) = (image - target).square().sum(0), target.shape[1:]
    top, left = (
        int(line.unfold(0, min(_DETAIL, len(line)), 1).sum(1).argmax()) for line in (errors.sum(1), errors.sum(0))
    )
    truth, made = (as_picture(each[:, top : top + _DETAIL, left : left + _DETAIL]) for each in (target, image))
    return truth, made, (left / width, top / height, (left + truth.width) / width, (top + truth.height) / height)
