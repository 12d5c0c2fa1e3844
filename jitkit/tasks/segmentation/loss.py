"""Cross-entropy over pixels, with a Dice term that keeps small classes from being drowned."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.data.masks import VOID


@dataclass(frozen=True, eq=False)
class PixelLoss:
    independent: bool = False
    """Whether each channel has a sigmoid of its own."""
    dice: bool = True
    smoothing: float = 0.0
    class_weights: Tensor | None = None

    def __str__(self) -> str:
        return ("bce" if self.independent else "cross-entropy") + " and Dice" * self.dice

    def __call__(self, logits: Tensor, masks: Tensor) -> Tensor:
        """For each image, from [N, K, H, W] and [N, H, W]."""
        logits, labelled, labels = logits.flatten(2), (masks != VOID).flatten(1), masks.flatten(1).clamp(min=0)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        elif self.independent:
            truth = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
            smoothed = truth * (1 - self.smoothing) + self.smoothing / 2
            errors = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").sum(1)
            return self._total(errors, logits.sigmoid(), labels, labelled)
        logs = logits.log_softmax(1)
        errors = -logs.gather(1, labels[:, None])[:, 0]
        if self.smoothing:
            errors = errors.lerp(-logs.mean(1), self.smoothing)
        return self._total(errors, logs.exp(), labels, labelled)

    def _total(self, errors: Tensor, chances: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
        counted = labelled.to(errors)
        weights = counted if self.class_weights is None else counted * self.class_weights.to(errors)[labels]
        loss = (errors * weights).sum(1) / weights.sum(1).clamp(min=1e-12)
        if not self.dice:
            return loss
        truth = torch.zeros_like(chances).scatter_(1, labels[:, None], counted[:, None])
        shared, true = (chances * truth).sum(2), truth.sum(2)
        misses = 1 - 2 * shared / ((chances * counted[:, None]).sum(2) + true).clamp(min=1)
        return loss + (misses * (true > 0)).sum(1) / (true > 0).sum(1).clamp(min=1)
