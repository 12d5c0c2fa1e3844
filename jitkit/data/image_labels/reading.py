"""A folder of image files as labelled splits: by a table, by class folders, or by the files' names."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jitkit.data import folders
from jitkit.data.image_labels.class_folders import ClassFolders, Labelled
from jitkit.data.labels import RawSplit, encode_labels, number_in
from jitkit.data.pictures import DamagedFilesError, read_sound_files
from jitkit.data.settings import DataSettings
from jitkit.data.split import Split
from jitkit_converters.errors import JitkitError, listed

if TYPE_CHECKING:
    from jitkit.data.image_labels.label_tables import LabelTable

_log = logging.getLogger(__name__)

_TABLE = re.compile(r"\.([ct]sv|tab|txt|jsonl|ndjson|parquet)(\.(gz|xz|bz2))?$", re.IGNORECASE)
_MOST_TEXT_FILES = 50
"""More than these are notes on single images, as YOLO's are, and not tables."""
_MOST_TAGS = 10_000


@dataclass(frozen=True)
class _Labels:
    splits: dict[str, dict[str, Any]]
    """For each split, the label or the row of labels of each path."""
    kind: str
    classes: tuple[str, ...] | None = None
    tables: Sequence[str] = ()
    sources: dict[str, str] = field(default_factory=dict)


def label_tables(root: Path, tree: folders.Tree, settings: DataSettings) -> list[LabelTable]:
    """Those in this folder, or the one that the user named."""
    files = [root.joinpath(*steps, name) for steps, names in tree.items() for name in names if _TABLE.search(name)]
    if sum(file.suffix.lower() == ".txt" for file in files) > _MOST_TEXT_FILES:
        files = [file for file in files if file.suffix.lower() != ".txt" or re.search("label|annot", file.name.lower())]
    files = [file for file in files if "submission" not in file.name.lower()]
    paths = [
        str(root.joinpath(*steps, n)) for steps, names in tree.items() for n in names if folders.has_image_suffix(n)
    ]
    if settings.labels is None and not (files and paths):
        return []
    from jitkit.data.image_labels.label_tables import FileIndex, LabelTable  # Arrow is slow to import.

    index, tables = FileIndex(root, paths), []
    if settings.labels is not None:
        if not (table := LabelTable(Path(settings.labels).expanduser(), index, settings)).lists_images:
            raise JitkitError(
                f"No column of {settings.labels} names the images in {root}. With a folder, --labels takes a table of "
                "file names and labels; an IDX or .npy file of labels goes with one file of images."
            )
        return [table]
    for file in files:
        try:
            tables.append(LabelTable(file, index, settings))
        except JitkitError:
            continue  # It is then reported among the files that are left out.
    return [table for table in tables if table.lists_images]


def read_labelled_files(
    root: Path, tree: folders.Tree, tables: list[LabelTable], settings: DataSettings
) -> dict[str, Split]:
    images = folders.images_in(root, tree, [str(table.path) for table in tables])
    labels = _labels(ClassFolders(root, tree, images, settings.labels_as == "names"), tables, settings)
    used = {path for split in labels.splits.values() for path in split}
    if unused := [path for paths in images.values() for path in paths if path not in used]:
        reason = f"have no label in {listed(labels.tables)}" if labels.tables else "lie in no class of any split"
        _log.warning(f"Left out {len(unused):,} image(s) that {reason}: {listed(unused)}.")
    parts, damaged = {}, []
    for split, by_path in labels.splits.items():
        source = labels.sources.get(split, str(root))
        try:
            pixels, kept = read_sound_files(list(by_path), source, settings)
        except DamagedFilesError as error:
            damaged += error.problems
        else:
            parts[split] = RawSplit(source, pixels, np.array(list(by_path.values()), object)[kept], labels.classes)
    if damaged:
        raise DamagedFilesError(damaged, settings)
    return encode_labels(parts, replace(settings, labels_as=labels.kind))  # type: ignore[arg-type]


def _labels(layout: ClassFolders, tables: list[LabelTable], settings: DataSettings) -> _Labels:
    if tables and (settings.labels is not None or settings.label_column is not None):
        return _from_tables(tables, settings)
    try:
        splits = layout.read()
    except JitkitError:
        if not tables:
            raise
        return _from_tables(tables, settings)
    if tables and (layout.by_file_names or len(_classes(splits)) < 2):
        return _from_tables(tables, settings)
    if layout.by_file_names:
        _log.warning(f"The classes are taken from the files' names: {listed(sorted(_classes(splits)))}.")
    if tables:
        try:
            stated = _from_tables(tables, settings)
        except JitkitError as error:
            _log.warning(f"The folders' names are the labels, and a table is passed over. {error}")
        else:
            if not _agree(splits, stated.splits):
                if any(table.names_its_labels for table in tables):
                    _log.warning(f"The labels are those of {listed(stated.tables)}, not the folders' names.")
                    return stated
                _log.warning(f"The folders' names are the labels. For those of {stated.tables[0]}, pass --labels FILE.")
            else:
                splits = _completed(splits, stated.splits)
    kind = _kind_of(_classes(splits)) if settings.labels_as == "auto" else settings.labels_as
    return _Labels(splits, kind, sources=layout.sources)


