"""A table with one image in each row: which columns hold pixels, labels, splits or nothing of use."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jitkit.data.images import ArrayImages, square_side
from jitkit.data.labels import RawSplit, number_in
from jitkit.data.naming import names_a_label, parse_name, pattern_of, words_of
from jitkit.data.settings import DataSettings
from jitkit.data.streams import translate_io_errors
from jitkit.data.tables.csv import CsvTable, is_packed
from jitkit.data.tables.csv_pixels import read_pixels
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_INDEX_NAME = re.compile(r"|unnamed \d+|(image |sample |row )?(id|idx|index|no|nr)|row|imageid|level 0")


class ImageTable:
    """The pixels of a file's rows and, where it has them, their labels and splits."""

    def __init__(self, path: Path, settings: DataSettings, needs_labels: bool = True) -> None:
        table = CsvTable(path, settings, of_pixels=True)
        self.text_columns = [column for column, cells in enumerate(table.sample) if _is_text(cells)]
        self.path, self.settings, self.table, self.names = path, settings, table, table.names
        self.filled = [column for column, cells in enumerate(table.sample) if self.names[column] or any(cells)]
        labels = self.chosen_labels() if settings.label_column is not None else self.named_labels()
        splits = [column for column in self.text_columns if column not in labels and self.holds_splits(column)][:1]
        rest = [column for column in self.filled if column not in labels + splits]
        pixels, other = self.pixels_among(self.without_index(rest, bool(labels)))
        undecided = not labels and settings.label_column is None
        if undecided and len(other) == 1:
            labels, other, undecided = other, [], False
        if undecided and other and needs_labels:
            raise self.several_labels(other)
        if other:
            _log.warning(f"{path}: left out the column(s) {self.titles(other)}, which hold neither pixels nor labels.")
        if not pixels:
            raise JitkitError(f"{path} has no columns of pixels. For image files, pass a folder of class folders.")
        with translate_io_errors(path):
            self.lines, self.pixels, text = read_pixels(table, pixels, labels + splits)
        self.labels = text[:, : len(labels)] if labels else None
        self.classes = tuple(self.names[column] for column in labels) if table.has_header and labels[1:] else None
        self.splits = np.array(list(map(self.split_of, text[:, -1], self.lines))) if splits else None
        self.label_is_last, self._guessed = labels == self.filled[-1:], False
        one_too_many = len(pixels) > 1 and not self.is_image(len(pixels))
        if undecided and not other and one_too_many and (needs_labels or self.is_image(len(pixels) - 1)):
            end = _label_end(self.pixels, path)
            self.label_is_last, self._guessed = bool(end), True
            self.labels, self.pixels = self.pixels[:, end], self.pixels[:, :-1] if end else self.pixels[:, 1:]

    def images(self, rows: np.ndarray | slice = slice(None)) -> ArrayImages:
        path, lines = self.path, self.lines[rows]
        if self._guessed:
            end, self._guessed = "last" if self.label_is_last else "first", False
            _log.info(f"{path}: the label is taken from the {end} column (see --label-column).")
        return ArrayImages.of(self.pixels[rows], str(path), self.settings, lambda row: f"{path}, line {lines[row]}")

    def parts(self, split: str) -> dict[str, RawSplit]:
        """All rows as `split`, unless a column tells the split of each."""
        if self.labels is None:
            raise JitkitError(
                f"{self.path} has no labels: its rows hold pixels alone. If a column holds them, name it with "
                "--label-column. For unlabelled images, use jitkit predict."
            )
        chosen: dict[str, np.ndarray | slice] = {split: slice(None)}
        if self.splits is not None:
            chosen = {str(name): self.splits == name for name in np.unique(self.splits)}
        source = str(self.path)
        return {
            name: RawSplit(source, self.images(rows), self.labels[rows], self.classes) for name, rows in chosen.items()
        }

    def holds_splits(self, column: int) -> bool:
        return all(parse_name(cell).split for cell in self.table.sample[column])

    def split_of(self, cell: str, line: int) -> str:
        if split := parse_name(cell).split:
            return split
        raise JitkitError(f"{self.path}, line {line}: {cell!r:.60} is no split. Write train, val or test.")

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
        if re.fullmatch(r"[0-9]{1,9}", name) and 1 <= int(name) <= self.table.width:
            return int(name) - 1
        if name and name in folded:
            return folded.index(name)
        if name in ("first", "last"):
            return (self.without_index(self.filled, False) or self.filled)[0 if name == "first" else -1]
        raise JitkitError(
            f"{self.path} has no column {name!r}. Give --label-column a name from the header, a number from 1 to "
            f"{self.table.width}, first or last."
        )

    def named_labels(self) -> list[int]:
        named = [column for column in self.filled if names_a_label(self.names[column])]
        if 2 * len(named) > self.table.width > 2:
            return []  # Pixels called x_0_y_0 and so on.
        family = len({words_of(self.names[column])[0] for column in named}) == 1 and all(
            column not in self.text_columns and len(words_of(self.names[column])) > 1 for column in named
        )
        if len(named) > 1 and not family:
            raise self.several_labels(named)
        return named

    def without_index(self, columns: list[int], label_is_known: bool) -> list[int]:
        if self.table.has_header:
            named = [column for column in columns if not _INDEX_NAME.fullmatch(" ".join(words_of(self.names[column])))]
            if len(named) < len(columns) <= len(named) + 3:
                unnamed = [
                    column for column in columns if not self.names[column] and not self.table.looks_unique(column)
                ]
                return sorted(named + unnamed)
        values = len(columns) - (not label_is_known)
        if columns and not self.is_image(values) and self.is_image(values - 1) and self.table.looks_unique(columns[0]):
            numbers = [number_in(cell) for cell in self.table.sample[columns[0]]]
            # Labels can differ in each of a few rows, too; but then they do not count up.
            if len(numbers) > 10 or None in numbers or (np.diff(np.array(numbers)) == 1).all():
                return columns[1:]
        return columns

    def pixels_among(self, columns: list[int]) -> tuple[list[int], list[int]]:
        """The columns of pixels in the image's order, and the others."""
        text = set(self.text_columns)
        numeric = [column for column in columns if column not in text]
        patterns = {column: pattern_of(self.names[column]) for column in numeric}
        [(usual, count)] = Counter(patterns.values()).most_common(1) or [("", 0)]
        packed = [column for column in numeric if is_packed(self.table.sample[column][0])]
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


def _is_text(cells: Sequence[str]) -> bool:
    words = [cell for cell in cells if cell and number_in(cell) is None and not is_packed(cell)]
    return 2 * sum(word.lower() not in ("nan", "inf", "-inf") for word in words) > len(cells)


def _label_end(values: np.ndarray, path: Path) -> int:
    """0 or -1: the end of the table that does not look like a corner of the images."""
    brightest = float(values[:, 1:-1].max(initial=0))
    first, last = (_looks_like_pixels(values[:, end], values[:, end * 3 + 1], brightest) for end in (0, -1))
    if first == last:
        raise JitkitError(
            f"{path}: no column is called label, and the values do not tell whether it comes first or last. "
            "Pass --label-column first or --label-column last."
        )
    return -1 if first else 0


def _looks_like_pixels(column: np.ndarray, neighbour: np.ndarray, brightest: float) -> bool:
    with np.errstate(all="ignore"):
        if (column % 1 > 0).mean() > 0.1 or (column == neighbour).mean() > 0.7:
            return True
        if 64 < brightest < 2 * float(column.max()):
            return True
        return len(column) >= 20 and bool(np.corrcoef(column, neighbour)[0, 1] > 0.7)
