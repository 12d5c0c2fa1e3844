"""Lines of text become records of any width, and records become columns of cells."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import csv

from jitkit.data.labels import number_in
from jitkit_converters.errors import JitkitError

MAX_COLUMNS = 2_000_000
_MAX_LINES_IN_A_CELL = 1000
DELIMITERS = "\t;,| "
_NO_DELIMITER = "\x1f"
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_SNIFFED_LINES = 50
_SNIFFED_CHARACTERS = 2000


class Record(NamedTuple):
    line: int
    text: str
    """Without the empty cells at its end, which spreadsheets add."""
    width: int
    cells: int
    """With those empty cells."""


def records_of(lines: Iterator[str], path: Path, delimiters: str = DELIMITERS) -> tuple[str, Iterator[Record]]:
    """The delimiter, which is the one that sets most numbers apart, and the records that hold anything."""
    head = _head(lines)
    delimiter = max(delimiters, key=lambda delimiter: sum(_count_numbers(line, delimiter) for line in head))
    return delimiter, records_in(enumerate(itertools.chain(head, lines), 1), delimiter, path)


def delimited(lines: Iterator[str]) -> tuple[str, Iterator[tuple[int, str]]]:
    """For a table that may hold no number: the delimiter that gives most rows one width, and the numbered lines."""
    head = _head(lines)
    unquoted = [line for line in re.sub('"[^"]*"', "_", "".join(head)).split("\n") if line.strip(DELIMITERS)]

    def evenness(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in unquoted if delimiter in line)
        return max(counts.values()) if counts.total() > 0.6 * len(unquoted) else 0

    delimiter = max("\t;|,", key=evenness)
    if not evenness(delimiter):
        # A few rows among titles and notes, numbers with spaces between them, or one column.
        delimiter = max(DELIMITERS, key=lambda each: sum(_count_numbers(line, each) for line in head))
        cells = [cell.strip(' "\n') for line in head if delimiter in line for cell in line.split(delimiter)]
        cells = list(filter(None, cells))
        if not len(unquoted) < len(cells) >= 2 * sum(number_in(cell) is None for cell in cells):
            few = [each for each in "\t;|," if 1 < len(unquoted) < 8 and all(each in line for line in unquoted[-2:])]
            delimiter = next(iter(few), _NO_DELIMITER)
    return delimiter, enumerate(itertools.chain(head, lines), 1)


def _head(lines: Iterator[str]) -> list[str]:
    head, filled = [], 0
    for line in lines:
        head.append(line)
        if (filled := filled + bool(line.strip(DELIMITERS + "\n"))) == _SNIFFED_LINES:
            break
    if head and re.fullmatch(r'"?sep=."?\s*', head[0], re.IGNORECASE):  # Excel's hint.
        head[0] = ""
    return head


def rows_of(records: Sequence[Record], delimiter: str) -> list[list[str]]:
    columns = (column.to_pylist() for column in cells_of(records, delimiter)) if records else ()
    rows = zip(records, zip(*columns, strict=True), strict=True)
    return [[cell.strip() for cell in cells[: record.width]] for record, cells in rows]


def cells_of(records: Sequence[Record], delimiter: str, width: int = 0) -> list[pa.Array]:
    """A column of strings for each cell of the widest record, or `width` of them."""
    names = [str(column) for column in range(width or max(record.width for record in records))]
    text = "".join(f"{record.text}{delimiter * (len(names) - record.width)}\n" for record in records).encode()
    table = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False, null_values=[]),
    )
    return [column.chunk(0) for column in table.columns]


def _count_numbers(line: str, delimiter: str) -> int:
    cells = line[:_SNIFFED_CHARACTERS].split(delimiter)
    if delimiter == " " and any(other in line for other in "\t;,"):
        return 0  # Spaces then lie within a cell.
    return sum(number_in(cell.strip().strip('"')) is not None for cell in cells) + (len(cells) > 1)


def records_in(lines: Iterator[tuple[int, str]], delimiter: str, path: Path, prose: bool = False) -> Iterator[Record]:
    """Arrow takes neither rows of several widths nor spaces before a quote, so both are evened out for it.

    With `prose`, a cell of several lines may hold any number of delimiters, if it ends where a cell can end.
    """
    opening = re.compile(f'"(?<![^{delimiter}]")')
    quoted = re.compile(f'({opening.pattern}[^"]*+(?:""[^"]*+)*+")')
    indent = re.compile(f'(?<![^{delimiter}]) ++("[^"]*+(?:""[^"]*+)*+"?)?|{quoted.pattern}')
    blank = delimiter + _WHITESPACE
    for number, text in lines:
        if '"' not in text and delimiter != " " and (cells := text.count(delimiter) + 1) <= MAX_COLUMNS:
            if filled := text.rstrip(blank):
                yield Record(number, filled, cells - text.count(delimiter, len(filled)), cells)
            continue
        closed = True
        for taken in itertools.count():
            if ' "' in text or (delimiter == " " and "  " in f" {text}"):
                text = indent.sub(lambda match: match[1] or match[2] or "", text)
            unquoted = quoted.sub("_", text) if '"' in text else text
            if '"' not in unquoted or not opening.search(unquoted):
                break
            more = next(lines, (0, '"')) if taken < _MAX_LINES_IN_A_CELL else (0, f'{delimiter * 3}"')
            text, closed = text + more[1], bool(more[0])
        long_cells = [cell for cell in quoted.finditer(text) if "\n" in cell[0]] if taken else []
        if (not closed and prose) or any(_takes_in_rows(cell, delimiter, prose) for cell in long_cells):
            raise JitkitError(f"{path}, line {number} takes in the rows after it. Look for an unclosed quote.")
        end = len(text.rstrip(blank))
        if text.endswith('""', 0, end):
            end = len(re.sub(f'^(?:""(?:[{delimiter}]+|$))*', "", text[:end][::-1]))
        if (width := unquoted.count(delimiter) - text.count(delimiter, end) + 1) > MAX_COLUMNS:
            raise JitkitError(f"{path}, line {number} has over {MAX_COLUMNS:,} values. Use .npz.")
        if end:
            yield Record(number, text[:end], width, unquoted.count(delimiter) + 1)


def _takes_in_rows(cell: re.Match[str], delimiter: str, prose: bool) -> bool:
    after = cell.string[cell.end() :].lstrip(" ")[:1]
    return after not in ("", "\n", delimiter) if prose else cell[0].count(delimiter) > 2
