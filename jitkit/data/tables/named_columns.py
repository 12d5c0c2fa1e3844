"""A table of features or text: which of its columns hold labels and splits, and which name the rows."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from jitkit.data.columns import Numbers, Texts
from jitkit.data.labels import RawSplit
from jitkit.data.naming import SPLITS, names_a_label, pattern_of, words_of
from jitkit.data.settings import DataSettings
from jitkit.data.split import Header, Split
from jitkit_converters.errors import JitkitError, listed

if TYPE_CHECKING:
    from jitkit.data.tables.frames import Frame

_log = logging.getLogger(__name__)

_LABEL_NAMES = (("label", "labels", "target", "targets"), ("class", "y", "outcome"), ("category", "response", "output"))
"""The surest first."""
_IDENTIFIER = re.compile(r"unnamed \d+|(.* )?(id|uuid|guid)|id .*|idx|index|no|nr|row( number| no)?|(index )?level 0")
_GAPS = ("", "nan", "n/a", "#n/a", "<na>", "?")
_SAMPLE_ROWS = 2000
_FLAG = "--label-column"
Columns = Mapping[str, Numbers | Texts]


def names_an_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(" ".join(words_of(name))))


def column_called(name: str, names: Iterable[str]) -> str | None:
    """By its exact name, else by the only one that differs in letter case, spaces or punctuation alone."""
    names = list(names)
    if name in names:
        return name
    alike = [each for each in names if "".join(words_of(each)) == "".join(words_of(name)) != ""]
    return alike[0] if len(alike) == 1 else None


def asked_columns(asked: object, names: Sequence[str], flag: str, source: str, ends: Sequence[str] = ()) -> list[str]:
    """From names, numbers from 1, "first" and "last": a list of them, or one text with commas between them.

    "first" and "last" are those of `ends`, or else of the columns that are no identifiers.
    """
    whole = not isinstance(asked, list | tuple) and column_called(str(asked).strip(), names)
    pieces = asked if isinstance(asked, list | tuple) else [whole] if whole else str(asked).split(",")
    rest = ends or [name for name in names if not names_an_identifier(name)] or names
    places = {str(number): name for number, name in enumerate(names, 1)} | {"first": rest[0], "last": rest[-1]}
    chosen = []
    for piece in (str(piece).strip() for piece in pieces):
        if (name := column_called(piece, names) or places.get(piece.casefold())) is None:
            raise JitkitError(
                f"{source} has no column {piece!r:.60}. Give {flag} a number from 1 to {len(names)}, first, last, or "
                f"one of {titles(names)}."
            )
        chosen.append(name)
    return list(dict.fromkeys(chosen))


def asked_in(split: Split, asked: object, flag: str) -> list[str]:
    names = (split.header and split.header.order) or list(split.columns)
    return [] if asked is None else asked_columns(asked, names, flag, split.source)


def titles(names: Iterable[str]) -> str:
    return listed([f"{name!r:.60}" for name in names], most=15)


def header_of(frame: Frame, settings: DataSettings, needs_labels: bool, trained: Header | None = None) -> Header:
    """`trained` is that of the training split's table."""
    names = list(frame.columns)
    header = Header(frame.named, order=tuple(names))
    if trained is not None and trained.named and frame.named:
        found = [column_called(name, names) for name in trained.labels]
        return replace(header, labels=tuple(filter(None, found)) if all(found) else (), doubt=trained.doubt)
    if trained is not None and len(names) == len(trained.order):
        placed = tuple(names[trained.order.index(name)] for name in trained.labels)
        return replace(header, labels=placed, doubt=trained.doubt)
    if trained is not None or str(settings.label_column or "").casefold() == "none":
        return header
    if settings.label_column is not None:
        try:
            return replace(header, labels=tuple(asked_columns(settings.label_column, names, _FLAG, frame.source)))
        except JitkitError:
            if needs_labels:
                raise
            return header
    recorded = [column_called(name, names) for name in settings.recorded.get("labels", ())]
    if recorded and all(recorded):
        return replace(header, labels=tuple(filter(None, recorded)))
    features = {column_called(name, names) for name in settings.recorded.get("columns", ())}
    rest = {name: column for name, column in frame.columns.items() if name not in features}
    rest = {name: c for name, c in rest.items() if not names_an_identifier(name) and not _holds_splits(c)}
    labels, doubt = _named_labels(rest, frame.source, needs_labels), None
    if not labels and needs_labels:
        labels = [_likeliest_label(rest, frame)]
    if len(labels) == 1 < len(rest) and not any(" ".join(words_of(labels[0])) in tier for tier in _LABEL_NAMES):
        doubt = f"That {labels[0]!r:.60} is the column of labels is a guess. Confirm or change it with {_FLAG} NAME."
    return replace(header, labels=tuple(labels), doubt=doubt if needs_labels else None)


