"""Named columns of samples with their labels, as every reader gives them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from jitkit.data.settings import RECORDED, DataSettings
from jitkit_converters.errors import JitkitError

_MANY_LABELS = 20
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
    settings: DataSettings = DataSettings()
    """What they were read with."""
    reread: Callable[[DataSettings], Images] | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        """These images as [N, *shape], resized and changed between grey and colour, on the scale 0..`pixel_max`."""
        raise NotImplementedError

    def locate(self, row: int) -> str:
        raise NotImplementedError

    def sizes(self, indices: Tensor) -> Tensor:
        """[N, 2]: the own height and width of these images."""
        return torch.tensor(self.shape[1:]).expand(len(indices), 2)

    def slow_at(self, shape: ImageShape) -> bool:
        """Whether `take` does so much work for this shape that its result is worth keeping."""
        return math.prod(self.shape[1:]) > max(math.prod(shape[1:]), 64 * 64)

    def reading(self) -> dict[str, Any]:
        """The settings that a model's record keeps."""
        return {name: value for name in RECORDED if (value := getattr(self.settings, name))}

    def following(self, recorded: Mapping[str, Any]) -> Images:
        """Read as a model's record says, in all that the user left open."""
        settled = recorded == self.settings.recorded or all(getattr(self.settings, n) is not None for n in recorded)
        return self if settled or self.reread is None else self.reread(self.settings.following(recorded))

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


@dataclass(frozen=True)
class Header:
    """What is known of the columns of a table."""

    named: bool
    """If not, they are called by their numbers, from 1."""
    labels: tuple[str, ...] = ()
    """Those that held the labels."""
    doubt: str | None = None
    """A sentence, if that is a guess."""
    order: tuple[str, ...] = ()
    """All of them, as they are stored."""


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
    header: Header | None
    """For the columns of a table; and for images that are not plainly so, with the reason why they are no table."""
    reread: Callable[..., Split] | None
    """All rows of the same arrays or table, with these changes to their `DataSettings`."""

    def __init__(
        self,
        source: str,
        images: Images | None = None,
        labels: Tensor | None = None,
        rows: Tensor | None = None,
        classes: tuple[str, ...] | None = None,
        columns: Mapping[str, Column] | None = None,
        header: Header | None = None,
        reread: Callable[..., Split] | None = None,
    ) -> None:
        if images is not None:
            columns = {**(columns or {}), IMAGE: images if isinstance(images, Images) else _UserImages(images)}
        if not columns or labels is None or rows is None:
            raise TypeError("A Split needs images or columns, labels and rows.")
        vars(self).update(source=source, columns=columns, labels=labels, rows=rows, classes=classes)
        vars(self).update(header=header, reread=reread)

    @property
    def holds_images(self) -> bool:
        return isinstance(self.columns.get(IMAGE), Images)

    @property
    def images(self) -> Images:
        """Arrays and tables that are not plainly pixels are read as images when these are first asked for."""
        if not (split := self.as_images()).holds_images:
            raise AttributeError(f"{self.source} holds no images. Its samples are in `columns`.")
        return cast(Images, split.columns[IMAGE])

    def as_images(self) -> Split:
        return self if self.holds_images else self.read_with(read_as="image")

    def as_stored(self) -> Split:
        """With the stored arrays or the table's own columns, where those were taken for images."""
        return self.read_with(read_as="array") if self.holds_images else self

    def read_with(self, **changes: Any) -> Split:
        """The same samples, as other settings give them. Labels that were replaced since stay."""
        if self.reread is None or (own := self.reread()).columns is not self.columns:
            return self
        other = self.reread(**changes)
        as_read = self.labels is own.labels or torch.equal(self.labels, own.labels[self.rows])
        if as_read and torch.equal(self.rows, own.rows):
            return other
        if len(own) != len(other):
            raise JitkitError(f"{self.source} has other rows when it is read so. Give load_data the input_kind.")
        part = other.subset(self.rows)
        return part if as_read else replace(part, labels=self.labels, classes=self.classes)

    def locate(self, position: int) -> str:
        """Where a user finds the sample at this position of the split."""
        return next(iter(self.columns.values())).locate(int(self.rows[position]))

    def __len__(self) -> int:
        return len(self.rows)

    def __deepcopy__(self, memo: Any) -> Split:
        """The samples never change, and `read_with` knows them by their identity."""
        return replace(self, labels=self.labels.clone(), rows=self.rows.clone())

    def subset(self, indices: Tensor | slice) -> Split:
        return replace(self, labels=self.labels[indices], rows=self.rows[indices])

    def counts_things(self) -> bool:
        """Whether labels that are whole numbers are too many and too scattered for classes, as prices are."""
        if self.classes or self.holds_images or self.labels.dim() > 1 or self.labels.is_floating_point():
            return False
        distinct = len(self.labels.unique())
        return distinct > _MANY_LABELS and (int(self.labels.max()) > 1.2 * distinct or 2 * distinct > len(self))

    def hold_out(self, fraction: float, seed: int, stratified: bool = False) -> tuple[Split, Split]:
        """The rest, and a random `fraction` of the samples; each gets at least one.

        If `stratified`, each class keeps its share, and the rest keeps a sample of each unless all have only one.
        """
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        count = min(max(round(len(self) * fraction), 1), len(self) - 1)
        if stratified and self.labels.dim() == 1 and not self.labels.is_floating_point() and not self.counts_things():
            _, labels, totals = self.labels[order].unique(return_inverse=True, return_counts=True)
            ranks = labels.argsort(stable=True).argsort() - (totals.cumsum(0) - totals)[labels]
            shares = ((ranks + 0.5) / totals[labels]).masked_fill(ranks == totals[labels] - 1, 2)
            order, count = order[shares.argsort(stable=True)], min(count, max(len(self) - len(totals), 1))
        return self.subset(order[count:].sort().values), self.subset(order[:count].sort().values)


def without_labels(source: str, columns: Mapping[str, Column]) -> Split:
    count = len(next(iter(columns.values())))
    return Split(source, None, torch.empty(count, 0), torch.arange(count), columns=columns)


@dataclass(frozen=True)
class Data:
    """A data set's splits, which all number their classes alike. Data that has no splits is all `train`."""

    train: Split | None
    val: Split | None = None
    test: Split | None = None
