"""Finds the data in a file or folder, and hands it to its reader."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from jitkit.data import folders
from jitkit.data.arrays import arrays_in, read_pairs, read_unlabelled
from jitkit.data.detection import ARRAY_KINDS, Kind, kind_of
from jitkit.data.images import ArrayImages
from jitkit.data.joined import JoinedImages
from jitkit.data.labelled_files import label_tables, read_labelled_files
from jitkit.data.labels import RawSplit, encode_labels, text_of
from jitkit.data.naming import Entry, Name, one_dataset, parse_name
from jitkit.data.pictures import is_image_file, read_image_files
from jitkit.data.settings import DataSettings
from jitkit.data.split import Data, Images, Split
from jitkit.data.streams import READABLE
from jitkit_converters.errors import JitkitError, listed

if TYPE_CHECKING:
    from jitkit.data.image_tables import ImageTable

_log = logging.getLogger(__name__)

_COMPRESSED = r"(\.(gz|gzip|xz|bz2))*$"
_ARRAY_FILE = re.compile(rf"(idx\d?([._ -][a-z]+)?|ubyte|\.np[yz])( ?\(\d+\))?(\.bin)?{_COMPRESSED}", re.IGNORECASE)
_TABLE_FILE = re.compile(rf"\.([ct]sv|tab){_COMPRESSED}", re.IGNORECASE)
_TEXT_FILE = re.compile(rf"\.(txt|dat){_COMPRESSED}", re.IGNORECASE)
_UNMARKED_FILE = re.compile(rf"^[^.]+(\.bin)?{_COMPRESSED}", re.IGNORECASE)
_FEW_IMAGES = 20
"""A data set's folder may hold this many illustrations beside its tables or arrays."""


def load_data(path: str | os.PathLike[str], **options: Any) -> Data:
    """Read labelled images from IDX, .npz, .npy or CSV files, or from a folder of images by class.

    Data without splits is all `train`. `options` settle what the files leave open: see docs/data.md.
    """
    settings, path = DataSettings.of(options), _existing(path)
    if path.is_dir():
        if settings.labels is not None:
            _existing(settings.labels)
        splits = _read_folder(path, settings)
    else:
        splits = encode_labels(_read_file(path, settings), settings)
    return Data(splits.get("train"), splits.get("val"), splits.get("test"))


def load_images(paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], **options: Any) -> Images:
    """Read image files, folders of them, and arrays or tables of images, in order. Labels are passed over."""
    settings = DataSettings.of(options)
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in paths for file in _unlabelled_files(_existing(path))]
    pieces: list[Images] = []
    for kind, group in itertools.groupby(files, key=lambda file: file[0]):
        same = [file for _, file in group]
        if kind == "picture":
            pieces.append(read_image_files(same, same[0], settings))
        elif kind == "table":
            pieces += [_table(Path(file), settings, needs_labels=False).images() for file in same]
        else:
            pieces += [read_unlabelled(Path(file), kind, settings) for file in same]
    if not pieces:
        raise JitkitError("No images were given. Pass image files, folders or arrays.")
    return pieces[0] if len(pieces) == 1 else JoinedImages(pieces)


