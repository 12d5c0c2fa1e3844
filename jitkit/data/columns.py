"""Columns of numbers and of text, as tables and arrays give them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkit_converters.errors import JitkitError

Locator = Callable[[int], str]


@dataclass(frozen=True, eq=False)
class Numbers:
    """A number or an array of them for each sample, as stored. NaN stands for a missing value."""

    values: np.ndarray
    locate: Locator
    flaw: str | None = None
    """Why the column cannot be used, such as a word among its numbers. One that nobody uses may have any."""
    in_memory = True

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.values[rows.numpy()]))

    def texts(self, rows: Tensor) -> list[str]:
        values = self.values[rows.numpy()].astype(str).reshape(len(rows), -1).tolist()
        return [" ".join("" if cell == "nan" else cell.removesuffix(".0") for cell in cells) for cells in values]


@dataclass(frozen=True, eq=False)
class Texts:
    """A string for each sample; an empty one where it is missing."""

    cells: Any
    """Arrow's strings, without nulls."""
    locate: Locator
    name: str = ""
    in_memory = True

    @staticmethod
    def of(cells: Sequence[str], locate: Locator, name: str = "") -> Texts:
        import pyarrow as pa  # Arrow is slow to import.

        return Texts(pa.array([cell.encode(errors="replace") for cell in cells], pa.large_string()), locate, name)

    def __len__(self) -> int:
        return len(self.cells)

    def take(self, rows: Tensor) -> list[str]:
        return list(self.cells.take(rows.numpy()).to_pylist())

    texts = take

    @cached_property
    def numbers(self) -> Numbers:
        """What the cells spell. With words among them, that has a flaw."""
        from jitkit.data.tables.numbers import NumberReader  # Arrow is slow to import.

        reader = NumberReader(self.name)
        return Numbers(reader.read(self.cells, self.locate), self.locate, reader.flaw)


def joined_columns(parts: Sequence[Mapping[str, Numbers | Texts]]) -> dict[str, Numbers | Texts]:
    """The rows of several files, one after another."""
    leads = [next(iter(part.values())) for part in parts]
    starts = np.cumsum([0, *map(len, leads)])

    def locate(row: int) -> str:
        owner = int(starts.searchsorted(row, "right")) - 1
        return leads[owner].locate(row - int(starts[owner]))

    shapes = [{n: c.values.shape[1:] if isinstance(c, Numbers) else () for n, c in part.items()} for part in parts]
    for lead, own in zip(leads, shapes, strict=True):
        if own != shapes[0]:
            raise JitkitError(
                f"{lead.locate(0)} has other columns or shapes than {locate(0)}. Pass one file at a time."
            )
    return {name: _stacked([part[name] for part in parts], name, locate) for name in parts[0]}


def _stacked(pieces: Sequence[Numbers | Texts], name: str, locate: Locator) -> Numbers | Texts:
    if len(numbers := [piece for piece in pieces if isinstance(piece, Numbers)]) < len(pieces):
        return Texts.of([cell for piece in pieces for cell in piece.texts(torch.arange(len(piece)))], locate, name)
    flaw = next((piece.flaw for piece in numbers if piece.flaw), None)
    return Numbers(np.concatenate([piece.values for piece in numbers]), locate, flaw)
