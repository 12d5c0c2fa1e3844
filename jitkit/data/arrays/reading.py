"""Pairs arrays of images with arrays of labels by their names, in IDX, .npy and .npz files alike."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from jitkit.data.arrays import idx, npz
from jitkit.data.arrays.named import Reader, class_names, read_named
from jitkit.data.either_way import Splits, either_way
from jitkit.data.images import ArrayImages
from jitkit.data.labels import RawSplit, encode_labels
from jitkit.data.naming import Entry, Name, one_dataset, parse_name
from jitkit.data.pixels import are_pixels, names_pixels
from jitkit.data.settings import DataSettings
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_QMNIST_COLUMNS = 8


def arrays_in(path: Path, kind: str, name: Name | None = None) -> list[Entry]:
    """The arrays of one file, not yet read. `name` is the file's, with what its folders tell."""
    name = name or parse_name(path.name)
    if kind == "idx":
        name = replace(name, role=name.role or ("labels" if idx.axes_of(path) == 1 else "images"))
    if kind != "npz":
        return [Entry(name, path, kind)]
    members = npz.array_names(path)
    return [Entry(_member_name(member, members, name), path, kind, member) for member in members]


def _member_name(member: str, members: list[str], file: Name) -> Name:
    own = parse_name(member)
    if len(members) == 1:
        return Name(own.split or file.split, own.role or file.role, file.dataset)
    if len(members) == 2 and member in ("arr_0", "arr_1"):
        return replace(file, role="images" if member == "arr_0" else "labels")
    return Name(own.split or file.split, own.role, file.dataset + own.dataset)


def read_array(array: Entry) -> np.ndarray:
    if array.kind != "idx":
        return npz.read_npy(array.path) if array.member is None else npz.read_member(array.path, array.member)
    values = idx.read_idx(array.path)
    # QMNIST follows each class with seven facts about the writer; rows of 0 and 1 are one-hot instead.
    extended = array.name.role == "labels" and values.dtype == np.int32 and values.shape[1:] == (_QMNIST_COLUMNS,)
    return values[:, 0] if extended and values.max(initial=0) > 1 else values


def read_arrays(found: Sequence[Entry], where: Path, settings: DataSettings, one_file: bool = False) -> Splits:
    """The only split of `one_file` is `train`, whatever it is called."""
    read = cache(read_array)

    def splits(reader: Callable[..., dict[str, RawSplit]], settings: DataSettings) -> Splits:
        parts = reader(found, where, settings, read)
        return encode_labels({"train": next(iter(parts.values()))} if one_file and len(parts) == 1 else parts, settings)

    pixels = partial(hold_pixels, found, read, settings.dataset)
    return either_way(settings, pixels, partial(splits, _read_pairs), partial(splits, read_named))


def hold_pixels(found: Sequence[Entry], read: Reader, dataset: str | None = None) -> bool | None:
    """None where they could be images, though not plainly."""
    images = [array for array in found if array.name.role == "images" or not found[1:]]
    if any(array.kind == "idx" or names_pixels(array.member or array.path.name) for array in images):
        return True
    chosen = [array for array in images if set(parse_name(dataset or "").dataset) <= set(array.name.dataset)]
    return any(are_pixels(read(array)) for array in chosen[:1]) or None


def _read_pairs(found: Sequence[Entry], where: Path, settings: DataSettings, read: Reader) -> dict[str, RawSplit]:
    chosen = one_dataset([array for array in found if array.name.role], settings.dataset, where)
    classes = next((class_names(array, read) for (_, role), array in chosen.items() if role == "classes"), None)
    if unused := [array.source for array in found if not array.name.role]:
        _log.warning(f"Left out, as the name tells neither images nor labels: {listed(unused)}.")
    pairs = {split: (chosen.get((split, "images")), chosen.get((split, "labels"))) for split, _ in chosen}
    parts = {}
    for split, (images, labels) in pairs.items():
        if images and labels:
            pixels = ArrayImages.of(read(images), images.source, settings)
            parts[split] = RawSplit(images.source, pixels, read(labels), classes, labels.source)
        elif lone := images or labels:
            raise JitkitError(
                f"{lone.source} has no {'labels' if images else 'images'} beside it. Name the two alike, as in "
                "train-images and train-labels or x_train and y_train, or pass the images with --labels FILE."
            )
    if not parts:
        raise JitkitError(
            f"The names in {where} do not tell images from labels: {listed([array.source for array in found])}. "
            "Name the arrays x_train, y_train, x_test and y_test, or images and labels."
        )
    return parts


def read_unlabelled(path: Path, kind: str, settings: DataSettings) -> ArrayImages:
    """The file's one array of images, or those of its last split."""
    found = arrays_in(path, kind)
    if len(found) > 1:
        images = [array for array in found if array.name.role == "images"]
        chosen = one_dataset(images, settings.dataset, path)
        last = next((chosen[key] for split in ("test", "val", "train") if (key := (split, "images")) in chosen), None)
        if last is None:
            raise JitkitError(f"No array in {path} is called images or x. Rename the one that holds the images.")
        if len(chosen) > 1:
            _log.warning(f"{path} holds several splits; only {last.source} is read.")
        found = [last]
    return ArrayImages.of(_as_batch(read_array(found[0]), settings), found[0].source, settings)


def _as_batch(array: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Give a single image the axis that counts images."""
    if settings.image_shape is not None:
        single = array.size == math.prod(settings.image_shape)
        return array.reshape(1, -1) if single else array
    if array.ndim == 2:
        single = array.shape[0] == array.shape[1]
    else:
        single = array.ndim == 1 or (array.ndim == 3 and array.shape[2] in (1, 3) and array.shape[1] > 4)
    return array[None] if single else array
