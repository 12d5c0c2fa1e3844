"""A table in memory, whatever it was read from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jitkit.data.columns import Locator, Numbers, Texts
from jitkit.data.labels import text_of

MOST_EXACT_CELLS = 4_000_000
"""A larger table keeps its numbers in float32, as most models take them."""


@dataclass(frozen=True)
class Frame:
    source: str
    columns: dict[str, Numbers | Texts]
    named: bool
    """If not, the columns are called by their numbers, from 1."""
    locate: Locator

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


def distinct_names(names: Sequence[object]) -> list[str]:
    """A column without a name is called by its number, and a name that comes again is numbered."""
    taken: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = re.sub(r"\s+", " ", text_of(name)) or f"Unnamed: {number}"
        while name in taken:
            name = f"{name} ({number})"
        taken[name] = None
    return list(taken)


def narrowed(values: np.ndarray) -> np.ndarray:
    """In float32, unless whole numbers would change: those may be codes."""
    with np.errstate(over="ignore", invalid="ignore"):
        small = values.astype(np.float32)
        large = np.abs(values) > 2**24
        return values if large.any() and (values[large] % 1 == 0).all() else small
