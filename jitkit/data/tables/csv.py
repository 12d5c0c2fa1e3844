"""A CSV file's header and samples, read a block at a time, less its titles, comments and footnotes."""

from __future__ import annotations

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import length_hint
from pathlib import Path

import numpy as np
import pyarrow as pa

from jitkit.data.labels import number_in, text_of
from jitkit.data.naming import names_a_label, words_of
from jitkit.data.settings import DataSettings
from jitkit.data.tables.named_columns import names_an_identifier
from jitkit.data.tables.numbers import are_numbers, is_missing, is_number
from jitkit.data.tables.plain import plain_columns
from jitkit.data.tables.records import Record, delimited, records_in
from jitkit.data.tables.typed import csv_lines
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_FEWEST_HEAD_RECORDS, _MOST_HEAD_RECORDS, _FEWEST_SAMPLE_ROWS = 60, 200, 30
_HEAD_CELLS = 40_000
_TELLING_COLUMNS = 500
_SURELY_NUMBERED = 9
"""A row that counts up through this many columns is a header; a shorter one could be a sample."""
_BLOCK_CELLS = 400_000
_BLOCK_CHARACTERS = 32 << 20
_PLAIN = re.compile(r"[+-]?\d*[.,]?\d*(e[+-]?\d+)?|n/?a|nan|null|\?", re.IGNORECASE)
_TOTAL = re.compile(r'[\s,;|"]*((grand |sub)?totals?|sum|summe|gesamt):?"?[\t,;|]', re.IGNORECASE)
Block = tuple[np.ndarray, list[pa.Array]]
"""The lines of some samples, and their columns."""


