"""Which row is the header, and which columns hold pixels, labels, splits or nothing of use."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jitkit.data.csv.rows import Row
from jitkit.data.images import square_side
from jitkit.data.labels import number_in, text_of
from jitkit.data.naming import parse_name, words_of
from jitkit.data.settings import DataSettings
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_LABEL_WORDS = {"label", "labels", "class", "target", "y", "digit", "category"}
_INDEX_NAME = re.compile(r"|unnamed \d+|(image |sample |row )?(id|idx|index|no|nr)|row|imageid|level 0")
_SURELY_NUMBERED = 9
"""A row that counts up through this many columns is a header; a shorter one could be an image."""
_ROWS_TO_JUDGE = 30


@dataclass(frozen=True)
class Columns:
    width: int
    pixels: tuple[int, ...]
    labels: tuple[int, ...]
    label_names: tuple[str, ...]
    split: int | None
    label_at_an_end: bool
    """The label is the first or last of `pixels`, and only all the values can tell which."""


def is_note(row: Row, width: int) -> bool:
    """Whether a row is a title, comment or footnote: words, and far too few cells for an image."""
    filled = [cell.strip() for cell in row.cells if cell.strip()]
    numbers = sum(number_in(cell) is not None for cell in filled)
    return number_in(filled[0]) is None and 2 * numbers <= len(filled) and 2 * len(filled) <= width


def usual_width(rows: Sequence[Row]) -> int:
    """That of the rows which end in or before a number, as rows of pixels do."""
    widths = Counter(len(row.cells) for row in rows if any(_is_number(cell) for cell in row.cells[-3:]))
    return max(widths, key=lambda width: (widths[width] * width, width), default=max(len(row.cells) for row in rows))


def has_header(rows: Sequence[Row], path: Path) -> bool:
    first, *rest = rows
    numbers = [number for cell in first.cells if (number := number_in(cell.strip())) is not None]
    words = [cell for cell in first.cells if cell.strip() and not _is_number(cell)]
    if len(words) > len(numbers) and not any(map(_is_packed, words)):
        return True
    # pandas and spreadsheets number the columns that have no names.
    if len(numbers) < 2 or numbers[0] not in (0, 1) or (np.diff(numbers) != 1).any():
        return False
    if words:
        below = rest[0].cells if rest else []
        return any(
            cell in words and (_names_a_label(cell) or _is_number(under))
            for cell, under in zip(first.cells, below, strict=False)
        )
    if len(numbers) < _SURELY_NUMBERED and numbers[0] == 0:
        raise JitkitError(
            f"{path}, line {first.line} counts up from 0, so it could be an image or the numbers of the columns. "
            "Pass --header or --no-header."
        )
    return len(numbers) >= _SURELY_NUMBERED


def find_columns(
    header: Row | None, rows: Sequence[Row], path: Path, settings: DataSettings, needs_labels: bool
) -> Columns:
    table = _Sample(header, rows, path, settings)
    labels = table.chosen_labels() if settings.label_column is not None else table.named_labels()
    split = next((column for column in table.text if column not in labels and table.holds_splits(column)), None)
    rest = [column for column in table.filled if column not in labels and column != split]
    pixels, other = table.pixels_among(table.without_index(rest, bool(labels)))
    undecided = not labels and settings.label_column is None
    if undecided and len(other) == 1:
        labels, other, undecided = other, [], False
    if undecided and other and needs_labels:
        raise table.several_labels(other)
    if other:
        _log.warning(f"{path}: left out the column(s) {table.titles(other)}, which hold neither pixels nor labels.")
    if not pixels:
        raise JitkitError(f"{path} has no columns of pixels. For image files, pass a folder with a folder per class.")
    at_an_end = undecided and not other and len(pixels) > 1 and not table.is_image(len(pixels))
    at_an_end = at_an_end and (needs_labels or table.is_image(len(pixels) - 1))
    names = tuple(table.names[column] for column in labels) if header else ()
    return Columns(table.width, tuple(pixels), tuple(labels), names, split, at_an_end)


class _Sample:
    """The header and the first rows, by column."""

    def __init__(self, header: Row | None, rows: Sequence[Row], path: Path, settings: DataSettings) -> None:
        self.path, self.settings, self.has_header = path, settings, header is not None
        self.width = usual_width(rows)
        self.rows = [row.cells for row in rows if len(row.cells) == self.width][:_ROWS_TO_JUDGE]
        self.names = self._names(header)
        self.filled = [column for column in range(self.width) if self.names[column] or any(self.cells(column))]
        self.text = [column for column in self.filled if self._is_text(column)]

    def _names(self, header: Row | None) -> list[str]:
        if header is None:
            return [""] * self.width
        names = [text_of(cell) for cell in header.cells]
        names[0] = names[0].lstrip("# ")  # As numpy.savetxt writes a header.
        if len(names) == self.width - 1 and self._counts_rows(0):  # As R writes row names.
            names.insert(0, "")
        if len(names) != self.width:
            raise JitkitError(
                f"{self.path}, line {header.line} names {len(names)} columns, but the rows have {self.width} values. "
                "Make them agree. Decimal commas need quotes, or semicolons between the values."
            )
        return names

    def cells(self, column: int) -> list[str]:
        return [row[column].strip() for row in self.rows]

    def _is_text(self, column: int) -> bool:
        words = [cell for cell in self.cells(column) if cell and not _is_number(cell) and not _is_packed(cell)]
        return 2 * sum(word.lower() not in ("nan", "inf", "-inf") for word in words) > len(self.rows)

    def _counts_rows(self, column: int) -> bool:
        return len(set(self.cells(column))) == len(self.rows)

    def holds_splits(self, column: int) -> bool:
        return all(parse_name(cell).split for cell in self.cells(column))

    def is_image(self, count: int) -> bool:
        if self.settings.image_shape is not None:
            return count == np.prod(self.settings.image_shape)
        return square_side(count) > 1 or square_side(count / 3) > 2

    def titles(self, columns: Sequence[int]) -> str:
        return listed([repr(self.names[column] or column + 1) for column in columns])

    def several_labels(self, columns: Sequence[int]) -> JitkitError:
        return JitkitError(
            f"{self.path}: the label could be in any of the columns {self.titles(columns)}. "
            "Choose with --label-column NAME, or list several with commas for one-hot or multiple labels."
        )

    def chosen_labels(self) -> list[int]:
        wanted = str(self.settings.label_column).strip()
        folded = [name.casefold() for name in self.names]
        if wanted.casefold() == "none":
            return []
        pieces = [wanted] if wanted.casefold() in folded else wanted.split(",")
        return [self._column_called(piece.strip().casefold(), folded) for piece in pieces]

    def _column_called(self, name: str, folded: list[str]) -> int:
        if re.fullmatch(r"[0-9]{1,9}", name) and 1 <= int(name) <= self.width:
            return int(name) - 1
        if name and name in folded:
            return folded.index(name)
        if name in ("first", "last"):
            return (self.without_index(self.filled, False) or self.filled)[0 if name == "first" else -1]
        raise JitkitError(
            f"{self.path} has no column {name!r}. Give --label-column a name from the header, a number from 1 to "
            f"{self.width}, first or last."
        )

    def named_labels(self) -> list[int]:
        named = [column for column in self.filled if _names_a_label(self.names[column])]
        if 2 * len(named) > self.width > 2:
            return []  # Pixels called x_0_y_0 and so on.
        family = len({words_of(self.names[column])[0] for column in named}) == 1 and all(
            column not in self.text and len(words_of(self.names[column])) > 1 for column in named
        )
        if len(named) > 1 and not family:
            raise self.several_labels(named)
        return named

    def without_index(self, columns: list[int], label_is_known: bool) -> list[int]:
        if self.has_header:
            named = [column for column in columns if not _INDEX_NAME.fullmatch(" ".join(words_of(self.names[column])))]
            if len(named) < len(columns) <= len(named) + 3:
                unnamed = [column for column in columns if not self.names[column] and not self._counts_rows(column)]
                return sorted(named + unnamed)
        values = len(columns) - (not label_is_known)
        if columns and not self.is_image(values) and self.is_image(values - 1) and self._counts_rows(columns[0]):
            numbers = [number_in(cell) for cell in self.cells(columns[0])]
            # Labels can differ in each of a few rows, too; but then they do not count up.
            if len(self.rows) > 10 or None in numbers or (np.diff(np.array(numbers)) == 1).all():
                return columns[1:]
        return columns

    def pixels_among(self, columns: list[int]) -> tuple[list[int], list[int]]:
        """The columns of pixels in the image's order, and the others."""
        text = set(self.text)
        numeric = [column for column in columns if column not in text]
        patterns = {column: re.sub(r"\d+", "0", self.names[column]).casefold() for column in numeric}
        [(usual, count)] = Counter(patterns.values()).most_common(1) or [("", 0)]
        packed = [column for column in numeric if _is_packed(self.rows[0][column])]
        if len(packed) == 1:
            pixels = packed
        elif len(numeric) == 3 * count:  # Named by colour, as in r0, g0 and b0.
            pixels = numeric
        elif "0" in usual and (self.is_image(count) or (count == len(numeric) - 1 and not self.is_image(count + 1))):
            pixels = [column for column in numeric if patterns[column] == usual]
        else:
            pixels = numeric
        if usual.count("0") == 1 and all(patterns[column] == usual for column in pixels) and self.is_image(len(pixels)):
            pixels.sort(key=lambda column: int(re.findall(r"\d+", self.names[column])[0][:18]))
        return pixels, sorted(set(columns) - set(pixels))


