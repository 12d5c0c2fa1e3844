"""A CSV file's pixels and labels, read a block at a time into the smallest dtype that holds them."""

from __future__ import annotations

import itertools
import logging
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jitkit.data.csv.columns import Columns, find_columns, has_header, is_note, label_end, usual_width
from jitkit.data.csv.rows import Row, rows_of
from jitkit.data.images import ArrayImages
from jitkit.data.labels import Part, number_in
from jitkit.data.naming import parse_name
from jitkit.data.settings import DataSettings
from jitkit.data.streams import opened
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_SAMPLE_ROWS = 60
_BLOCK_CELLS = 100_000


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    pixels: np.ndarray
    lines: np.ndarray
    labels: np.ndarray | None
    classes: tuple[str, ...] | None
    splits: np.ndarray | None

    def images(self, settings: DataSettings, rows: np.ndarray | slice = slice(None)) -> ArrayImages:
        path, lines = self.path, self.lines[rows]
        return ArrayImages.of(self.pixels[rows], str(path), settings, lambda index: f"{path}, line {lines[index]}")

    def parts(self, settings: DataSettings, split: str) -> dict[str, Part]:
        """All rows as `split`, unless a column tells the split of each."""
        if self.labels is None:
            raise JitkitError(
                f"{self.path} has no labels: its rows hold pixels alone. If a column holds them, name it with "
                "--label-column. For unlabelled images, use jitkit predict."
            )
        chosen: dict[str, np.ndarray | slice] = {split: slice(None)}
        if self.splits is not None:
            chosen = {str(name): self.splits == name for name in np.unique(self.splits)}
        return {
            name: Part(str(self.path), self.images(settings, rows), self.labels[rows], self.classes)
            for name, rows in chosen.items()
        }


def read_table(path: Path, settings: DataSettings, needs_labels: bool = True) -> Table:
    notes: list[int] = []
    with opened(path) as stream:
        rows = rows_of(stream, path, settings.encoding)
        header, sample = _top(list(itertools.islice(rows, _SAMPLE_ROWS)), path, settings, notes)
        columns = find_columns(header, sample, path, settings, needs_labels)
        table = _gather(_body(itertools.chain(sample, rows), header, columns.width, path, notes), columns, path)
    if notes:
        _log.warning(f"{path}: left out line(s) {listed(notes)}, which hold a title, a header or a note.")
    return table


def _top(rows: list[Row], path: Path, settings: DataSettings, notes: list[int]) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows below it."""
    width = usual_width(rows) if rows else 0
    while rows and is_note(rows[0], width):
        notes.append(rows.pop(0).line)
    header = None
    if rows and (has_header(rows, path) if settings.header is None else settings.header):
        header = rows.pop(0)
    if not rows:
        raise _empty(path)
    return header, rows


def _empty(path: Path) -> JitkitError:
    return JitkitError(f"{path} is empty: it has no rows of pixels. Fill it or remove it.")


def _body(rows: Iterable[Row], header: Row | None, width: int, path: Path, notes: list[int]) -> Iterator[Row]:
    footnotes: list[Row] = []
    for row in rows:
        if len(row.cells) == width and not footnotes and (header is None or row.cells != header.cells):
            yield row
        elif (header and row.cells == header.cells) or (row.cells[0].startswith("#") and is_note(row, width)):
            notes.append(row.line)
        elif is_note(row, width):
            footnotes.append(row)
        else:
            wrong = footnotes[0] if footnotes else row
            raise JitkitError(
                f"{path}, line {wrong.line} has {len(wrong.cells)} values where the other rows have {width}. "
                "Complete or remove that row."
            )
    notes.extend(row.line for row in footnotes)


def _gather(rows: Iterator[Row], columns: Columns, path: Path) -> Table:
    pixels = _Pixels(columns, path)
    lines: list[int] = []
    labels: list[str] = []
    splits: list[str] = []
    while block := list(itertools.islice(rows, min(max(_BLOCK_CELLS // columns.width, 1), 500))):
        pixels.extend(block)
        lines += [row.line for row in block]
        labels += [row.cells[column] for row in block for column in columns.labels]
        if columns.split is not None:
            splits += [_split_of(row, columns.split, path) for row in block]
    if not lines:
        raise _empty(path)
    values = pixels.as_array()
    stored = np.array(_decoded(labels, path), object).reshape(len(lines), -1) if columns.labels else None
    if columns.label_at_an_end:
        end = label_end(values, path)
        stored, values = values[:, end], values[:, :-1] if end else values[:, 1:]
    classes = columns.label_names if len(columns.labels) > 1 else ()
    return Table(path, values, np.array(lines), stored, classes or None, np.array(splits) if splits else None)


def _split_of(row: Row, column: int, path: Path) -> str:
    if split := parse_name(row.cells[column]).split:
        return split
    raise JitkitError(f"{path}, line {row.line}: {row.cells[column]!r:.60} is no split. Write train, val or test.")


def _decoded(labels: list[str], path: Path) -> list[str]:
    try:
        "".join(labels).encode()
    except UnicodeEncodeError:
        _log.warning(f"{path} is not Unicode, so its labels are read as Windows-1252. If not, pass --encoding NAME.")
        return [label.encode(errors="surrogateescape").decode("cp1252", errors="replace") for label in labels]
    return labels


class _Pixels:
    """Grows in place, as bytes until a value needs float32."""

    def __init__(self, columns: Columns, path: Path) -> None:
        self.columns, self.path = columns.pixels, path
        first, last = self.columns[0], self.columns[-1]
        adjacent = self.columns == tuple(range(first, last + 1))
        self.cells_of = operator.itemgetter(slice(first, last + 1)) if adjacent else operator.itemgetter(*self.columns)
        self.buffer = bytearray()
        self.dtype: type = np.uint8
        self.width = 0

    def extend(self, block: list[Row]) -> None:
        values = self._parsed(block)
        if self.dtype is np.uint8 and not np.array_equal(values, values.clip(0, 255).round()):
            self.buffer = bytearray(np.frombuffer(self.buffer, np.uint8).astype(np.float32))
            self.dtype = np.float32
        self.buffer += values.astype(self.dtype).tobytes()

    def as_array(self) -> np.ndarray:
        return np.frombuffer(self.buffer, self.dtype).reshape(-1, self.width)

    def _parsed(self, block: list[Row]) -> np.ndarray:
        if len(self.columns) == 1:
            cells = [row.cells[self.columns[0]].split() or [""] for row in block]
        else:
            cells = [self.cells_of(row.cells) for row in block]
        self.width = self.width or len(cells[0])
        try:
            text = [";".join(row).replace(",", ".") or ";" for row in cells]
            values = np.loadtxt(text, np.float32, comments=None, delimiter=";", ndmin=2)
            if values.shape == (len(block), self.width):
                return values
        except ValueError:
            pass
        with np.errstate(over="ignore"):
            return np.array([self._one_by_one(*pair) for pair in zip(block, cells, strict=True)], np.float32)

    def _one_by_one(self, row: Row, cells: list[str]) -> list[float | None]:
        if len(cells) != self.width:
            raise JitkitError(
                f"{self.path}, line {row.line} has {len(cells)} pixels where the first row has {self.width}. "
                "Complete or remove that row."
            )
        values = [number_in(cell.strip()) for cell in cells]
        if None in values:
            index = values.index(None)
            raise JitkitError(
                f"{self.path}, line {row.line}, column {self.columns[min(index, len(self.columns) - 1)] + 1}: "
                f"the pixel {cells[index]!r:.60} is not a number. Correct or remove that row."
            )
        return values