class CsvTable:
    """Opening it reads the first rows. `blocks` reads the rest, once."""

    names: list[str]
    """Empty strings for the columns that have none."""
    sample: list[list[str]]
    """The first cells of each column."""

    def __init__(self, path: Path, settings: DataSettings, of_pixels: bool = False) -> None:
        """A table `of_pixels` has no prose, no missing numbers and no totals."""
        self.path, self._of_pixels = path, of_pixels
        self._notes: list[int] = []
        self._waiting: list[Record] = []
        self.delimiter, self._lines = delimited(csv_lines(path, settings.encoding))
        records = self._records(self._lines)
        head = list(itertools.islice(records, _FEWEST_HEAD_RECORDS))
        most = min(_MOST_HEAD_RECORDS, _HEAD_CELLS // max((record.width for record in head), default=1))
        head += itertools.islice(records, max(most - len(head), 0))
        rows = [record.row for record in head]
        self._filled = max(_median_filled(rows), _median_filled(row for row in rows if any(map(is_number, row[-3:]))))
        while rows[1:] and self._is_title(rows[0], head[1:]):
            self._notes.append(head.pop(0).line)
            del rows[0]
        is_header = bool(rows) and (
            _is_header(rows, f"{path}, line {head[0].line}") if settings.header is None else settings.header
        )
        if len(rows) <= is_header:
            raise self._empty()
        self._header: Record | None = head.pop(0) if is_header else None
        names = rows.pop(0) if is_header else []
        if self._header and _holds_units(rows):
            note, row = head.pop(0), rows.pop(0)
            if all(row) and sum(map(bool, names)) < len(row) - 1:  # The first line only groups the columns.
                note, self._header, names = self._header, note, row
            self._notes.append(note.line)
        self.has_header, self._head = is_header, head
        self._padded_width = _usual_width([record for record in head if not self._is_comment(record)] or head)
        widths = Counter(record.width for record in head if len(record.cells) == self._padded_width)
        own_width = widths.most_common(1)[0][0] if of_pixels else max(widths)
        self.width = max(min(len(names), self._padded_width), own_width)
        rows = [row for row, record in zip(rows, head, strict=True) if self._fits(record)]
        rows = [row for row in rows if row != names and not self._is_note(row)] or rows
        rows = rows[:-1] if rows[1:] and not of_pixels and _TOTAL.match(head[-1].text) else rows
        self.sample = list(map(list, _columns(rows[: max(most, _FEWEST_SAMPLE_ROWS)], self.width)))
        self._plain = {column for column, cells in enumerate(self.sample) if all(map(_PLAIN.fullmatch, set(cells)))}
        self._may_sum = not of_pixels and len(self._plain) > 1 and sum(bool(_TOTAL.match(r.text)) for r in head) < 2
        self.names = self._names(self._header) if self._header else [""] * self.width

    def looks_unique(self, column: int) -> bool:
        return len(set(self.sample[column])) == len(self.sample[column])

    def blocks(self, numeric: Collection[int], mark: str) -> Iterator[Block]:
        """Of strings, but the `numeric` columns come as float64 where Arrow reads them with this decimal `mark`."""
        empty = True
        for block in filter(None, self._blocks(self._plain.intersection(numeric), mark)):
            empty = False
            yield block
        if empty:
            raise self._empty()
        if notes := sorted([*self._notes, *(record.line for record in self._waiting)]):
            _log.warning(f"{self.path}: left out line(s) {listed(notes)}, which hold a title, a header or a note.")

    def _empty(self) -> JitkitError:
        noun = "pixels" if self._of_pixels else "values"
        return JitkitError(f"{self.path} is empty: it has no rows of {noun}. Fill it or remove it.")

    def _records(self, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
        return records_in(lines, self.delimiter, self.path, prose=not self._of_pixels)

    def _names(self, header: Record) -> list[str]:
        names = list(map(text_of, header.row))
        names[0] = names[0].lstrip("# ")  # As numpy.savetxt writes a header.
        if len(names) == self.width - 1 and self.looks_unique(0):  # R gives its row names no title.
            counts = self.sample[0] == [str(row + 1) for row in range(len(self.sample[0]))]
            if len(header.cells) < self.width or (counts and names[0] and not names_an_identifier(names[0])):
                names.insert(0, "")
        names += [""] * (min(len(header.cells), self.width) - len(names))
        if len(names) != self.width:
            raise JitkitError(
                f"{self.path}, line {header.line} names {len(names)} columns, but the rows have {self.width} values. "
                "Make them agree. Decimal commas need quotes, or semicolons between the values."
            )
        return names

    def _fits(self, record: Record) -> bool:
        return record.width <= self.width <= len(record.cells)

    def _is_note(self, row: Sequence[str]) -> bool:
        """Words, in far fewer cells than a sample fills."""
        cells = list(filter(None, row))
        return (len(cells) == 1 < self._filled or 3 * len(cells) <= self._filled) and not is_number(cells[0])

    def _is_comment(self, record: Record) -> bool:
        return record.cells[0].startswith("#") and self._is_note(record.row)

    def _is_title(self, row: Sequence[str], below: Sequence[Record]) -> bool:
        is_full = len(row) == _usual_width(below)
        if not row[0] and is_full:  # The header over an index without a name.
            return False
        return self._is_note(row) or (row[0].startswith("#") and not is_full and len(row) != self._filled)

    def _blocks(self, plain: set[int], mark: str) -> Iterator[Block | None]:
        yield self._careful(self._head)
        longest = max(len(record.text) for record in self._head)
        # Arrow spends time on each column of each block, so a wide table gets large blocks.
        size = min(max(_BLOCK_CELLS // self.width, 500), _BLOCK_CHARACTERS // longest + 1)
        while block := list(itertools.islice(self._lines, size)):
            yield (plain and self._fast(block, plain, mark)) or self._careful(self._records_from(block))

    def _fast(self, block: list[tuple[int, str]], plain: set[int], mark: str) -> Block | None:
        numbers, texts = zip(*block, strict=True)
        if self._waiting or any(map(_TOTAL.match, texts[-9:])) or (self._header and self._header.text in texts):
            return None
        columns = plain_columns(texts, self.delimiter, self._padded_width, plain, mark, gaps=not self._of_pixels)
        if not columns or any(any(padding.to_pylist()) for padding in columns[self.width :]):
            return None
        return np.array(numbers), columns[: self.width]

    def _records_from(self, block: list[tuple[int, str]]) -> Iterator[Record]:
        """A cell of several lines may reach beyond the block."""
        own = iter(block)
        for record in self._records(itertools.chain(own, self._lines)):
            yield record
            if not length_hint(own):
                return

    def _careful(self, records: Iterable[Record]) -> Block | None:
        lines, cells = [], list[str]()
        for record in self._samples(records):
            lines.append(record.line)
            cells += record.cells[: self.width]
        columns = [pa.array(cells[column :: self.width], pa.string()) for column in range(self.width)]
        return (np.array(lines), columns) if lines else None

    def _samples(self, records: Iterable[Record]) -> Iterator[Record]:
        """Sparse rows and totals wait until it is clear whether they are samples or end the table."""
        header, width = self._header and self._header.cells[: self._header.width], self.width
        for record in records:
            if record.cells[: record.width] == header or (
                record.cells[0].startswith("#") and (not self._fits(record) or self._is_comment(record))
            ):
                self._notes.append(record.line)
            elif (self._may_sum and _TOTAL.match(record.text)) or (
                2 * record.width <= width and self._is_note(record.row)
            ):
                self._waiting.append(record)
            else:
                for each in (*self._waiting, record):
                    if not self._fits(each):
                        raise JitkitError(
                            f"{self.path}, line {each.line} has {each.width} values where the other rows have {width}. "
                            "Complete or remove that row. Text that holds the separator needs quotes."
                        )
                    yield each
                self._waiting.clear()


def _columns(rows: Sequence[Sequence[str]], most: int) -> list[tuple[str, ...]]:
    """The first so many, filled up with empty cells."""
    columns = list(itertools.islice(itertools.zip_longest(*rows, fillvalue=""), most))
    return columns + [("",) * len(rows)] * (most - len(columns))


def _median_filled(rows: Iterable[Sequence[str]]) -> int:
    counts = sorted(len(row) - row.count("") for row in rows)
    return counts[len(counts) // 2] if counts else 0


def _usual_width(records: Iterable[Record]) -> int:
    """With the empty cells at the end."""
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=widths.__getitem__, default=0)


def _is_header(rows: Sequence[list[str]], where: str) -> bool:
    first = rows[0]
    pairs = list(zip(first, _columns(rows[1:], len(first)), strict=True))
    numeric = [
        cell for cell, cells in pairs[:_TELLING_COLUMNS] if are_numbers(cells) and not all(map(is_missing, cells))
    ]
    words = [cell for cell in numeric if not is_number(cell) and not is_missing(cell) and not is_packed(cell)]
    if 2 * len(words) >= len(numeric) > 0:
        return True
    names = list(filter(None, numeric))  # They may be numbers, such as years.
    could_name = len(set(names)) == len(names) and not any(map(is_packed, names))
    if could_name and any(_titles_labels(cell, [] if first in rows[1:] else cells) for cell, cells in pairs):
        return True
    if numeric:
        return _counts_up(rows, where)
    repeats = any(cells.count(cell) > 1 for cell, cells in pairs if cell) and first not in rows[1:]
    return not repeats and not any(is_number(cell) or re.search(r"(\S+\s+){4}|[?!]", cell) for cell in first)


def _titles_labels(cell: str, below: Sequence[str]) -> bool:
    """Classes may be called "target" or "class 1" themselves."""
    if len(cell) >= 20 or not names_a_label(cell) or cell in below:
        return False
    return len(words_of(cell)) == 1 or not any(map(names_a_label, below))


def _counts_up(rows: Sequence[list[str]], where: str) -> bool:
    """Whether the first row numbers the columns, as pandas and spreadsheets do with those that have no names."""
    numbers = [number for cell in rows[0] if (number := number_in(cell)) is not None]
    words = [cell for cell in rows[0] if cell and number_in(cell) is None]
    if len(numbers) < 2 or numbers[0] not in (0, 1) or (np.diff(numbers) != 1).any():
        return False
    if words:
        pairs = zip(rows[0], rows[1] if rows[1:] else [], strict=False)
        return any(cell in words and (names_a_label(cell) or number_in(below) is not None) for cell, below in pairs)
    if len(numbers) < _SURELY_NUMBERED and numbers[0] == 0:
        raise JitkitError(
            f"{where} counts up from 0, so it could be a sample or the numbers of the columns. "
            "Pass --header or --no-header."
        )
    return len(numbers) >= _SURELY_NUMBERED


def _holds_units(rows: Sequence[list[str]]) -> bool:
    """Whether the first row has only words over the columns of numbers, as a second line of the header has."""
    below = _columns(rows[1:6], _TELLING_COLUMNS)
    cells = [cell for cell, own in zip(rows[0], below, strict=False) if own and all(map(is_number, own))]
    return not any(map(is_number, cells)) and sum(cell == "-" or not is_missing(cell) for cell in cells) > 1


def is_packed(cell: str) -> bool:
    """Whether one cell holds a whole array, with spaces between its numbers."""
    pieces = cell.split(maxsplit=4)[:4]
    return len(pieces) == 4 and None not in map(number_in, pieces)