def from_arrays(
    images: np.ndarray | Tensor, labels: Any, classes: Sequence[str] | None = None, **options: Any
) -> Split:
    """A split that shares its pixels with `images`. `labels` are numbers, names, one-hot rows or targets."""
    settings = DataSettings.of(options)
    names = None if classes is None else tuple(map(text_of, classes))
    if names and len(set(names)) < len(names):
        raise JitkitError("Two classes have the same name. Give each its own.")
    pixels = ArrayImages.of(_as_array(images), "the array", settings)
    return encode_labels({"train": RawSplit("the array", pixels, _as_array(labels), names)}, settings)["train"]


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        small_float = values.is_floating_point() and values.element_size() < 4
        return (values.float() if small_float else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise JitkitError(f"The values do not form one array ({error}). Give all images the same size.") from error


def _existing(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(given))
    if not os.path.exists(path):
        raise JitkitError(f"{path} does not exist. Check the path.")
    if not (path.is_dir() or path.is_file()):
        raise JitkitError(f"{path} is a pipe or a device. Save the data as a file first.")
    return path


def _read_file(path: Path, settings: DataSettings) -> dict[str, RawSplit]:
    kind = kind_of(path)
    if kind == "picture":
        raise JitkitError(f"{path} is one image, with no label. Use jitkit predict, or pass a folder of classes.")
    if kind == "table":
        if settings.labels is not None:
            raise JitkitError(f"--labels goes with an IDX or .npy file. For {path}, use --label-column.")
        return _table(path, settings).parts("train")
    arrays = arrays_in(path, kind)
    if len(arrays) == 1:
        arrays = _with_partner(arrays[0], path, settings)
    elif settings.labels is not None:
        raise JitkitError(f"--labels goes with a file of one array, but {path} has {len(arrays)}. Leave the flag out.")
    parts = read_pairs(arrays, path, settings)
    return parts if len(parts) > 1 else {"train": next(iter(parts.values()))}


def _with_partner(array: Entry, path: Path, settings: DataSettings) -> list[Entry]:
    """A lone array with its labels, or its images: those that were named, or else the like-named ones beside it."""
    if settings.labels is not None:
        labels = _existing(settings.labels)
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


def _table(path: Path, settings: DataSettings, needs_labels: bool = True) -> ImageTable:
    from jitkit.data.image_tables import ImageTable  # Arrow is slow to import.

    return ImageTable(path, settings, needs_labels)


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
    if listing := label_tables(root, tree, settings):
        return read_labelled_files(root, tree, listing, settings)
    arrays = _arrays_of(files) if picture_folders < 2 or pictures <= _FEW_IMAGES else []
    tables = [file for file in files if _TABLE_FILE.search(file.path.name)]
    tables = tables or [file for file in files if _TEXT_FILE.search(file.path.name) and file.name.split]
    if arrays:
        parts = read_pairs(arrays, root, settings)
        if tables:
            _log.warning(f"Left out {listed([file.source for file in tables])}: arrays are read in place of tables.")
    elif tables and picture_folders < 2 and pictures <= _FEW_IMAGES:
        parts = _read_tables(tables, root, settings)
    elif pictures or any(is_image_file(file.source) for file in files):
        return read_labelled_files(root, tree, [], settings)
    else:
        held = f"only {listed([file.path.name for file in files])}" if files else "no files"
        raise JitkitError(f"{root} holds no data: it has {held}. {READABLE} Unpack archives first.")
    return encode_labels(parts, settings)


def _read_tables(files: Sequence[Entry], root: Path, settings: DataSettings) -> dict[str, RawSplit]:
    chosen = one_dataset(files, settings.dataset, root)
    if len({split for split, _ in chosen}) < len(chosen):
        raise JitkitError(
            f"{root} has several tables for one split among {listed([file.path.name for file in files], most=6)}. "
            "Put the labels in a column beside the pixels, or pass one file."
        )
    parts: dict[str, RawSplit] = {}
    for (split, _), file in chosen.items():
        kind_of(file.path)
        table = _table(file.path, settings)
        if table.labels is None and split != "train" and len(chosen) > 1:
            _log.warning(f"Left out {file.path}, which has no labels. jitkit predict takes such a file.")
        elif parts.keys() & (read := table.parts(split)).keys():
            raise JitkitError(f"{file.path} has rows for a split that another table fills. Pass one file.")
        else:
            parts |= read
    if not parts:
        raise JitkitError(f"The tables in {root} have no labels. Name their column with --label-column.")
    return parts


def _unlabelled_files(path: Path) -> list[tuple[Kind, str]]:
    """Each with its kind."""
    if not path.is_dir():
        return [(kind_of(path), str(path))]
    images = folders.images_in(path, folders.walk(path))
    if not images:
        raise JitkitError(f"{path} holds no image files. For IDX, .npz, .npy or CSV data, pass the file itself.")
    return [("picture", file) for files in images.values() for file in files]
