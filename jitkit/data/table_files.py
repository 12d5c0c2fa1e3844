"""Files of tables and data frames as splits, whether their rows are images, features or text."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jitkit.data.columns import joined_columns
from jitkit.data.either_way import Splits, either_way
from jitkit.data.images import square_side
from jitkit.data.labels import RawSplit, encode_labels, number_in
from jitkit.data.naming import names_a_label, pattern_of
from jitkit.data.pixels import are_pixels, names_pixels, rows_are_pixels
from jitkit.data.settings import DataSettings
from jitkit.data.split import Header, Split, without_labels
from jitkit.data.streams import translate_io_errors
from jitkit.data.tables.csv import CsvTable, is_packed
from jitkit.data.tables.csv_frames import column_names, csv_frame
from jitkit.data.tables.frames import Frame
from jitkit.data.tables.image_rows import ImageTable
from jitkit.data.tables.named_columns import (
    column_called,
    header_of,
    names_an_identifier,
    parts_of,
    samples_of,
    unclear_label,
)
from jitkit.data.tables.typed import frame_of, typed_file, typed_object
from jitkit_converters.errors import JitkitError

_log = logging.getLogger(__name__)

_WIDE = 100
"""Rows of this many numbers may be images that are not square."""


def read_tables(files: Mapping[str, Path], settings: DataSettings) -> Splits:
    """`files` has each by the name of its split."""
    files = dict(sorted(files.items(), key=lambda item: item[0] != "train"))

    def as_images(settings: DataSettings) -> Splits:
        def parts(split: str, optional: bool) -> dict[str, RawSplit]:
            table = ImageTable(files[split], settings)
            return {} if optional and table.labels is None else table.parts(split)

        return _joined(files, parts, settings)

    def as_stored(settings: DataSettings) -> Splits:
        headers: list[Header] = []

        def parts(split: str, optional: bool) -> dict[str, RawSplit]:
            frame = read_frame(files[split], settings)
            headers.append(header := header_of(frame, settings, True, next(iter(headers), None)))
            if header.doubt and not headers[1:] and _guesses_differ(files[split], header, settings):
                raise unclear_label(frame.source, [header.order[0], header.order[-1]])
            return {} if optional and not header.labels else parts_of(frame, header, split, settings)

        return _joined(files, parts, settings)

    return either_way(settings, partial(holds_pixels, next(iter(files.values())), settings), as_images, as_stored)


def _guesses_differ(path: Path, header: Header, settings: DataSettings) -> bool:
    """Whether the last column was taken for the labels, in rows that as images would have them elsewhere."""
    numbered = len(set(map(pattern_of, header.order[-3:]))) == 1
    if not numbered or header.labels != header.order[-1:]:
        return False
    if len(header.order) < _WIDE and holds_pixels(path, settings) is False:
        return False
    try:
        table = ImageTable(path, settings)
    except JitkitError:
        return False
    return table.labels is not None and not table.label_is_last and 0 <= table.pixels.min() <= table.pixels.max() < 256


def _joined(
    files: Mapping[str, Path], read: Callable[[str, bool], dict[str, RawSplit]], settings: DataSettings
) -> Splits:
    parts: dict[str, RawSplit] = {}
    for split, path in files.items():
        if not (more := read(split, split != "train" and len(files) > 1)):
            _log.warning(f"Left out {path}, which has no labels. jitkit predict takes such a file.")
        elif parts.keys() & more.keys():
            raise JitkitError(f"{path} has rows for a split that another table fills. Pass one file.")
        parts |= more
    if not parts:
        raise JitkitError(f"The tables in {path.parent} have no labels. Name their column with --label-column.")
    return encode_labels(parts, settings)


def read_object(table: Any, settings: DataSettings, labelled: bool = True) -> Splits:
    """A data frame, or a dict of columns."""
    source = "the table" if isinstance(table, Mapping) else f"the {type(table).__name__}"
    typed = typed_object(table, source)

    def as_stored(settings: DataSettings) -> Splits:
        frame = frame_of(typed, source, partial(_stays_text, settings), settings.decimal)
        if not labelled:
            return {"train": unlabelled_rows([frame], settings)}
        return encode_labels(parts_of(frame, header_of(frame, settings, True), "train", settings), settings)

    def as_images(settings: DataSettings) -> Splits:
        raise JitkitError(f"The rows of {source} are not read as images. Pass its pixels to jitkit.from_arrays.")

    return either_way(settings, lambda: False, as_images, as_stored)


def read_frame(path: Path, settings: DataSettings) -> Frame:
    with translate_io_errors(path):
        if (typed := typed_file(path, settings.encoding)) is not None:
            return frame_of(typed, str(path), partial(_stays_text, settings), settings.decimal)
        return csv_frame(path, settings, partial(_stays_text, settings))


def _stays_text(settings: DataSettings, name: str) -> bool:
    is_label = names_a_label(name) or column_called(str(settings.label_column or ""), [name]) is not None
    return names_an_identifier(name) or (is_label and settings.labels_as == "names")


def holds_pixels(path: Path, settings: DataSettings) -> bool | None:
    """None where its rows could be images, though not plainly."""
    try:
        table = CsvTable(path, settings)
    except JitkitError:
        return None
    names = column_names(table)
    for name, cells in zip(names, table.sample, strict=True):
        if is_packed(cells[0]):
            return names_pixels(name) or are_pixels(_numbers([cells[0].split()])) or None
    values = _numbers(table.sample).T
    numeric = np.flatnonzero(np.isfinite(values).mean(0) > 0.5)
    if rows_are_pixels([names[column] for column in numeric], np.nan_to_num(values[:, numeric])):
        return True
    counts = range(max(len(numeric) - 2, 16), len(numeric) + 1)
    square = any(square_side(count) or square_side(count / 3) for count in counts)
    return None if square or (counts and not table.has_header) else False


def _numbers(columns: Sequence[Sequence[str]]) -> np.ndarray:
    return np.array([[number_in(cell) for cell in cells] for cells in columns], np.float64)


def unlabelled_rows(frames: Sequence[Frame], settings: DataSettings) -> Split:
    """The rows of all these tables, less the columns that are called labels."""
    headers = [header_of(frame, settings, False) for frame in frames]
    first, *others = map(samples_of, frames, headers)
    source, columns = ("the inputs", joined_columns([first, *others])) if others else (frames[0].source, first)
    return replace(without_labels(source, columns), header=headers[0])
