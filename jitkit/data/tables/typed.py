"""Tables whose cells have types: JSON Lines, Parquet, and data frames."""

from __future__ import annotations

import csv
import io
import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from jitkit.data.columns import Locator, Numbers, Texts
from jitkit.data.decoding import lines_of
from jitkit.data.streams import expansion_limit, opened
from jitkit.data.tables.frames import MOST_EXACT_CELLS, Frame, distinct_names, narrowed
from jitkit.data.tables.named_columns import names_an_identifier
from jitkit.data.tables.numbers import MARKS, NumberReader, are_numbers
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_MOST_CELLS_FOR_A_CHARACTER = 20
Typed = tuple[Mapping[Any, Any], Locator]


def typed_file(path: Path, encoding: str | None) -> Typed | None:
    """The columns of a Parquet or JSON file by name, and what locates a row. None for any other file."""
    with opened(path) as stream:
        start = stream.read(512)
        if start.startswith(b"PAR1") and not start[4:5].isalnum():
            return _parquet(start + stream.read(expansion_limit(path.stat().st_size)), path)
    start = start.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r")
    return _json(path, encoding) if re.match(rb'((#|//|```).*\n|\n)*(\[\n*)?\{\n*"', start) else None


def typed_object(table: Any, source: str) -> Typed:
    """Of pandas, Polars or Arrow, or a dict of columns."""
    if isinstance(table, Mapping):
        columns = dict(table)
    elif hasattr(table, "iloc"):
        names = distinct_names(list(table.columns)) if table.columns.has_duplicates else table.columns
        levels = {str(name): table.index.get_level_values(name) for name in table.index.names if name is not None}
        index = {name if names_an_identifier(name) else f"{name} id": level for name, level in levels.items()}
        columns = index | {name: table.iloc[:, place] for place, name in enumerate(names)}
    else:
        table = pa.table(table)
        columns = dict(zip(distinct_names(table.column_names), table.columns, strict=True))
    return {name: _array(values) for name, values in columns.items()}, lambda row: f"{source}, row {row}"


def frame_of(typed: Typed, source: str, stays_text: Callable[[str], bool], decimal: str) -> Frame:
    arrays, locate = typed
    if len({len(array) for array in arrays.values()}) != 1 or not (rows := len(next(iter(arrays.values())))):
        raise JitkitError(f"{source} is empty, or its columns differ in length. Give each a value for each row.")
    named = list(map(str, arrays)) != list(map(str, range(len(arrays))))
    names = distinct_names(list(arrays)) if named else [str(place + 1) for place in range(len(arrays))]
    columns = {}
    for name, array in zip(names, arrays.values(), strict=True):
        column = _column(array, name, locate, stays_text(name), decimal)
        if isinstance(column, Numbers) and column.values.dtype == np.float64 and rows * len(names) > MOST_EXACT_CELLS:
            column = Numbers(narrowed(column.values), locate, column.flaw)
        columns[name] = column
    return Frame(source, columns, named, locate)


