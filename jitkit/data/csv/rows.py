"""Text in any usual encoding and dialect becomes rows of cells."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitkit.data.labels import number_in
from jitkit.data.streams import expands_too_far
from jitkit_converters.errors import JitkitError

MAX_LINE_CHARACTERS = 32 << 20

_DELIMITERS = "\t;,| "
_SNIFFED_LINES = 50
_SNIFFED_CHARACTERS = 2000
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the empty cells at its end."""


def encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for encoding, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if high.count(0) > len(high) / 2 and 0 not in low:
            return encoding
    return "utf-8-sig"


def is_text(start: bytes) -> bool:
    return not re.search("[\0-\x08\x0e-\x19]", start.decode(encoding_of(start), errors="ignore"))


def rows_of(stream: Any, path: Path, encoding: str | None) -> Iterator[Row]:
    """The rows that hold anything."""
    lines = _lines(stream, path, encoding)
    head, filled = [], 0
    for line in lines:
        head.append(line)
        if (filled := filled + bool(line.strip(_DELIMITERS + "\r\n"))) == _SNIFFED_LINES:
            break
    if head and re.fullmatch(r'"?sep=."?\s*', head[0], re.IGNORECASE):  # Excel's hint.
        head[0] = ""
    delimiter = max(_DELIMITERS, key=lambda delimiter: sum(_count_numbers(line, delimiter) for line in head))
    reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, skipinitialspace=True)
    done = 0
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if reader.line_num > done + 1 and any(cell.count(delimiter) > 2 and "\n" in cell for cell in cells):
                raise csv.Error("a quoted cell takes in the rows after it")
            if cells:
                yield Row(done + 1, cells)
            done = reader.line_num
    except csv.Error as error:
        raise JitkitError(f"{path}, line {done + 1} cannot be read ({error}). Look for an unclosed quote.") from error


def _count_numbers(line: str, delimiter: str) -> int:
    cells = line[:_SNIFFED_CHARACTERS].split(delimiter)
    if delimiter == " " and any(other in line for other in "\t;,"):
        return 0  # Spaces then lie within a cell.
    return sum(number_in(cell.strip().strip('"')) is not None for cell in cells) + (len(cells) > 1)


def _lines(stream: Any, path: Path, encoding: str | None) -> Iterator[str]:
    encoding = encoding or encoding_of(stream.read(512))
    stream.seek(0)
    stored, seen = path.stat().st_size, 0
    try:
        # Bytes that are not UTF-8 are kept, because they matter only if they turn up in a label.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            while line := text.readline(MAX_LINE_CHARACTERS):
                seen += len(line)
                if len(line) == MAX_LINE_CHARACTERS:
                    raise JitkitError(f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. Use .npz.")
                if expands_too_far(seen, stored):
                    raise JitkitError(f"{path} expands beyond jitkit's limits. If it is sound, unpack it first.")
                yield line.strip("\ufeff\x1a")
    except (UnicodeError, LookupError) as error:
        raise JitkitError(f"{path} cannot be read as {encoding} ({error}). Pass --encoding NAME.") from error
