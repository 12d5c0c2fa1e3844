"""A CSV file as a frame, whose columns hold anything: numbers, names, sentences and gaps."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jitkit.data.columns import Locator, Numbers, Texts
from jitkit.data.settings import DataSettings
from jitkit.data.tables.csv import CsvTable
from jitkit.data.tables.frames import MOST_EXACT_CELLS, Frame, distinct_names, narrowed
from jitkit.data.tables.numbers import MARKS, NumberReader, are_numbers, decimal_marks, is_number
from jitkit_converters.errors import JitkitError


def csv_frame(path: Path, settings: DataSettings, stays_text: Callable[[str], bool]) -> Frame:
    """`stays_text` names the columns that keep their spelling even where they hold numbers."""
    table = CsvTable(path, settings)
    names = column_names(table)
    numeric = {c: name for c, name in enumerate(names) if are_numbers(table.sample[c]) and not stays_text(name)}
    readers = _readers(table, numeric, MARKS[settings.decimal])
    pieces: list[list[np.ndarray | pa.Array]] = [[] for _ in names]
    line_blocks, count = [], 0
    mark = "," if any(reader.mark == "," for reader in readers.values()) else "."
    for lines, block in table.blocks([c for c, reader in readers.items() if (reader.mark or ".") == mark], mark):
        line_blocks.append(lines)
        count += len(lines) * table.width
        locate = _locator(path, lines)
        for column, cells in enumerate(block):
            if column in readers:
                values = np.array(cells) if cells.type == pa.float64() else readers[column].read(cells, locate)
                pieces[column].append(narrowed(values) if count > MOST_EXACT_CELLS else values)
            else:
                pieces[column].append(compute.utf8_trim_whitespace(cells).cast(pa.large_string()))
    locate = _locator(path, np.concatenate(line_blocks))
    columns: dict[str, Numbers | Texts] = {}
    for column, name in enumerate(names):
        own, pieces[column] = pieces[column], []
        if column in readers:
            values = np.concatenate([narrowed(piece) for piece in own] if count > MOST_EXACT_CELLS else own)
            columns[name] = Numbers(values, locate, readers[column].flaw)
        else:
            columns[name] = Texts(pa.concat_arrays(own), locate, name)
        if (not table.has_header or name == f"Unnamed: {column + 1}") and _is_blank(columns[name]):
            del columns[name]
    return Frame(str(path), columns, table.has_header, locate)


def column_names(table: CsvTable) -> list[str]:
    return distinct_names(table.names if table.has_header else range(1, table.width + 1))


def _readers(table: CsvTable, names: dict[int, str], asked: set[str]) -> dict[int, NumberReader]:
    marks = {column: decimal_marks(table.sample[column]) for column in names}
    overall = set[str]().union(*marks.values())
    dotted = (cell for column in names for cell in table.sample[column] if "." in cell and is_number(cell))
    if table.delimiter == ";" and not (asked or overall) and (cell := next(dotted, None)):
        raise JitkitError(
            f"{table.path}: the point in {cell!r} could set off decimals or thousands. Pass --decimal point or "
            "--decimal comma."
        )
    return {column: NumberReader(name, (asked, marks[column], overall)) for column, name in names.items()}


def _locator(path: Path, lines: np.ndarray) -> Locator:
    return lambda row: f"{path}, line {lines[row]}"


def _is_blank(column: Numbers | Texts) -> bool:
    if isinstance(column, Numbers):
        return not column.flaw and bool(np.isnan(column.values).all())
    return not compute.max(compute.binary_length(column.cells)).as_py()
