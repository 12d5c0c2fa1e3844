"""Lines of text become records of any width."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jitkit.data.decoding import MAX_LINE_CHARACTERS
from jitkit.data.labels import number_in
from jitkit_converters.errors import JitkitError

MAX_COLUMNS = 2_000_000
DELIMITERS = "\t;,| "
_MAX_LINES_IN_A_CELL = 1000
_NO_DELIMITER = "\x1f"
_SNIFFED_LINES = 50
_SNIFFED_CHARACTERS = 2000


class Record(NamedTuple):
    line: int
    text: str
    cells: list[str]
    width: int
    """Without the empty cells at its end, which spreadsheets add."""

    @property
    def row(self) -> list[str]:
        return [cell.strip() for cell in self.cells[: self.width]]


def records_in(lines: Iterator[tuple[int, str]], delimiter: str, path: Path, prose: bool = False) -> Iterator[Record]:
    """Those that hold anything. With `prose`, a cell of several lines may hold any number of delimiters."""
    taken: list[str] = []
    number = 0

    def texts() -> Iterator[str]:
        nonlocal number
        for own, text in itertools.chain(lines, [(0, "")]):
            number = number if taken else own
            taken.append(text)
            if len(taken) > _MAX_LINES_IN_A_CELL:
                raise _unclosed(path, number)
            yield text

    # The module's one limit, of 128 KiB, is less than an image or a document in one cell.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True):
            text, width = "".join(taken), len(cells)
            if taken[1:] and any(_takes_in_rows(cell, text, delimiter, prose) for cell in cells if "\n" in cell):
                raise _unclosed(path, number)
            if width > MAX_COLUMNS:
                raise JitkitError(f"{path}, line {number} has over {MAX_COLUMNS:,} values. Use .npz.")
            while width and not cells[width - 1].strip():
                width -= 1
            taken.clear()
            if width and not (number == 1 and text.lower().startswith(("sep=", '"sep='))):  # Excel's hint.
                yield Record(number, text, cells, width)
    except csv.Error as error:
        raise JitkitError(f"{path}, line {number} is no CSV ({error}). Look for an unclosed quote.") from error


def _takes_in_rows(cell: str, text: str, delimiter: str, prose: bool) -> bool:
    if not prose:
        return cell.count(delimiter) > 2
    return not any('"{}"'.format(each.replace('"', '""')) in text for each in (cell, cell.rstrip(" ")))


def _unclosed(path: Path, line: int) -> JitkitError:
    return JitkitError(f"{path}, line {line} takes in the rows after it. Look for an unclosed quote.")


def delimited(lines: Iterator[str]) -> tuple[str, Iterator[tuple[int, str]]]:
    """The delimiter that gives most rows one width, and the numbered lines."""
    head, filled = [], 0
    for line in lines:
        head.append(line)
        if (filled := filled + bool(line.strip(DELIMITERS + "\n"))) == _SNIFFED_LINES:
            break
    unquoted = [line for line in re.sub('"[^"]*"', "_", "".join(head)).split("\n") if line.strip(DELIMITERS)]

    def evenness(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in unquoted if delimiter in line)
        return max(counts.values()) if counts.total() > 0.6 * len(unquoted) else 0

    def numbers(delimiter: str) -> int:
        return sum(_count_numbers(line, delimiter) for line in head)

    scores = {each: evenness(each) for each in "\t;|,"}
    if most := max(scores.values()):
        delimiter = max((each for each, score in scores.items() if score == most), key=numbers)
    else:  # A few rows among titles and notes, numbers with spaces between them, or one column.
        delimiter = max(DELIMITERS, key=numbers)
        cells = [cell.strip(' "\n') for line in head if delimiter in line for cell in line.split(delimiter)]
        cells = list(filter(None, cells))
        if not len(unquoted) < len(cells) >= 2 * sum(number_in(cell) is None for cell in cells):
            few = [each for each in "\t;|," if 1 < len(unquoted) < 8 and all(each in line for line in unquoted[-2:])]
            delimiter = next(iter(few), _NO_DELIMITER)
    return delimiter, enumerate(itertools.chain(head, lines), 1)


def _count_numbers(line: str, delimiter: str) -> int:
    cells = line[:_SNIFFED_CHARACTERS].split(delimiter)
    if delimiter == " " and any(other in line for other in "\t;,"):
        return 0  # Spaces then lie within a cell.
    return sum(number_in(cell.strip().strip('"')) is not None for cell in cells) + (len(cells) > 1)
