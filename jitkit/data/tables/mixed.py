"""A CSV file whose columns hold anything: numbers, names, sentences and gaps."""

from __future__ import annotations

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import length_hint
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jitkit.data.columns import Numbers, Texts
from jitkit.data.naming import names_a_label
from jitkit.data.settings import DataSettings
from jitkit.data.tables.csv import counts_up, named_columns
from jitkit.data.tables.frames import MOST_EXACT_CELLS, Frame, distinct_names, narrowed
from jitkit.data.tables.numbers import MARKS, NumberReader, are_numbers, decimal_marks, is_missing, is_number
from jitkit.data.tables.plain import plain_columns
from jitkit.data.tables.records import Record, cells_of, delimited, records_in, rows_of
from jitkit.data.tables.typed import csv_lines
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_HEAD_RECORDS = 200
_HEAD_CELLS = 40_000
_BLOCK_CELLS = 400_000
_BLOCK_CHARACTERS = 16 << 20
_PLAIN = re.compile(r"[+-]?\d*[.,]?\d*(e[+-]?\d+)?|n/?a|nan|null|\?", re.IGNORECASE)
_TOTAL = re.compile(r'[\s,;|"]*((grand |sub)?totals?|sum|summe|gesamt):?"?[\t,;|]', re.IGNORECASE)


