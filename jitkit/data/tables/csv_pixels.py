"""The pixels of a CSV file, in the smallest dtype that holds them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jitkit.data.labels import number_in
from jitkit.data.tables.csv import CsvTable
from jitkit_converters.errors import JitkitError


def read_pixels(table: CsvTable, pixels: Sequence[int], text: Sequence[int]) -> tuple[np.ndarray, ...]:
    """Each row's line, its `pixels` columns (uint8 if all fit, else float32), and its `text` columns.

    A lone column of pixels may hold several in each cell, with spaces between them.
    """
    dtype: type = np.uint8
    buffer, width, line_blocks, strings = bytearray(), 0, [], []
    mark = "," if any("," in "".join(table.sample[column]) for column in pixels) else "."
    for lines, columns in table.blocks(pixels if pixels[1:] else (), mark):
        numbers = _numbers([columns[column] for column in pixels], pixels, table.path, lines, width)
        if dtype is np.uint8 and not np.array_equal(numbers, numbers.clip(0, 255).round()):
            buffer, dtype = bytearray(np.frombuffer(buffer, dtype).astype(np.float32)), np.float32
        buffer += numbers.astype(dtype).tobytes()
        width = numbers.shape[1]
        line_blocks.append(lines)
        strings.append(np.array([columns[column].to_pylist() for column in text], object).reshape(-1, len(lines)).T)
    return np.concatenate(line_blocks), np.frombuffer(buffer, dtype).reshape(-1, width), np.concatenate(strings)


def _numbers(columns: list[pa.Array], places: Sequence[int], path: Path, lines: np.ndarray, width: int) -> np.ndarray:
    if all(column.type == pa.float64() for column in columns):
        return np.asarray(pa.concat_arrays(columns).cast(pa.float32())).reshape(-1, len(lines)).T
    cells = pa.concat_arrays([column.cast(pa.string()) for column in columns])
    if bytes(cells.buffers()[2]).translate(None, b"0123456789.+-eE"):
        cells = compute.replace_substring(compute.utf8_trim_whitespace(cells), ",", ".")
    if packed := len(columns) == 1:
        lists = compute.utf8_split_whitespace(cells)
        counts, cells = lists.value_lengths().to_numpy(), lists.flatten()
        if (wrong := counts != (width := width or counts[0])).any():
            raise JitkitError(
                f"{path}, line {lines[wrong.argmax()]} has {counts[wrong.argmax()]} pixels where the first row has "
                f"{width}. Complete or remove that row."
            )
    shape = (len(lines), len(cells) // len(lines))
    try:
        values = cells.cast(pa.float64()).cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid as error:
        grid = np.array(cells.to_pylist(), object).reshape(shape, order="C" if packed else "F")
        (row, column), cell = next(item for item in np.ndenumerate(grid) if number_in(item[1]) is None)
        raise JitkitError(
            f"{path}, line {lines[row]}, column {places[0 if packed else column] + 1}: "
            f"the pixel {cell!r:.60} is not a number. Correct or remove that row."
        ) from error
    return values.reshape(shape, order="C" if packed else "F")
