"""Arrays as they are stored: one or several for each sample, by their names."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jitkit.data.columns import Numbers, Texts
from jitkit.data.labels import RawSplit, text_of
from jitkit.data.naming import SPLITS, Entry, one_dataset, parse_name
from jitkit.data.settings import DataSettings
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

Reader = Callable[[Entry], np.ndarray]
_SPLIT_WORD = re.compile(rf"(?<![a-z0-9])({'|'.join(SPLITS)})(?![a-z0-9])[_. -]?", re.IGNORECASE)


def columns_of(arrays: Mapping[str, np.ndarray], source: str) -> dict[str, Numbers | Texts]:
    def locate(row: int) -> str:
        return f"{source}, sample {row}"

    if len({array.shape[:1] for array in arrays.values()}) != 1 or not all(a.ndim and a.size for a in arrays.values()):
        shapes = listed([f"{name} is {list(array.shape)}" for name, array in arrays.items()])
        raise JitkitError(f"{source} is empty, or its arrays differ in their number of samples: {shapes}.")
    columns: dict[str, Numbers | Texts] = {}
    for name, array in arrays.items():
        if array.dtype.kind in "buif" and array.dtype.itemsize <= 8:
            columns[name] = Numbers(array, locate)
        elif array.dtype.kind in "USO" and array.size == len(array):
            columns[name] = Texts.of(list(map(text_of, array.flat)), locate, name)
        else:
            raise JitkitError(f"{source}: {name} holds {array.dtype} values. Store plain numbers, or a text for each.")
    return columns


def read_named(found: Sequence[Entry], where: Path, settings: DataSettings, read: Reader) -> dict[str, RawSplit]:
    """Each array of labels, with the other arrays of its split that have as many samples."""
    classes = next((names for array in found if (names := class_names(array, read))), None)
    found = [array for array in found if not class_names(array, read)]
    if not (labelled := _labels_among(found, settings)):
        raise JitkitError(
            f"The names in {where} do not tell inputs or images from labels: {listed([a.source for a in found])}. Call "
            "the labels y or labels, as in x_train, y_train, x_test and y_test, or pass them with --labels FILE."
        )
    several = len({array.name.dataset for array in labelled}) > 1
    parts, used = {}, set(labelled)
    for (split, _), labels in one_dataset(labelled, settings.dataset, where).items():
        own = [array for array in found if array not in labelled and array.name.split == labels.name.split]
        own = [array for array in own if not several or set(labels.name.dataset) <= set(array.name.dataset)]
        if not own:
            raise JitkitError(f"{labels.source} has no inputs or images beside it. Name the two alike: x_test, y_test.")
        own = [array for array in own if read(array).shape[:1] == read(labels).shape[:1]] or own[:1]
        source = own[0].source if len(own) == 1 or labels.name.split else str(own[0].path)
        columns = columns_of({_input_name(array): read(array) for array in own}, source)
        parts[split], used = RawSplit(source, columns, read(labels), classes, labels.source), used | set(own)
    if not several and (unused := [array for array in found if array not in used]):
        if lone := [array for array in unused if array.name.split and (array.name.split not in parts)]:
            raise JitkitError(f"{lone[0].source} has no labels beside it. Name the two alike: x_test, y_test.")
        _log.warning(f"Left out, as they have no value for each label: {listed([a.source for a in unused])}.")
    return parts


def read_inputs(found: Sequence[Entry], path: Path, settings: DataSettings, read: Reader) -> dict[str, Numbers | Texts]:
    """Those of a file's last split."""
    labelled = [a for a in _labels_among(found, settings) if found[1:] and not (a.member or "").startswith("arr_")]
    found = [array for array in found if array not in labelled and not class_names(array, read)] or found
    splits = {array.name.split for array in found}
    last = next(split for split in ("test", "val", "train", None) if split in splits)
    own = [array for array in found if array.name.split == last]
    own = [array for array in own if read(array).ndim] or own
    if len(own) < len(found):
        _log.warning(f"Of {path}, only {listed([array.member for array in own])} is read.")
    return columns_of({_input_name(a): read(a) for a in own}, own[0].source if last or not own[1:] else str(path))


def _labels_among(found: Sequence[Entry], settings: DataSettings) -> list[Entry]:
    """Beside y, an array such as target_ids is an input."""
    if settings.label_column is not None:
        return [array for array in found if _input_name(array).casefold() == str(settings.label_column).casefold()]
    labels = [array for array in found if array.name.role == "labels"]
    if not labels and found[1:] and all(re.fullmatch(r"arr_\d+", array.member or "") for array in found):
        return [found[-1]]
    plainest = [array for array in labels if not parse_name(_input_name(array)).dataset]
    return plainest if plainest and len({array.path for array in labels}) == 1 else labels


def _input_name(array: Entry) -> str:
    name = array.member or array.path.name.split(".")[0]
    return _SPLIT_WORD.sub("", name).strip("_. -") or name


def class_names(array: Entry, read: Reader) -> tuple[str, ...] | None:
    if array.name.role != "classes" or "feature" in _input_name(array) or read(array).dtype.kind not in "US":
        return None
    names = tuple(map(text_of, read(array).flat))
    return names if len(set(names)) == len(names) else None
