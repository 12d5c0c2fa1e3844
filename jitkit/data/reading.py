"""Finds the data in a file or folder, and hands it to its reader."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from jitkit.data import folders
from jitkit.data.annotations.reading import read_annotated, read_annotation_file
from jitkit.data.arrays.named import columns_of
from jitkit.data.arrays.reading import arrays_in, read_arrays, read_unlabelled
from jitkit.data.class_lists import distinct
from jitkit.data.either_way import Splits, either_way
from jitkit.data.file_kinds import ARRAY_KINDS, Kind, kind_of
from jitkit.data.image_labels.reading import label_tables, read_labelled_files
from jitkit.data.image_pairs import read_image_pairs
from jitkit.data.images import ArrayImages
from jitkit.data.joined import JoinedImages
from jitkit.data.labels import RawSplit, encode_labels, text_of
from jitkit.data.naming import Entry, Name, one_dataset, parse_name
from jitkit.data.pictures import is_image_file, read_image_files
from jitkit.data.pixels import are_pixels
from jitkit.data.settings import DataSettings
from jitkit.data.split import Data, Images, Split
from jitkit.data.streams import READABLE
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_COMPRESSED = r"(\.(gz|gzip|xz|bz2))*$"
_ARRAY_FILE = re.compile(rf"(idx\d?([._ -][a-z]+)?|ubyte|\.np[yz])( ?\(\d+\))?(\.bin)?{_COMPRESSED}", re.IGNORECASE)
_TABLE_FILE = re.compile(rf"\.([ct]sv|tab|jsonl|ndjson|parquet|pq){_COMPRESSED}", re.IGNORECASE)
_TEXT_FILE = re.compile(rf"\.(txt|dat|data|json){_COMPRESSED}", re.IGNORECASE)
_UNMARKED_FILE = re.compile(rf"^[^.]+(\.bin)?{_COMPRESSED}", re.IGNORECASE)
_FEW_IMAGES = 20
"""A data set's folder may hold this many illustrations beside its tables or arrays."""


def load_data(path: str | os.PathLike[str] | Any, **options: Any) -> Data:
    """Read labelled images, arrays or rows from a file, a folder or a DataFrame.

    Data without splits is all `train`. `options` settle what the files leave open: see docs/data.md.
    """
    settings = DataSettings.of(options)
    if is_table(path):
        splits = table_files().read_object(path, settings)
        return Data(splits.get("train"), splits.get("val"), splits.get("test"))
    path = existing(path)
    if path.is_dir():
        if settings.labels is not None:
            existing(settings.labels)
        splits = _read_folder(path, settings)
    else:
        splits = read_annotation_file(path, settings) or _read_file(path, settings)
    return Data(splits.get("train"), splits.get("val"), splits.get("test"))


def load_images(paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any) -> Images:
    """Read image files, folders of them, and arrays or tables of images, in order. Labels are passed over."""
    settings = DataSettings.of(options)
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in paths for file in unlabelled_files(existing(path))]
    pieces: list[Images] = []
    for kind, group in itertools.groupby(files, key=lambda file: file[0]):
        same = [file for _, file in group]
        if kind == "picture":
            pieces.append(read_image_files(same, same[0], settings))
        elif kind == "table":
            pieces += [table_files().ImageTable(Path(file), settings, needs_labels=False).images() for file in same]
        else:
            pieces += [read_unlabelled(Path(file), kind, settings) for file in same]
    if not pieces:
        raise JitkitError("No images were given. Pass image files, folders or arrays.")
    return pieces[0] if len(pieces) == 1 else JoinedImages(pieces)


def from_arrays(
    images: np.ndarray | Tensor | Mapping[str, Any], labels: Any, classes: Sequence[str] | None = None, **options: Any
) -> Split:
    """A split that shares its values with `images`. `labels` are numbers, names, one-hot rows or targets.

    `images` may be any other samples too, or a dict of arrays by the names of a model's inputs.
    """
    settings = DataSettings.of(options)
    names = None if classes is None else distinct(map(text_of, classes))
    targets, arrays = _as_array(labels), named_arrays(images)
    first, *others = arrays.values()

    def labelled(samples: Any, settings: DataSettings) -> Splits:
        return encode_labels({"train": RawSplit("the array", samples, targets, names)}, settings)

    return either_way(
        settings,
        lambda: not others and are_pixels(first),
        lambda settings: labelled(ArrayImages.of(first, "the array", settings), settings),
        lambda settings: labelled(columns_of(arrays, "the array"), settings),
    )["train"]


def named_arrays(given: Any) -> dict[str, np.ndarray]:
    named = given if isinstance(given, Mapping) and given else {"x": given}
    return {str(name): _as_array(each) for name, each in named.items()}


def is_table(data: Any) -> bool:
    """Whether it is a data frame of pandas, Polars or Arrow."""
    return hasattr(data, "columns") and (hasattr(data, "iloc") or hasattr(data, "__arrow_c_stream__"))


