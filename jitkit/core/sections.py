"""What a task shows of a result. The terminal and the report each draw these in their own way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Confusion:
    """A row for each true class, a column for each predicted one."""

    title: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Figure:
    content: Image | str
    caption: str
    source: str
    """The sample's file, or its row."""


@dataclass(frozen=True)
class Gallery:
    title: str
    figures: Sequence[Figure]


Section = Table | Confusion | Gallery