class MixedTable:
    """Opening it reads the first rows. `read` reads the rest, once."""

    def __init__(self, path: Path, settings: DataSettings) -> None:
        self.path, self._settings = path, settings
        self._notes: list[int] = []
        self._waiting: list[Record] = []
        self._delimiter, self._lines = delimited(csv_lines(path, settings.encoding))
        records = records_in(self._lines, self._delimiter, path, prose=True)
        head = list(itertools.islice(records, 20))
        most = min(_HEAD_RECORDS, _HEAD_CELLS // max((record.width for record in head), default=1))
        head += itertools.islice(records, max(most - 20, 0))
        rows = rows_of(head, self._delimiter)
        self._filled = sorted(sum(map(bool, row)) for row in rows)[len(rows) // 2] if rows else 0
        while rows[1:] and self._is_title(rows[0], head[0], head[1:]):
            self._notes.append(head.pop(0).line)
            del rows[0]
        self.has_header = bool(rows) and (
            self._is_header(rows, head[0]) if settings.header is None else settings.header
        )
        if len(rows) <= self.has_header:
            raise self._empty()
        self._header = head.pop(0) if self.has_header else None
        names = rows.pop(0) if self.has_header else []
        if self.has_header and _holds_units(rows):
            self._notes.append(head.pop(0).line)
            del rows[0]
        self._head = head
        [(usual, _)] = Counter(record.cells for record in head).most_common(1)
        self.width = max(min(len(names), usual), *(record.width for record in head if record.cells == usual))
        rows = [row for row, record in zip(rows, head, strict=True) if self._fits(record)]
        rows = [row for row in rows if row != names and not self._is_note(row)] or rows
        rows = rows[:-1] if rows[1:] and _TOTAL.match(head[-1].text) else rows
        self.sample = [[row[column] if column < len(row) else "" for row in rows] for column in range(self.width)]
        self._plain = [column for column, cells in enumerate(self.sample) if all(map(_PLAIN.fullmatch, cells))]
        self._may_sum = len(self._plain) > 1 and sum(bool(_TOTAL.match(record.text)) for record in head) < 2
        self.names = [str(column + 1) for column in range(self.width)]
        if self._header:
            names += [""] * (min(self._header.cells, self.width) - len(names))
            self.names = distinct_names(named_columns(names, self.sample, f"{path}, line {self._header.line}"))

    def read(self, stays_text: Callable[[str], bool]) -> Frame:
        """`stays_text` names the columns that keep their spelling even where they hold numbers."""
        numeric = [c for c, cells in enumerate(self.sample) if are_numbers(cells) and not stays_text(self.names[c])]
        marks = {column: decimal_marks(self.sample[column]) for column in numeric}
        asked, overall = MARKS[self._settings.decimal], set().union(*marks.values())
        dotted = (cell for column in numeric for cell in self.sample[column] if "." in cell and is_number(cell))
        if self._delimiter == ";" and not (asked or overall) and (cell := next(dotted, None)):
            raise JitkitError(
                f"{self.path}: the point in {cell!r} could set off decimals or thousands. Pass --decimal point or "
                "--decimal comma."
            )
        readers = {c: NumberReader(self.names[c], (asked, marks[c], overall)) for c in numeric}
        pieces: list[list[np.ndarray | pa.Array]] = [[] for _ in self.names]
        line_blocks, count = [], 0
        mark = "," if any(reader.mark == "," for reader in readers.values()) else "."
        plain = {column for column in self._plain if column in readers and (readers[column].mark or ".") == mark}
        for lines, block in self._blocks(plain, mark):
            line_blocks.append(np.array(lines))
            count += len(lines) * self.width
            locate = _locator(self.path, line_blocks[-1])
            for column, cells in enumerate(block):
                if column in readers:
                    values = np.array(cells) if cells.type == pa.float64() else readers[column].read(cells, locate)
                    pieces[column].append(narrowed(values) if count > MOST_EXACT_CELLS else values)
                else:
                    pieces[column].append(compute.utf8_trim_whitespace(cells).cast(pa.large_string()))
        if not line_blocks:
            raise self._empty()
        if notes := sorted([*self._notes, *(record.line for record in self._waiting)]):
            _log.warning(f"{self.path}: left out line(s) {listed(notes)}, which hold a title, a header or a note.")
        locate = _locator(self.path, np.concatenate(line_blocks))
        columns: dict[str, Numbers | Texts] = {}
        for column, name in enumerate(self.names):
            own, pieces[column] = pieces[column], []
            if column in readers:
                values = np.concatenate([narrowed(piece) for piece in own] if count > MOST_EXACT_CELLS else own)
                columns[name] = Numbers(values, locate, readers[column].flaw)
            else:
                columns[name] = Texts(pa.concat_arrays(own), locate, name)
            if (not self.has_header or name == f"Unnamed: {column + 1}") and _is_blank(columns[name]):
                del columns[name]
        return Frame(str(self.path), columns, self.has_header, locate)

    def _empty(self) -> JitkitError:
        return JitkitError(f"{self.path} is empty: it has no rows of values. Fill it or remove it.")

    def _fits(self, record: Record) -> bool:
        return record.width <= self.width <= record.cells

    def _is_note(self, row: Sequence[str]) -> bool:
        """Words, in far fewer cells than a sample fills."""
        cells = [cell for cell in row if cell]
        few = len(cells) == 1 < self._filled or 3 * len(cells) <= self._filled
        return not cells or (few and not is_number(cells[0]))

    def _is_title(self, row: Sequence[str], record: Record, below: Sequence[Record]) -> bool:
        usual = Counter(each.cells for each in below).most_common(1)[0][0]
        if not row[0] and record.width == usual:  # The header over an index without a name.
            return False
        return self._is_note(row) or (row[0].startswith("#") and record.width != usual)

    def _is_header(self, rows: Sequence[list[str]], record: Record) -> bool:
        first, below = rows[0], list(itertools.zip_longest(*rows[1:], fillvalue=""))
        pairs = list(zip(first, below, strict=False))
        numeric = [cell for cell, cells in pairs if are_numbers(cells) and not all(map(is_missing, cells))]
        words = [cell for cell in numeric if not is_number(cell) and not is_missing(cell)]
        if 2 * len(words) >= len(numeric) > 0 or any(len(cell) < 20 and names_a_label(cell) for cell in first):
            return True
        if numeric:
            return counts_up(rows, f"{self.path}, line {record.line}")
        repeats = any(cells.count(cell) > 1 for cell, cells in pairs if cell) and first not in rows[1:]
        return not repeats and not any(is_number(cell) or re.search(r"(\S+\s+){4}|[?!]", cell) for cell in first)

    def _blocks(self, plain: set[int], mark: str) -> Iterator[tuple[Sequence[int], list[pa.Array]]]:
        """The lines of some samples, and their columns. Those that are `plain` may come as numbers."""
        yield from self._careful(iter(self._head))
        size = max(min(_BLOCK_CELLS // self.width, _BLOCK_CHARACTERS // max(len(r.text) for r in self._head)), 20)
        while block := list(itertools.islice(self._lines, size)):
            numbers, texts = zip(*block, strict=True)
            hopeful = plain and self._delimiter != " " and not self._waiting and not any(map(_TOTAL.match, texts[-9:]))
            if hopeful and (columns := plain_columns(texts, self._delimiter, self.width, plain, mark)):
                yield numbers, columns
            else:
                yield from self._careful(self._records_from(block))

    def _records_from(self, block: list[tuple[int, str]]) -> Iterator[Record]:
        """A cell of several lines may reach beyond the block."""
        own = iter(block)
        for record in records_in(itertools.chain(own, self._lines), self._delimiter, self.path, prose=True):
            yield record
            if not length_hint(own):
                return

    def _careful(self, records: Iterator[Record]) -> Iterator[tuple[Sequence[int], list[pa.Array]]]:
        if samples := list(self._samples(records)):
            yield [record.line for record in samples], cells_of(samples, self._delimiter, self.width)

    def _samples(self, records: Iterator[Record]) -> Iterator[Record]:
        """Sparse rows and totals wait until it is clear whether they are samples or end the table."""
        header, width = self._header and self._header.text, self.width
        for record in records:
            if record.text == header or (record.text.startswith("#") and not self._fits(record)):
                self._notes.append(record.line)
            elif (self._may_sum and _TOTAL.match(record.text)) or (
                2 * record.width <= width and self._is_note(rows_of([record], self._delimiter)[0])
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


def _holds_units(rows: Sequence[list[str]]) -> bool:
    """Whether the first row has only words over the columns of numbers, as a second line of the header has."""
    below = itertools.zip_longest(*rows[1:6], fillvalue="")
    cells = [cell for cell, own in zip(rows[0], below, strict=False) if all(map(is_number, own))]
    return not any(map(is_number, cells)) and sum(cell == "-" or not is_missing(cell) for cell in cells) > 1


def _locator(path: Path, lines: np.ndarray) -> Callable[[int], str]:
    return lambda row: f"{path}, line {lines[row]}"


def _is_blank(column: Numbers | Texts) -> bool:
    if isinstance(column, Numbers):
        return not column.flaw and bool(np.isnan(column.values).all())
    return not compute.max(compute.binary_length(column.cells)).as_py()