def table_files() -> Any:
    from jitkit.data import table_files  # Arrow is slow to import.

    return table_files


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        small_float = values.is_floating_point() and values.element_size() < 4
        return (values.float() if small_float else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise JitkitError(f"The values do not form one array ({error}). Give all samples the same size.") from error


def existing(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(given))
    if not os.path.exists(path):
        raise JitkitError(f"{path} does not exist. Check the path.")
    if not (path.is_dir() or path.is_file()):
        raise JitkitError(f"{path} is a pipe or a device. Save the data as a file first.")
    return path


def _read_file(path: Path, settings: DataSettings) -> Splits:
    kind = kind_of(path)
    if kind == "picture":
        raise JitkitError(f"{path} is one image, with no label. Use jitkit predict, or pass a folder of classes.")
    if kind == "table":
        if settings.labels is not None:
            raise JitkitError(f"--labels goes with an IDX or .npy file. For {path}, use --label-column.")
        return dict(table_files().read_tables({"train": path}, settings))
    arrays = arrays_in(path, kind)
    if len(arrays) == 1:
        arrays = _with_partner(arrays[0], path, settings)
    elif settings.labels is not None:
        raise JitkitError(f"--labels goes with a file of one array, but {path} has {len(arrays)}. Leave the flag out.")
    return read_arrays(arrays, path, settings, one_file=True)


def _with_partner(array: Entry, path: Path, settings: DataSettings) -> list[Entry]:
    """A lone array with its labels, or its images: those that were named, or else the like-named ones beside it."""
    if settings.labels is not None:
        labels = existing(settings.labels)
        if (kind := kind_of(labels)) not in ARRAY_KINDS or len(found := arrays_in(labels, kind)) != 1:
            raise JitkitError(f"--labels takes an IDX or .npy file with one array, and {labels} is none.")
        return [replace(array, name=Name(None, "images", ())), replace(found[0], name=Name(None, "labels", ()))]
    own = parse_name(path.name)
    siblings = [
        Entry(parse_name(name), path.with_name(name))
        for name in folders.walk(path.parent, depth=0)[()]
        if name != path.name
    ]
    alike = [file for file in siblings if (file.name.split, file.name.dataset) == (own.split, own.dataset)]
    return [array, *(other for other in _arrays_of(alike) if other.name.role != array.name.role)]


def _arrays_of(files: Sequence[Entry]) -> list[Entry]:
    found = []
    for file in files:
        named = _ARRAY_FILE.search(file.path.name)
        if named or (_UNMARKED_FILE.search(file.path.name) and parse_name(file.path.name).role):
            try:
                if (kind := kind_of(file.path)) not in ARRAY_KINDS:
                    raise JitkitError(f"{file.path} does not hold what its name says. Download or save it again.")
            except JitkitError:
                if named:
                    raise
            else:
                found += arrays_in(file.path, kind, file.name)
    return found


def _read_folder(root: Path, settings: DataSettings) -> dict[str, Split]:
    tree = folders.walk(root)
    pictures = sum(folders.has_image_suffix(name) for names in tree.values() for name in names)
    picture_folders = sum(any(map(folders.has_image_suffix, names)) for steps, names in tree.items() if steps)
    files = [
        Entry(parse_name(*steps, name), root.joinpath(*steps, name))
        for steps, names in tree.items()
        for name in names
        if not folders.has_image_suffix(name)
    ]
    if settings.labels is not None and not pictures:
        raise JitkitError(f"--labels goes with one file of images, or a folder of image files, and {root} is neither.")
    if pairs := read_image_pairs(root, tree, settings):
        return pairs
    if annotated := read_annotated(root, tree, settings):
        return annotated
    if listing := label_tables(root, tree, settings):
        return read_labelled_files(root, tree, listing, settings)
    arrays = _arrays_of(files) if picture_folders < 2 or pictures <= _FEW_IMAGES else []
    tables = [file for file in files if _TABLE_FILE.search(file.path.name)]
    tables = tables or [file for file in files if _TEXT_FILE.search(file.path.name) and file.name.split]
    if arrays:
        parts = read_arrays(arrays, root, settings)
        if tables:
            _log.warning(f"Left out {listed([file.source for file in tables])}: arrays are read in place of tables.")
    elif tables and picture_folders < 2 and pictures <= _FEW_IMAGES:
        parts = _read_tables(tables, root, settings)
    elif pictures or any(is_image_file(file.source) for file in files):
        return read_labelled_files(root, tree, [], settings)
    else:
        held = f"only {listed([file.path.name for file in files])}" if files else "no files"
        raise JitkitError(f"{root} holds no data: it has {held}. {READABLE} Unpack archives first.")
    return parts


def _read_tables(files: Sequence[Entry], root: Path, settings: DataSettings) -> Splits:
    chosen = one_dataset(files, settings.dataset, root)
    if len({split for split, _ in chosen}) < len(chosen):
        raise JitkitError(
            f"{root} has several tables for one split among {listed([file.path.name for file in files], most=6)}. "
            "Put the labels in a column beside the others, or pass one file."
        )
    for file in chosen.values():
        kind_of(file.path)
    return dict(table_files().read_tables({split: file.path for (split, _), file in chosen.items()}, settings))


def unlabelled_files(path: Path) -> list[tuple[Kind, str]]:
    """Each with its kind."""
    if not path.is_dir():
        return [(kind_of(path), str(path))]
    images = folders.images_in(path, folders.walk(path))
    if not images:
        raise JitkitError(f"{path} holds no image files. For arrays and tables, pass the file itself.")
    return [("picture", file) for files in images.values() for file in files]
