"""Named columns of samples with their labels, as every reader gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor

IMAGE = "image"
"""The name of the column of images."""
ImageShape = tuple[int, int, int]
"""Channels, height and width."""


class Column(Protocol):
    """One value for each sample, in memory or on disk."""

    @property
    def in_memory(self) -> bool:
        """Whether `take` is quick. If not, it is called from worker threads."""

    def __len__(self) -> int: ...

    def take(self, rows: Tensor, /) -> Any:
        """The values of these rows as one batch, on the CPU."""

    def locate(self, row: int, /) -> str:
        """Where a user finds this sample: its file, or its line."""


class Images:
    """A column of images."""

    shape: ImageShape
    """Their own shape; where they differ, the most common one."""
    pixel_max: float
    """The value of a white pixel: 255, or 1 for floats in 0..1."""
    in_memory: bool

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        """These images as [N, *shape], resized and changed between grey and colour, on the scale 0..`pixel_max`."""
        raise NotImplementedError

    def locate(self, row: int) -> str:
        raise NotImplementedError

    @property
    def white(self) -> float:
        return self.pixel_max

    def name(self, index: int) -> str:
        return self.locate(index)


class _UserImages(Images):
    """A user's own object with `shape`, `white`, `in_memory`, `take` and `name`, as a column."""

    def __init__(self, images: Any) -> None:
        self.images, self.shape, self.pixel_max, self.in_memory = images, images.shape, images.white, images.in_memory

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        return self.images.take(indices, shape or self.shape)

    def locate(self, row: int) -> str:
        return self.images.name(row)


@dataclass(frozen=True, eq=False, init=False)
class Split:
    """Samples with their labels.

    `labels` holds class numbers (int64, [N]) or float32 targets ([N, K]), one for each of `rows`, which index the
    `columns`. So a subset shares its samples with the whole. `images` is short for the column "image".
    """

    source: str
    """The file or folder, for messages."""
    columns: Mapping[str, Column]
    labels: Tensor
    rows: Tensor
    classes: tuple[str, ...] | None
    """The name of each class number, where the data has names."""

    def __init__(
        self,
        source: str,
        images: Images | None = None,
        labels: Tensor | None = None,
        rows: Tensor | None = None,
        classes: tuple[str, ...] | None = None,
        columns: Mapping[str, Column] | None = None,
    ) -> None:
        if images is not None:
            columns = {**(columns or {}), IMAGE: images if hasattr(images, "locate") else _UserImages(images)}
        if not columns or labels is None or rows is None:
            raise TypeError("A Split needs images or columns, labels and rows.")
        vars(self).update(source=source, columns=columns, labels=labels, rows=rows, classes=classes)

    @property
    def images(self) -> Images:
        if IMAGE not in self.columns:
            raise AttributeError(f"{self.source} holds no images. Its samples are in `columns`.")
        return cast(Images, self.columns[IMAGE])

    def locate(self, position: int) -> str:
        """Where a user finds the sample at this position of the split."""
        return next(iter(self.columns.values())).locate(int(self.rows[position]))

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
