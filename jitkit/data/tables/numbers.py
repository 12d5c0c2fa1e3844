"""Cells of text become numbers, however a spreadsheet or a country writes them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jitkit.data.columns import Locator

MISSING = ("", "na", "n/a", "#n/a", "nan", "-nan", "<na>", "null", "none", "?", "-", "--", ".", "\u2013", "\u2014")
_TRUTHS = {"true": "1", "false": "0", "wahr": "1", "falsch": "0", "vrai": "1", "faux": "0"}
_SPACES = " '\u00a0\u202f\u2009\u2019"
_CURRENCY = r"^([+-]?)\s*[$€£¥₹]\s*|[\s\x{a0}]*[$€£¥₹]$"
_PLAIN = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"
_SPELLED = re.compile(rf"[(+\u2212$€£¥₹ -]*([.,]?\d[\d.,{_SPACES}]*(e[+-]?\d+)?|inf(inity)?)\s*[%$€£¥₹]?\)?")
MARKS = {"auto": set[str](), "point": {"."}, "comma": {","}}
"""By `--decimal`."""
_OTHER = {".": ",", ",": "."}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    """Whether a cell looks like one; `NumberReader` has the last word."""
    cell = cell.strip().lower()
    listed = cell.count(" ") > 1 and not re.search(r"\d( \d{3})+\b", cell)
    is_date = re.fullmatch(r"\d{1,2}\.\d{1,2}\.\d+|\d+\.\d{1,2}\.\d{1,2}", cell)
    return cell in _TRUTHS or bool(_SPELLED.fullmatch(cell) and not listed and not is_date)


def are_numbers(cells: Iterable[str]) -> bool:
    """Whether a column that starts so holds numbers, but for some mistakes. So does an empty one."""
    found = [is_number(cell) for cell in cells if not is_missing(cell)]
    return 2 * sum(found) > len(found) or not found


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Those that these cells prove. 1,234 proves none."""
    marks = set()
    for cell in filter(is_number, cells):
        digits = re.sub(r"[^\d.,e]", "", cell.lower())
        if found := re.findall("[.,]", digits):
            if len(set(found)) == 1 < len(found):
                marks.add(_OTHER[found[0]])
            elif not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
                marks.add(found[-1])
    return marks


class NumberReader:
    """Reads one column, a block at a time. What is no number becomes NaN, and the first such cell is its `flaw`."""

    def __init__(self, name: str, marks: Sequence[set[str]] = ()) -> None:
        """`marks` are the decimal marks that were seen, the most telling evidence first."""
        self.name, self.flaw = name, None
        self.mark = next((min(seen) for seen in marks if len(seen) == 1), None)

    flaw: str | None

    def read(self, cells: pa.Array, locate: Locator) -> np.ndarray:
        if self.mark != ",":
            try:
                return np.asarray(cells.cast(pa.float64()))
            except pa.ArrowInvalid:
                pass
        # Each spelling is worked out once.
        encoded = (cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells).dictionary_encode()
        (values, unread), places = self._spelled(encoded.dictionary), np.asarray(encoded.indices)
        if self.flaw is None and unread.any():
            row = int(unread[places].argmax())
            self.flaw = f"{locate(row)}, column {self.name!r:.60}: {self._problem(cells[row].as_py().strip())}"
        return np.asarray(values[places])

    def _problem(self, cell: str) -> str:
        if is_number(cell) and "," in cell and not decimal_marks([cell]):
            return (
                f"the comma in {cell!r} could set off decimals or thousands. Pass --decimal comma or --decimal point."
            )
        return f"{cell!r:.60} is not a number. Correct it, or leave it empty."

    def _spelled(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, and where a cell is neither one nor missing."""
        cells = compute.utf8_lower(compute.utf8_trim_whitespace(cells))
        missing, percent = np.asarray(compute.is_in(cells, pa.array(MISSING))), compute.ends_with(cells, "%")
        if self.mark is None:
            marks = decimal_marks(cells.filter(compute.match_substring_regex(cells, "[.,]")).to_pylist()[:5000])
            self.mark = marks.pop() if len(marks) == 1 else None
        if _matching(cells, r"[^0-9.,e+-]").filter(~missing).true_count:
            truths = pa.array(list(_TRUTHS.values())).take(compute.index_in(cells, pa.array(list(_TRUTHS))))
            cells = compute.replace_substring(compute.coalesce(truths, cells), "\u2212", "-")
            for pattern, plain in ((r"^\((.*)\)$", r"-\1"), (_CURRENCY, r"\1"), (r"[\s\x{a0}\x{202f}]*%$", "")):
                cells = compute.replace_substring_regex(cells, pattern, plain)
        separators = f"[{_SPACES}{_OTHER.get(self.mark or '', '')}]"
        grouped = _matching(cells, rf"^[+-]?[1-9]\d{{0,2}}({separators}\d{{2,3}})*{separators}\d{{3}}([.,]\d*)?$")
        if grouped.true_count:
            cells = compute.if_else(grouped, compute.replace_substring_regex(cells, separators, ""), cells)
        if self.mark is not None:
            cells = compute.replace_substring(cells, ",", ".")
        plain = _matching(cells, _PLAIN)
        values = np.asarray(compute.if_else(plain, cells, "nan").cast(pa.float64()))
        return np.where(percent, values / 100, values), ~np.asarray(plain) & ~missing


def _matching(cells: pa.Array, pattern: str) -> pa.BooleanArray:
    return compute.match_substring_regex(cells, pattern)
