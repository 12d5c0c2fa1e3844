"""Lines of text become records of any width, and records become columns of cells."""

from __future__ import annotations

import itertools
import re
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
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_SNIFFED_LINES = 50
_SNIFFED_CHARACTERS = 2000


class Record(NamedTuple):
    line: int
    text: str
    """Without the empty cells at its end, which spreadsheets add."""
    width: int


def records_of(lines: Iterator[str], path: Path, delimiters: str = DELIMITERS) -> tuple[str, Iterator[Record]]:
    """The delimiter, which is the one that sets most numbers apart, and the records that hold anything."""
    head, filled = [], 0
    for line in lines:
        head.append(line)
        if (filled := filled + bool(line.strip(DELIMITERS + "\n"))) == _SNIFFED_LINES:
            break
    if head and re.fullmatch(r'"?sep=."?\s*', head[0], re.IGNORECASE):  # Excel's hint.
        head[0] = ""
    delimiter = max(delimiters, key=lambda delimiter: sum(_count_numbers(line, delimiter) for line in head))
    return delimiter, _records(enumerate(itertools.chain(head, lines), 1), delimiter, path)


def cells_of(records: Sequence[Record], delimiter: str) -> list[pa.Array]:
    """A column of strings for each cell of the widest record."""
    names = [str(column) for column in range(max(record.width for record in records))]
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


def _records(lines: Iterator[tuple[int, str]], delimiter: str, path: Path) -> Iterator[Record]:
    """Arrow takes neither rows of several widths nor spaces before a quote, so both are evened out for it."""
    opening = re.compile(f'"(?<![^{delimiter}]")')
    quoted = re.compile(f'({opening.pattern}[^"]*+(?:""[^"]*+)*+")')
    indent = re.compile(f'(?<![^{delimiter}]) ++("[^"]*+(?:""[^"]*+)*+"?)?|{quoted.pattern}')
    blank = delimiter + _WHITESPACE
    for number, text in lines:
        for taken in itertools.count():
            if ' "' in text or (delimiter == " " and "  " in f" {text}"):
                text = indent.sub(lambda match: match[1] or match[2] or "", text)
            unquoted = quoted.sub("_", text) if '"' in text else text
            if '"' not in unquoted or not opening.search(unquoted):
                break
            text += next(lines, (0, '"'))[1] if taken < _MAX_LINES_IN_A_CELL else f'{delimiter * 3}"'
        if taken and any(cell.count(delimiter) > 2 and "\n" in cell for cell in quoted.findall(text)):
            raise JitkitError(f"{path}, line {number} takes in the rows after it. Look for an unclosed quote.")
        end = len(text.rstrip(blank))
        if text.endswith('""', 0, end):
            end = len(re.sub(f'^(?:""(?:[{delimiter}]+|$))*', "", text[:end][::-1]))
        if (width := unquoted.count(delimiter) - text.count(delimiter, end) + 1) > MAX_COLUMNS:
            raise JitkitError(f"{path}, line {number} has over {MAX_COLUMNS:,} values. Use .npz.")
        if end:
            yield Record(number, text[:end], width)