def _named_labels(columns: Columns, source: str, needs_labels: bool) -> list[str]:
    words = {name: " ".join(words_of(name)) for name in columns}
    if "x" in words.values() and len(columns) > 2:  # Coordinates.
        words = {name: word for name, word in words.items() if word != "y"}
    family = [name for name, word in words.items() if re.fullmatch(r"(label|target)s? ?\w+|(y|output) ?\d+", word)]
    is_family = family[1:] and all(isinstance(columns[name], Numbers) for name in family)
    is_family = is_family and not any(re.fullmatch(r"x ?\d+", word) for word in words.values() if family[0][0] in "yY")
    tiers = [[name for name, word in words.items() if word in tier] for tier in _LABEL_NAMES]
    if is_family and not tiers[0] and len(family) < len(columns):
        return family
    partly = [name for name, word in words.items() if names_a_label(word) and needs_labels]
    named = next(filter(None, [*tiers, partly]), [])
    if len(named) > 1 and needs_labels:
        raise unclear_label(source, named)
    return named[:1]


def _likeliest_label(columns: Columns, frame: Frame) -> str:
    """The only column of class names, if it lies at an end. Else the last, unless the first looks more like it."""
    names = [name for name, column in columns.items() if isinstance(column, Numbers) or _repeats(column)]
    if not names or len(frame.columns) < 2:
        raise JitkitError(
            f"{frame.source} has no labels. If a column holds them, name it with {_FLAG}. For unlabelled rows, use "
            "jitkit predict."
        )
    named = [name for name in names if isinstance(columns[name], Texts)]
    if len(named) == 1 and named[0] in (names[0], names[-1]):
        return named[0]
    if not named and len(names) > 3 and _comes_first(names, columns):
        return names[0]
    first, last = columns[names[0]], columns[names[-1]]
    if named or (not frame.named and _repeats(first) and len(set(_sample(first))) > 1 and not _repeats(last)):
        raise unclear_label(frame.source, names if frame.named else [names[0], *named, names[-1]])
    return names[-1]


def _comes_first(names: Sequence[str], columns: Columns) -> bool:
    """If all others are numbered alike, as in kind, f1, f2, f3; or end in constants, as the corner of images does."""
    if len(patterns := set(map(pattern_of, names[1:]))) > 1:
        return False
    constant = len({cell for name in names[-2:] for cell in _sample(columns[name])}) == 1
    return pattern_of(names[0]) not in patterns or (constant and len(set(_sample(columns[names[0]]))) > 1)


def unclear_label(source: str, names: Sequence[str]) -> JitkitError:
    return JitkitError(
        f"{source}: the label could be in any of the columns {titles(dict.fromkeys(names))}. Name the one to predict, "
        f"as in {_FLAG} {names[0]!r:.60}."
    )