def _classes(splits: Labelled) -> set[str]:
    return {label for labels in splits.values() for label in labels.values()}


def _kind_of(names: set[str]) -> str:
    """Folders called 0, 1, 2 are class numbers; years, product codes and all else are names."""
    if not all(re.fullmatch(r"[0-9]{1,9}", name) for name in names):
        return "names"
    return "numbers" if max(map(int, names)) < max(1000, 2 * len(names)) else "names"


def _agree(by_folder: Labelled, by_table: dict[str, dict[str, Any]]) -> bool:
    """Whether both put the same images together, whatever they call the classes."""
    stated = {path: str(label) for labels in by_table.values() for path, label in labels.items()}
    pairs = {(name, stated[path]) for labels in by_folder.values() for path, name in labels.items() if path in stated}
    return len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})


def _completed(by_folder: Labelled, by_table: dict[str, dict[str, Any]]) -> Labelled:
    """With the splits that only a table labels, as Tiny ImageNet's val/images."""
    known = {name.lstrip("0"): name for name in _classes(by_folder)}
    used = {path for labels in by_folder.values() for path in labels}
    more = {
        split: {path: known[str(label).lstrip("0")] for path, label in labels.items()}
        for split, labels in by_table.items()
        if used.isdisjoint(labels) and all(str(label).lstrip("0") in known for label in labels.values())
    }
    return more | by_folder


def _from_tables(tables: list[LabelTable], settings: DataSettings) -> _Labels:
    from jitkit.data.image_labels.label_tables import NoLabelsError

    rows, names, failures = [], [], []
    trained: set[str] = set()
    for table in sorted(tables, key=lambda table: table.split == "test"):
        try:
            rows += table.rows(trained if table.split == "test" else set())
            trained = trained or table.label_names
            names.append(str(table.path))
        except NoLabelsError as error:  # As in Kaggle's test.csv.
            failures.append(error)
    if not rows:
        raise next(iter(failures), JitkitError(f"{listed(names)} lists no image that is there."))
    for failure in failures:
        _log.warning(f"Left out: {failure}")
    source, kind = listed(names), settings.labels_as
    if len({isinstance(row.label, dict) for row in rows}) > 1:
        raise JitkitError(f"The tables {source} store their labels in different ways. Choose one with --labels FILE.")
    splits: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for row in rows:
        if row.label not in (labels := splits[row.split].setdefault(row.path, [])):
            labels.append(row.label)
    if "train" in splits:
        splits = {n: paths for n, paths in splits.items() if n == "train" or any(map(any, paths.values()))}
    for name, paths in splits.items():
        if name != "train" and (twice := sorted(paths.keys() & splits.get("train", {}).keys())):
            raise JitkitError(f"{source} put {listed(twice)} in both train and {name}. Choose one with --labels FILE.")
    return _encoded(splits, kind, names)


def _encoded(splits: dict[str, dict[str, list[Any]]], kind: str, tables: list[str]) -> _Labels:
    """Several labels for an image are several columns, several rows, or a list in one cell."""
    from jitkit.data.image_labels.label_tables import tag_separator

    cells = [cell for paths in splits.values() for labels in paths.values() for cell in labels]
    repeated = [path for paths in splits.values() for path, labels in paths.items() if labels[1:]]
    has_columns = isinstance(cells[0], dict)
    if repeated and (has_columns or kind != "values") and (has_columns or len(repeated) < 0.1 * len(cells)):
        raise JitkitError(
            f"{listed(tables)} gives different labels to {listed(repeated)}. Correct that or, if an image may have "
            "several labels, pass --labels-as values."
        )
    if has_columns:
        classes = tuple(dict.fromkeys(name for cell in cells for name in cell))
        rows = {n: {p: [ls[0].get(c, "0") for c in classes] for p, ls in paths.items()} for n, paths in splits.items()}
        return _Labels(rows, kind, classes, tables)
    words = any(cell and number_in(cell) is None for cell in cells)
    separator: str | None
    if kind == "values" and words:
        separator = next((each for each in "|;, " if any(each in cell for cell in cells)), "|")
    else:
        separator = tag_separator(cells, listed(tables)) if kind == "auto" else None
    if separator is None and not repeated:
        return _Labels({n: {p: ls[0] for p, ls in paths.items()} for n, paths in splits.items()}, kind, None, tables)
    tags = {cell: {tag.strip(" []'\"") for tag in cell.split(separator or "|")} - {""} for cell in cells}
    classes = tuple(sorted(set().union(*tags.values()), key=lambda tag: (number_in(tag) or 0, tag)))
    if len(classes) > _MOST_TAGS:
        raise JitkitError(f"{listed(tables)} has over {_MOST_TAGS:,} different labels. Check --label-column.")
    _log.warning(f"An image may have several of the {len(classes):,} labels in {listed(tables)}: {listed(classes)}.")
    hot = {
        name: {path: [int(any(tag in tags[c] for c in ls)) for tag in classes] for path, ls in paths.items()}
        for name, paths in splits.items()
    }
    return _Labels(hot, "values", classes, tables)
