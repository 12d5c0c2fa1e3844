"""A CSV file as named columns, read a block at a time, less its titles, comments and footnotes."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jitkit.data.labels import number_in, text_of
from jitkit.data.naming import names_a_label
from jitkit.data.settings import DataSettings
from jitkit.data.tables.records import Record, cells_of, records_of, rows_of
from jitkit.data.tables.typed import csv_lines
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_HEAD_RECORDS = 60
_SAMPLE_ROWS = 30
_SURELY_NUMBERED = 9
"""A row that counts up through this many columns is a header; a shorter one could be a sample."""
_BLOCK_CELLS = 800_000
_BLOCK_CHARACTERS = 64 << 20


class CsvTable:
    """Opening it reads the first rows, which tell the columns' names and types. `read` reads the rest, once."""

    names: list[str]
    """Empty strings for the columns that have none."""
    sample: list[list[str]]
    """The first cells of each column."""
    text_columns: list[int]
    """The others hold numbers."""

    def __init__(self, path: Path, settings: DataSettings, noun: str = "value") -> None:
        """`noun` is what messages call a number in the table."""
        self.path, self._noun = path, noun
        self._delimiter, records = records_of(csv_lines(path, settings.encoding), path)
        head = list(itertools.islice(records, _HEAD_RECORDS))
        rows = rows_of(head, self._delimiter)
        self._notes: list[int] = []
        width = _usual_width(rows)
        while rows and _is_note(rows[0], width):
            self._notes.append(head.pop(0).line)
            del rows[0]
        self.has_header = bool(rows) and (
            self._is_header(rows, head[0]) if settings.header is None else settings.header
        )
        if len(rows) <= self.has_header:
            raise self._empty()
        self._header = head.pop(0) if self.has_header else None
        names = rows.pop(0) if self.has_header else []
        self._records = itertools.chain(head, records)
        self.width = _usual_width(rows)
        rows = [row for row in rows if len(row) == self.width][:_SAMPLE_ROWS]
        self.sample = [list(cells) for cells in zip(*rows, strict=True)]
        self.names = [""] * self.width
        if self._header:
            self.names = named_columns(names, self.sample, f"{path}, line {self._header.line}")
        self.text_columns = [column for column, cells in enumerate(self.sample) if _is_text(cells)]

    def looks_unique(self, column: int) -> bool:
        return len(set(self.sample[column])) == len(self.sample[column])

    def read(self, numeric: Sequence[int], text: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's line, its `numeric` columns (uint8 if all fit, else float32), and its `text` columns.

        A lone numeric column may hold several numbers in each cell, with spaces between them.
        """
        dtype: type = np.uint8
        buffer, width, lines, strings = bytearray(), 0, [], []
        for block in _blocks(self._body(), self.width):
            columns = cells_of(block, self._delimiter)
            numbers = self._numbers([columns[column] for column in numeric], numeric, block, width)
            if dtype is np.uint8 and not np.array_equal(numbers, numbers.clip(0, 255).round()):
                buffer, dtype = bytearray(np.frombuffer(buffer, dtype).astype(np.float32)), np.float32
            buffer += numbers.astype(dtype).tobytes()
            width = numbers.shape[1]
            lines.append(np.array([record.line for record in block]))
            strings.append(np.array([columns[column].to_pylist() for column in text], object).reshape(-1, len(block)).T)
        if not lines:
            raise self._empty()
        if self._notes:
            _log.warning(
                f"{self.path}: left out line(s) {listed(self._notes)}, which hold a title, a header or a note."
            )
        return np.concatenate(lines), np.frombuffer(buffer, dtype).reshape(-1, width), np.concatenate(strings)

    def _empty(self) -> JitkitError:
        return JitkitError(f"{self.path} is empty: it has no rows of {self._noun}s. Fill it or remove it.")

    def _is_header(self, rows: Sequence[list[str]], record: Record) -> bool:
        numbers = [number for cell in rows[0] if (number := number_in(cell)) is not None]
        words = [cell for cell in rows[0] if cell and number_in(cell) is None]
        if len(words) > len(numbers) and not any(map(is_packed, words)):
            return True
        return counts_up(rows, f"{self.path}, line {record.line}")

    def _body(self) -> Iterator[Record]:
        header, footnote = self._header and self._header.text.replace('"', ""), None
        for record in self._records:
            if record.text.replace('"', "") == header:
                self._notes.append(record.line)
            elif record.width == self.width and not footnote:
                yield record
            elif _is_note(row := rows_of([record], self._delimiter)[0], self.width):
                self._notes.append(record.line)
                footnote = footnote or (None if row[0].startswith("#") else record)
            else:
                wrong = footnote or record
                raise JitkitError(
                    f"{self.path}, line {wrong.line} has {wrong.width} values where the other rows have {self.width}. "
                    "Complete or remove that row."
                )

    def _numbers(self, columns: list[pa.Array], places: Sequence[int], block: list[Record], width: int) -> np.ndarray:
        cells = pa.concat_arrays(columns)
        if bytes(cells.buffers()[2]).translate(None, b"0123456789.+-eE"):
            cells = compute.replace_substring(compute.utf8_trim_whitespace(cells), ",", ".")
        if packed := len(columns) == 1:
            lists = compute.utf8_split_whitespace(cells)
            counts, cells = lists.value_lengths().to_numpy(), lists.flatten()
            if (wrong := counts != (width := width or counts[0])).any():
                raise JitkitError(
                    f"{self.path}, line {block[wrong.argmax()].line} has {counts[wrong.argmax()]} {self._noun}s where "
                    f"the first row has {width}. Complete or remove that row."
                )
        shape = (len(block), len(cells) // len(block))
        try:
            values = cells.cast(pa.float64()).cast(pa.float32()).to_numpy()
        except pa.ArrowInvalid as error:
            grid = np.array(cells.to_pylist(), object).reshape(shape, order="C" if packed else "F")
            (row, column), cell = next(item for item in np.ndenumerate(grid) if number_in(item[1]) is None)
            raise JitkitError(
                f"{self.path}, line {block[row].line}, column {places[0 if packed else column] + 1}: "
                f"the {self._noun} {cell!r:.60} is not a number. Correct or remove that row."
            ) from error
        return values.reshape(shape, order="C" if packed else "F")


def counts_up(rows: Sequence[list[str]], where: str) -> bool:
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


def named_columns(header: list[str], sample: Sequence[list[str]], where: str) -> list[str]:
    """A name, or an empty one, for each column of the `sample`."""
    names = [text_of(cell) for cell in header]
    names[0] = names[0].lstrip("# ")  # As numpy.savetxt writes a header.
    if len(names) == len(sample) - 1 and len(set(sample[0])) == len(sample[0]):  # As R writes row names.
        names.insert(0, "")
    if len(names) != len(sample):
        raise JitkitError(
            f"{where} names {len(names)} columns, but the rows have {len(sample)} values. "
            "Make them agree. Decimal commas need quotes, or semicolons between the values."
        )
    return names


def _blocks(records: Iterator[Record], width: int) -> Iterator[list[Record]]:
    """Arrow spends time on each column of each block, so a wide table gets large blocks."""
    block, size, most = [], 0, max(_BLOCK_CELLS // width, 500)
    for record in records:
        block.append(record)
        if (size := size + len(record.text)) > _BLOCK_CHARACTERS or len(block) == most:
            yield block
            block, size = [], 0
    if block:
        yield block


def is_packed(cell: str) -> bool:
    """Whether one cell holds a whole array, with spaces between its numbers."""
    pieces = cell.split(maxsplit=4)[:4]
    return len(pieces) == 4 and None not in map(number_in, pieces)


def _is_text(cells: Sequence[str]) -> bool:
    words = [cell for cell in cells if cell and number_in(cell) is None and not is_packed(cell)]
    return 2 * sum(word.lower() not in ("nan", "inf", "-inf") for word in words) > len(cells)


def _is_note(row: Sequence[str], width: int) -> bool:
    """Whether a row is a title, comment or footnote: words, and far too few cells for a sample."""
    numbers = [number_in(cell) is not None for cell in row if cell]
    return not numbers or (not numbers[0] and 2 * sum(numbers) <= len(numbers) and 2 * len(numbers) <= width)


def _usual_width(rows: Sequence[list[str]]) -> int:
    """That of the rows which end in or before a number, as titles and headers seldom do."""
    widths = Counter(len(row) for row in rows if any(number_in(cell) is not None for cell in row[-3:]))
    return max(widths, key=lambda width: (widths[width] * width, width), default=max(map(len, rows), default=0))
