"""A table that gives labels to image files by their names, as Kaggle and Roboflow write them."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from jitkit.data.folders import has_image_suffix
from jitkit.data.labels import number_in, text_of
from jitkit.data.naming import SPLITS, names_a_label, parse_name, split_of, words_of
from jitkit.data.settings import DataSettings
from jitkit.data.stems import StemIndex, parts_of
from jitkit.data.tables.frames import distinct_names
from jitkit.data.tables.named_columns import asked_columns
from jitkit.data.tables.numbers import MARKS, NumberReader, decimal_marks, is_number
from jitkit.data.tables.records import DELIMITERS, records_in
from jitkit.data.tables.typed import csv_lines
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_HEAD_ROWS = 200
_MOST_COLUMNS = 5000
_MOST_COLUMNS_BESIDE_NUMBERS = 60
"""A wider table whose numbers happen to name some pictures holds pixels."""
_FILE_WORDS = {"file", "filename", "fname", "image", "img", "path", "filepath", "id", "name", "photo"}
_BOX_WORDS = {"xmin", "x min", "bbox", "x1", "x center"}


class NoLabelsError(JitkitError):
    """A table that only lists files."""


@dataclass(frozen=True)
class Row:
    path: str
    split: str
    label: str | dict[str, str]
    """One cell, or several by the names of their columns."""


class FileIndex:
    """Finds images by name or by the end of their path, in any letter case, with or without the suffix."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.root, self._stems = root, StemIndex(paths, _as_number)

    def knows(self, cell: str) -> bool:
        return bool(self._stems.find(cell))

    def find(self, cell: str, table: Path, split: str | None) -> list[str]:
        """Those that fit best: by their path, by lying beside the table, by their split, then by their spelling."""
        *folders, name = parts_of(cell)

        def fit(path: str) -> tuple[int, ...]:
            *own_folders, own_name = parts_of(path)
            pairs = zip(folders[::-1], own_folders[::-1], strict=False)
            return (
                len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))),
                own_name == name,
                Path(path).is_relative_to(table.parent),
                (self.split(path) or "train") == (split or "train"),
                cell.endswith((Path(path).name, Path(path).stem)),
            )

        return self._stems.find(cell, fit)

    def split(self, path: str) -> str | None:
        folders = os.path.relpath(path, self.root).split(os.sep)[:-1]
        return next(filter(None, map(split_of, folders)), None)


def _as_number(stem: str) -> tuple[str, ...]:
    """A spreadsheet makes 7 or 7.0 of 007."""
    short = stem.lstrip("0") or "0"
    return (short, f"{short}.0") if stem.isdecimal() else (short,)


