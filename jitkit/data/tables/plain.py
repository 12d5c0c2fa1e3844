"""Blocks of lines with nothing odd in them, which Arrow turns into columns several times faster."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import pyarrow as pa
from pyarrow import compute, csv

from jitkit.data.tables.numbers import MISSING

_MISSING = sorted({spell(cell) for cell in MISSING for spell in (str.lower, str.upper, str.title)} | {"NaN"})


def plain_columns(
    lines: Sequence[str], delimiter: str, width: int, numeric: Collection[int], mark: str, gaps: bool
) -> list[pa.Array] | None:
    """Numbers for the `numeric` columns and strings for the others, or None unless each line is such a sample."""
    text = "".join(lines).encode()
    if b'"' in text and (text.count(b'"') % 2 or b' "' in text):
        return None
    names, nulls = list(map(str, range(width))), _MISSING if gaps else []
    types = {name: pa.float64() if column in numeric else pa.string() for column, name in enumerate(names)}
    try:
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(column_types=types, null_values=nulls, decimal_point=mark, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() if column.num_chunks != 1 else column.chunk(0) for column in table.columns]
    if len(table) != len(lines):
        return None
    if all(columns[column].null_count for column in numeric):  # A row without any number may be a note.
        empty = functools.reduce(compute.and_, (columns[column].is_null() for column in numeric))
        return None if empty.true_count else columns
    return columns
