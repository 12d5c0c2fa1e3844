"""What a task shows of a result. The terminal and the report each draw these in their own way."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

PANEL_SIDE = 480
Colour = tuple[int, int, int]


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


@dataclass(frozen=True)
class Panels:
    """Pictures of one sample, side by side."""

    pictures: Mapping[str, Image]
    """By their titles, such as "Truth" and "Prediction". The report shrinks them to `PANEL_SIDE`."""
    caption: str
    source: str


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: Sequence[Panels]
    key: Mapping[str, Colour] = field(default_factory=dict)
    """What the colours in the pictures stand for."""


@dataclass(frozen=True)
class Scatter:
    title: str
    points: Sequence[tuple[float, float]]
    """The true value and the predicted one."""


Section = Table | Confusion | Gallery | Comparison | Scatter


def class_colour(label: int) -> Colour:
    """Neighbouring numbers are far apart in hue, and those of a like hue differ in shade."""
    saturation, value = ((0.85, 0.95), (0.9, 0.65), (0.5, 1.0))[label // 3 % 3]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(0.6 + label * 0.382, saturation, value))
    return red, green, blue