def _sample(column: Numbers | Texts) -> list[str]:
    flat = isinstance(column, Texts) or column.values.ndim == 1
    return column.texts(torch.arange(0, len(column), max(len(column) // _SAMPLE_ROWS, 1))) if flat else []


def _repeats(column: Numbers | Texts) -> bool:
    """As classes do."""
    cells = _sample(column)
    if isinstance(column, Numbers):
        return 0 < len(set(cells)) <= min(20, len(cells) / 2) and not any("." in cell for cell in cells)
    words = sum(len(cell.split()) for cell in cells) / len(cells)
    return len(set(cells)) <= len(cells) / 2 if words > 2 else len(set(cells)) < max(0.8 * len(cells), 4)


def _holds_splits(column: Numbers | Texts) -> bool:
    return isinstance(column, Texts) and all(cell.lower() in SPLITS for cell in _sample(column))


def samples_of(frame: Frame, header: Header) -> dict[str, Numbers | Texts]:
    columns = {name: column for name, column in frame.columns.items() if name not in header.labels}
    if not columns:
        raise JitkitError(f"{frame.source} has no columns beside its labels. Check {_FLAG}, and the separator.")
    return columns


def parts_of(frame: Frame, header: Header, split: str, settings: DataSettings) -> dict[str, RawSplit]:
    """All rows as `split`, unless a column tells the split of each."""
    if not header.labels:
        raise JitkitError(f"{frame.source} has no labels. Name their column with {_FLAG}, or use jitkit predict.")
    columns, (labels, missing) = samples_of(frame, header), _labels(frame, header)
    if missing.any():
        places = listed([frame.locate(row).rpartition(", ")[2] for row in np.flatnonzero(missing)[:9].tolist()])
        problem = f"{frame.source}: the label {titles(header.labels)} is missing in {missing.sum():,} row(s): {places}."
        if not settings.skip_damaged or missing.all():
            raise JitkitError(f"{problem} Fill it in, or pass --skip-damaged to leave those rows out.")
        _log.warning(f"{problem} Those rows are left out.")
    chosen = {split: ~missing}
    for name in [name for name, column in columns.items() if columns.keys() - {name} and _holds_splits(column)][:1]:
        cells = columns.pop(name).texts(torch.arange(len(frame)))
        splits = np.array([SPLITS.get(cell.lower(), "") for cell in cells])
        if (splits == "").any():
            row = int((splits == "").argmax())
            raise JitkitError(f"{frame.locate(row)}: {cells[row]!r:.60} is no split. Write train, val or test.")
        chosen = {str(each): (splits == each) & ~missing for each in np.unique(splits[~missing])}
    classes = header.labels if header.named and header.labels[1:] else None
    return {
        name: RawSplit(frame.source, _rows(columns, rows), labels[rows], classes, header=header)
        for name, rows in chosen.items()
    }


def _labels(frame: Frame, header: Header) -> tuple[np.ndarray, np.ndarray]:
    """And the rows that lack one."""
    stored, missing = [], np.zeros(len(frame), bool)
    for column in (frame.columns[name] for name in header.labels):
        if isinstance(column, Texts):
            encoded = column.cells.dictionary_encode()
            names, places = np.array(encoded.dictionary.to_pylist(), object), np.asarray(encoded.indices)
            values, gaps = names[places], np.array([name.strip().lower() in _GAPS for name in names])[places]
            if "NA" in names:
                _log.warning(f"{frame.source}: the label NA is taken for a class. If it means none, empty those cells.")
        elif column.flaw:
            raise JitkitError(f"{column.flaw} If the labels are names, pass --labels-as names.")
        else:
            values, gaps = column.values, np.isnan(column.values)
        stored.append(values.reshape(len(frame), -1))
        missing |= gaps.reshape(len(frame), -1).any(1)
    return np.hstack(stored), missing


def _rows(columns: Columns, chosen: np.ndarray) -> Columns:
    if chosen.all():
        return columns
    rows, whole = np.flatnonzero(chosen), next(iter(columns.values())).locate

    def locate(row: int) -> str:
        return whole(int(rows[row]))

    return {
        name: Numbers(c.values[rows], locate, c.flaw)
        if isinstance(c, Numbers)
        else Texts(c.cells.take(rows), locate, name)
        for name, c in columns.items()
    }
