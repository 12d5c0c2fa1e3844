"""Labelled images, as every reader gives them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

ImageShape = tuple[int, int, int]
"""Channels, height and width."""


class Images(Protocol):
    """Unlabelled images, in memory or on disk."""

    @property
    def shape(self) -> ImageShape:
        """Their own shape; where they differ, the most common one."""

    @property
    def white(self) -> float:
        """The value of a white pixel: 255, or 1 for floats in 0..1."""

    @property
    def in_memory(self) -> bool:
        """Whether `take` is quick. If not, it is called from worker threads."""

    def __len__(self) -> int: ...

    def take(self, indices: Tensor, shape: ImageShape) -> Tensor:
        """These images as [N, *shape], resized and changed between grey and colour, on the scale 0..`white`."""

    def name(self, index: int) -> str:
        """Where a user finds this image: its file, or its row."""


@dataclass(frozen=True, eq=False)
class Split:
    """Images with their labels.

    `labels` holds class numbers (int64, [N]) or float32 targets ([N, K]), one for each of `rows`, which index
    `images`. So a subset shares its pixels with the whole.
    """

    source: str
    """The file or folder, for messages."""
    images: Images
    labels: Tensor
    rows: Tensor
    classes: tuple[str, ...] | None = None
    """The name of each class number, where the data has names."""

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, indices: Tensor | slice) -> Split:
        return replace(self, labels=self.labels[indices], rows=self.rows[indices])

    def hold_out(self, fraction: float, seed: int) -> tuple[Split, Split]:
        """The rest, and a random `fraction` of the samples; each gets at least one."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        count = min(max(round(len(self) * fraction), 1), len(self) - 1)
        return self.subset(order[count:].sort().values), self.subset(order[:count].sort().values)


@dataclass(frozen=True)
class Data:
    """A data set's splits, which all number their classes alike. Data that has no splits is all `train`."""

    train: Split | None
    val: Split | None = None
    test: Split | None = None