def csv_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The lines of a CSV file, or those that a typed table would have as one."""
    if (typed := typed_file(path, encoding)) is None:
        yield from lines_of(path, encoding)
        return
    for row in chain([typed[0]], zip(*(array.to_pylist() for array in typed[0].values()), strict=True)):
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(map(_spelled, row))
        yield line.getvalue()


def _spelled(value: Any) -> Any:
    if isinstance(value, list):
        return ("|" if any(isinstance(item, str) for item in value) else " ").join(str(_spelled(v)) for v in value)
    return int(value) if isinstance(value, bool) else value


def _parquet(content: bytes, path: Path) -> Typed:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(content))
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        # Reading a column's own metadata aborts the process where that is damaged.
        counts = (group.num_rows * group.num_columns for group in groups)
        if max(sum(counts), sum(group.total_byte_size for group in groups)) > expansion_limit(len(content)):
            raise JitkitError(f"{path} expands beyond jitkit's limits. If it is sound, save it as CSV.")
        table = file.read(use_threads=False)
        table.validate(full=True)
        columns = dict(zip(distinct_names(table.column_names), table.columns, strict=True))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise JitkitError(f"{path} is a damaged Parquet file ({error}). Download or save it again.") from error
    return columns, lambda row: f"{path}, row {row}"


def _json(path: Path, encoding: str | None) -> Typed:
    """One object in each line, or one list of objects."""
    with closing(lines_of(path, encoding)) as lines:  # type: ignore[type-var]
        numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if notes := {number for number, line in numbered if line.lstrip().startswith(("#", "//", "```"))}:
        _log.warning(f"{path}: left out line(s) {listed(sorted(notes))}, which hold a note.")
        numbered = [(number, line) for number, line in numbered if number not in notes]
    size, places = sum(len(line) for _, line in numbered), [f"line {number}" for number, _ in numbered]
    if numbered and numbered[0][1].lstrip().startswith("["):
        rows = _parsed("".join(line for _, line in numbered), str(path))
        places = [f"row {row}" for row in range(len(rows))]
    else:
        rows = [_parsed(line, f"{path}, line {number}") for number, line in numbered]
    if len(rows) == 1 and isinstance(rows[0], dict) and all(isinstance(own, dict) for own in rows[0].values()):
        keys = dict.fromkeys(chain.from_iterable(rows[0].values()))  # By column, as pandas writes it.
        if len(keys) * len(rows[0]) <= size:
            rows, places = [{n: own.get(k) for n, own in rows[0].items()} for k in keys], [f"row {k}" for k in keys]
    if wrong := [place for place, row in zip(places, rows, strict=True) if not isinstance(row, dict)]:
        raise JitkitError(f'{path}, {wrong[0]} is no JSON object. Write each row as {{"name": value, ...}}.')
    names = dict.fromkeys(chain.from_iterable(rows))
    if len(names) * len(rows) > _MOST_CELLS_FOR_A_CHARACTER * size:
        raise JitkitError(f"The rows of {path} have hardly a name in common. Give each the same names.")
    return {name: _array([row.get(name) for row in rows]) for name in names}, lambda row: f"{path}, {places[row]}"


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JitkitError(f"{where} is not whole JSON ({error}). Write one object in each line.") from error


def _array(values: Any) -> Any:
    """Cells of several types are taken as text."""
    if getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    try:
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return _as_text(values)


def _as_text(values: Any) -> pa.Array:
    gap = [value is None or (isinstance(value, float) and math.isnan(value)) for value in values]
    texts = ["" if missing else str(value) for value, missing in zip(values, gap, strict=True)]
    return pa.array([text.encode(errors="replace").decode() for text in texts], pa.large_string())


def _column(array: Any, name: str, locate: Locator, stays_text: bool, decimal: str) -> Numbers | Texts:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    array = array.dictionary_decode() if types.is_dictionary(array.type) else array
    if not stays_text and (values := _numbers(array)) is not None:
        return Numbers(values, locate)
    if types.is_nested(array.type) and not stays_text and _is_list(array) and _numbers(array.flatten()) is not None:
        lengths = np.asarray(compute.list_value_length(array).fill_null(0))
        row = int((lengths != lengths[0]).argmax())
        flaw = f"{locate(row)}: {name!r:.60} has {lengths[row]} values, and {lengths[0]} in the first row. Pad them."
        return Numbers(np.zeros(len(array)), locate, flaw)
    try:
        cells = array.cast(pa.large_string()).fill_null("")
    except pa.ArrowException:
        cells = _as_text(array.to_pylist())
    if stays_text or not any(head := cells[:200].to_pylist()) or not are_numbers(head):
        return Texts(cells, locate, name)
    reader = NumberReader(name, [MARKS[decimal]])
    return Numbers(reader.read(cells, locate), locate, reader.flaw)


def _is_list(array: pa.Array) -> bool:
    return bool(types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type))


def _numbers(array: pa.Array) -> np.ndarray | None:
    """Lists of one length give more axes."""
    kind = array.type
    if _is_list(array):
        lengths = compute.list_value_length(array).fill_null(0).unique()
        inner = _numbers(array.flatten()) if len(lengths) == 1 and lengths[0].as_py() else None
        return None if inner is None else inner.reshape(len(array), -1, *inner.shape[1:])
    if types.is_floating(kind) or (types.is_integer(kind) and not array.null_count):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_decimal(kind) or types.is_null(kind):
        return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    return None