def label_end(values: np.ndarray, path: Path) -> int:
    """0 or -1: the end of the table that does not look like a corner of the images."""
    brightest = float(values[:, 1:-1].max(initial=0))
    first, last = (_looks_like_pixels(values[:, end], values[:, end * 3 + 1], brightest) for end in (0, -1))
    if first == last:
        raise JitkitError(
            f"{path}: no column is called label, and the values do not tell whether it comes first or last. "
            "Pass --label-column first or --label-column last."
        )
    _log.info(f"{path}: the label is taken from the {'last' if first else 'first'} column (see --label-column).")
    return -1 if first else 0


def _looks_like_pixels(column: np.ndarray, neighbour: np.ndarray, brightest: float) -> bool:
    with np.errstate(all="ignore"):
        if (column % 1 > 0).mean() > 0.1 or (column == neighbour).mean() > 0.7:
            return True
        if 64 < brightest < 2 * float(column.max()):
            return True
        return len(column) >= 20 and bool(np.corrcoef(column, neighbour)[0, 1] > 0.7)


def _names_a_label(name: str) -> bool:
    words = words_of(name)
    return words == ["y"] or bool(_LABEL_WORDS.intersection(words) - {"y"})


def _is_number(cell: str) -> bool:
    return number_in(cell.strip()) is not None


def _is_packed(cell: str) -> bool:
    """Whether one cell holds a whole image, with spaces between its pixels."""
    pieces = cell.split(maxsplit=4)[:4]
    return len(pieces) == 4 and all(map(_is_number, pieces))