class LabelTable:
    """`lists_images` tells whether the file is such a table at all. Only its first rows are read for that."""

    def __init__(self, path: Path, index: FileIndex, settings: DataSettings) -> None:
        self.path, self.index, self.settings = path, index, settings
        self._lines = csv_lines(path, settings.encoding)
        self._head = list(itertools.islice(self._lines, _HEAD_ROWS))
        scores = {
            (delimiter, column): score
            for delimiter in DELIMITERS
            for column, score in enumerate(self._scores(delimiter))
            if score[0]
        }
        self.label_names: set[str] = set()
        self.split = split_of(path.name)
        self.lists_images = bool(scores)
        self.names_its_labels = parse_name(path.name).role in ("labels", "classes")
        self._delimiter, self._files = max(scores, key=lambda key: scores[key], default=(",", 0))

    def _cells(self, lines: Sequence[str], delimiter: str) -> list[tuple[int, list[str]]]:
        records = list(records_in(enumerate(lines, 1), delimiter, self.path))
        if (width := max((record.width for record in records), default=0)) > _MOST_COLUMNS:
            return []
        return [(each.line, [*map(text_of, each.row), *[""] * (width - each.width)]) for each in records]

    def _scores(self, delimiter: str) -> list[tuple[bool, bool, bool, int]]:
        """For each column: whether it names images, and how surely."""
        counts = [line.count(delimiter) for line in self._head]
        if not any(counts) or (
            max(counts) > _MOST_COLUMNS_BESIDE_NUMBERS and not re.search("[a-zA-Z]", self._head[-1])
        ):
            return []
        scores = []
        for cells in zip(*(row for _, row in self._cells(self._head, delimiter)), strict=True):
            found = {cell for cell in cells if cell and self.index.knows(cell)}
            textual = any(number_in(cell) is None for cell in found)
            titled = any(_FILE_WORDS.intersection(words_of(cell)) for cell in cells[:3] if cell not in found)
            enough = any(map(has_image_suffix, found)) or len(found) >= max(len(cells) / (4 if textual else 2.5), 2)
            scores.append((enough, textual, titled, len(found)))
        return scores

    def rows(self, trained: Set[str] = frozenset()) -> list[Row]:
        """`trained` has the label column of the training split's table, which that of a test split may lack."""
        lines = self._cells([*self._head, *self._lines], self._delimiter)
        names, body = self._header_and_body(lines)
        columns = [[row[column] for _, row in body] for column in range(len(names))]
        others = [column for column, cells in enumerate(columns) if column != self._files and any(cells)]
        splits = next((c for c in others if all(cell.lower() in SPLITS for cell in columns[c])), None)
        chosen = self._label_columns(names, columns, [column for column in others if column != splits], trained)
        self.label_names = {names[chosen[0]].casefold()} - {""} if len(chosen) == 1 else set()
        rows, missing = [], []
        labels = {c: self._plainly(columns[c], names[c], [line for line, _ in body]) for c in chosen}
        for row, (line, cells) in enumerate(body):
            split, name = SPLITS[cells[splits].lower()] if splits is not None else self.split, cells[self._files]
            found = self.index.find(name, self.path, split)
            if len(found) > 1:
                raise JitkitError(
                    f"{self.path}, line {line}: {name} could be any of {listed(found)}. Give its whole path."
                )
            label = {names[c] or str(c + 1): labels[c][row] for c in chosen} if chosen[1:] else labels[chosen[0]][row]
            rows += [Row(path, split or self.index.split(path) or "train", label) for path in found]
            missing += [] if found else [f"{name} (line {line})"]
        if missing:
            problem = f"{self.path} lists {len(missing):,} file(s) that are not there: {listed(missing, most=10)}."
            if not self.settings.skip_damaged:
                raise JitkitError(f"{problem} Add them, or pass --skip-damaged to leave those rows out.")
            _log.warning(f"{problem} Those rows are left out.")
        return rows

    def _header_and_body(self, lines: list[tuple[int, list[str]]]) -> tuple[list[str], list[tuple[int, list[str]]]]:
        def is_sample(row: list[str]) -> bool:
            name = row[self._files]
            return self.index.knows(name) or has_image_suffix(name) or number_in(name) is not None

        if not lines:
            raise JitkitError(f"{self.path} has a row of over {_MOST_COLUMNS:,} values. Correct or remove it.")
        first = next((place for place, (_, row) in enumerate(lines) if is_sample(row)), 0)
        filled = [place for place, (_, row) in enumerate(lines[:first]) if sum(map(bool, row)) > 1]
        titled = [p for p in filled if _FILE_WORDS.intersection(words_of(lines[p][1][self._files]))]
        place = next(reversed(titled), next(iter(filled), None)) if self.settings.header is not False else None
        header = [""] * len(lines[0][1]) if place is None else lines[place][1]
        rest = lines[first if place is None else place + 1 :]
        body = [(n, row) for n, row in rest if is_sample(row) or (row != header and any(row[1:]) and row[0][:1] != "#")]
        if notes := sorted({line for line, _ in rest} - {line for line, _ in body}):
            _log.warning(f"{self.path}: left out line(s) {listed(notes)}, which hold a header or a note.")
        return header, body

    def _label_columns(
        self, names: list[str], columns: list[list[str]], others: list[int], trained: Set[str]
    ) -> list[int]:
        if not others or (trained and any(names) and not trained <= set(map(str.casefold, names))):
            raise NoLabelsError(
                f"{self.path} lists images, but no column holds labels. Name another table with --labels FILE."
            )
        if self.settings.label_column is not None:
            known = distinct_names(names)
            ends = [known[column] for column in others]
            asked = asked_columns(self.settings.label_column, known, "--label-column", str(self.path), ends)
            return list(map(known.index, asked))
        if _BOX_WORDS.intersection(" ".join(words_of(name)) for name in names):
            raise JitkitError(
                f"{self.path} holds boxes, not a label for each image. To classify by one of its columns all the same, "
                "pass --label-column NAME."
            )
        counted = [[str(start + row) for row in range(len(columns[0]))] for start in (0, 1)]
        others = [
            c
            for c in others
            if columns[c] not in counted or names_a_label(names[c]) or len(others) == 1 or len(columns[c]) < 3
        ]
        named = [c for c in others if names_a_label(names[c]) or names[c].lower() in ("tags", "classes", "categories")]
        words = [c for c in named or others if any(cell and number_in(cell) is None for cell in columns[c])]
        binary = [c for c in others if all(number_in(cell or "0") in (0, 1) for cell in columns[c])]
        pairs = set(zip(*(columns[c] for c in named), strict=True))
        # A class's number and its name say the same.
        alike = len(words) == 1 and all(len(set(columns[c])) == len(pairs) for c in named)
        chosen = named if len(named) == 1 else others if len(others) == 1 or binary == others else []
        chosen = chosen or (words if alike and (named or not any(names)) else [])
        if not chosen:
            titles = listed([repr(names[column] or column + 1) for column in named or others], most=12)
            problem = f"the label could be in any of the columns {titles}"
            raise JitkitError(f"{self.path}: {problem}. Choose with --label-column NAME, or several with commas.")
        self.names_its_labels |= bool(named)
        return chosen

    def _plainly(self, cells: list[str], name: str, lines: Sequence[int]) -> list[str]:
        """With 1200.5 for $1,200.50. Cells that repeat such a sign are names, as $5 and $10 on banknotes are."""
        kind, spelled = self.settings.labels_as, {cell for cell in cells if re.search(r"[^\d.eE+-]", cell)}
        if kind == "names" or not spelled or not all(is_number(c) and re.search(r"\d", c) for c in set(cells) - {""}):
            return cells
        if kind == "auto" and any(" " in cell for cell in spelled):  # Several class numbers.
            return cells
        if kind == "auto" and 2 * len(set(cells)) <= len(cells) and any(re.search(r"[^\d.,+-]", c) for c in spelled):
            return cells
        reader = NumberReader(name, (MARKS[self.settings.decimal], decimal_marks(spelled), decimal_marks(cells)))
        values = reader.read(pa.array(cells), lambda row: f"{self.path}, line {lines[row]}")
        if reader.flaw and all(number_in(cell) is not None for cell in spelled):
            raise JitkitError(reader.flaw)
        return cells if reader.flaw else [cell and f"{value:.15g}" for cell, value in zip(cells, values, strict=True)]


def tag_separator(cells: Sequence[str], source: object) -> str | None:
    """What lies between several labels in one cell. A name may hold such a character too, as "great dane" does."""
    distinct = set(filter(None, cells))
    if all(number_in(cell) is not None for cell in distinct):
        return None
    for separator in "|;, ":
        tags = [[tag.strip() for tag in cell.split(separator) if tag.strip()] for cell in distinct]
        several = [each for each in tags if len(each) > 1]
        if not several:
            continue
        alone, uses = {each[0] for each in tags if len(each) == 1}, Counter(tag for each in tags for tag in set(each))
        reused = sum(uses[tag] > 1 for each in several for tag in each) / sum(map(len, several))
        if separator in "|;" or all(alone.issuperset(each) for each in several) or len(uses) < len(distinct):
            return separator
        if reused > 0.75 or (separator == "," and reused > 0.3):
            raise JitkitError(
                f"{source}: {separator.join(several[0])!r} could be one label or several. For one, pass "
                "--labels-as names; for several, --labels-as values."
            )
    return None
