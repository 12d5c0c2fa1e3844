"""YOLO: a text file for each image, and a data.yaml with the names of the classes and the places of the splits."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jitkit.data.annotations.files import MAX_CLASSES, Annotation, Annotations, Box, Folder, number
from jitkit.data.class_lists import in_order, names_in
from jitkit.data.folders import PathParts
from jitkit.data.labels import text_of
from jitkit.data.naming import split_of
from jitkit.data.stems import parts_of
from jitkit_converters.errors import JitkitError, listed, printable

_ROW = re.compile(r"^\s*\d+(\.0*)?([ \t,]+[-+.,\deE]+){4,}\s*$", re.MULTILINE)
_NAME_LISTS = ("classes.txt", "labels.txt", ".names", ".labels")
_SNIFFED = 200


def read(folder: Folder) -> Annotations | None:
    described, settings = _settings(folder)
    search = replace(folder, named=None) if described and described == folder.named else folder
    files = search.annotation_files(".txt")
    own = [file for file in files if folder.has_image(file)]
    if not own or not (described or (not folder.has_class_folders() and _has_rows(folder, own))):
        return None
    places = {file.parent for file in own}
    strays = [file for file in files if file.parent in places and not folder.has_image(file)]
    own += [file for file in strays if _has_rows(folder, [file])]
    classes = _names(described, settings["names"]) if described else _listed_names(folder)
    found = list(folder.each(partial(_annotation, folder, classes, "kpt_shape" in settings), own))
    if described and (splits := _splits(folder, described, settings)):
        annotated = {each.image for each in found}
        found += [Annotation(image, "") for image in splits if image not in annotated]
        found = [replace(each, split=splits.get(each.image) or split_of(*each.image[:-1]) or "") for each in found]
    return Annotations(found, classes, relative=True)


def _has_rows(folder: Folder, files: list[Path]) -> bool:
    for file in files[:: len(files) // _SNIFFED + 1]:
        with suppress(JitkitError):
            if _ROW.search(folder.text(file)[:2048]):
                return True
    return False


def _settings(folder: Folder) -> tuple[Path | None, dict[str, Any]]:
    import yaml

    beside = [folder.root.joinpath(*file) for file in folder.files(".yaml", ".yml")]
    files = folder.annotation_files(".yaml", ".yml") or beside
    for file in sorted(files, key=lambda file: (len(file.parts), not file.name.lower().startswith("data"))):
        if re.search(r"\bnames['\"]?\s*:", text := folder.text(file)):
            try:
                # This loader keeps every value as text, so that a class called "no" or "007" keeps its name.
                settings = yaml.load(text.replace("\t", "  "), yaml.BaseLoader)
            except (yaml.YAMLError, RecursionError, ValueError) as error:
                raise JitkitError(f"{file} is no valid YAML ({printable(error)}). Correct it.") from error
            if isinstance(settings, dict) and "names" in settings:
                return file, settings
    return None, {}


def _names(file: Path, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict) and all(re.fullmatch("[0-9]{1,5}", key) for key in names):
        names = in_order({int(key): name for key, name in names.items()})
    if not (isinstance(names, list) and names and all(isinstance(name, str) and name.strip() for name in names)):
        raise JitkitError(f"The `names` in {file} must be a list of the classes, or a map from 0, 1, ... to them.")
    return tuple(map(text_of, names))


def _listed_names(folder: Folder) -> tuple[str, ...] | None:
    texts = (folder.text(folder.root.joinpath(*file)) for file in folder.files(*_NAME_LISTS))
    return tuple(names_in(next(texts, ""))) or None


def _annotation(folder: Folder, classes: tuple[str, ...] | None, has_keypoints: bool, file: Path) -> Annotation:
    boxes = []
    for count, line in enumerate(folder.text(file).splitlines(), 1):
        where, cells = f"{file}, line {count},", line.partition("#")[0].replace(", ", " ").split()
        if not cells:
            continue
        label, *values = (number(cell, where) for cell in (cells if len(cells) > 1 else re.split("[,;]", cells[0])))
        if not (label.is_integer() and 0 <= label < (len(classes) if classes else MAX_CLASSES)):
            known = f"0 to {len(classes) - 1}, for {listed(classes)}" if classes else f"0 to {MAX_CLASSES - 1:,}"
            raise JitkitError(f"{where} has the class {label:g}, and the classes are {known}. Correct it.")
        if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
            x, y, width, height = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) > 5 and len(values) % 2 == 0:
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        else:
            raise JitkitError(f"{where} needs a class, then x, y, width and height, or a polygon. Correct it.")
        if max(values[:4]) > 2:
            raise JitkitError(f"{where} seems to be in pixels. Divide by the image's width and height.")
        boxes.append(Box(corners, int(label)))
    return Annotation(folder.required_image(file, file.stem), str(file), boxes)


def _splits(folder: Folder, file: Path, settings: dict[str, Any]) -> dict[PathParts, str]:
    """The split of each image. One that several name goes to train, so that no split measures on it."""
    splits: dict[PathParts, str] = {}
    for key in ("test", "valid", "val", "train"):
        entries = settings.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if isinstance(entry, str):
                splits |= dict.fromkeys(_images_at(folder, file, entry), split_of(key) or key)
    return splits if "train" in splits.values() else {}


def _images_at(folder: Folder, file: Path, entry: str) -> list[PathParts]:
    """The path was written on another machine, so the longest ending of it that is here counts."""
    parts = parts_of(entry)
    places = folder.files(".txt") if parts[-1].endswith(".txt") else list(folder.tree)
    for ending in (parts[start:] for start in range(len(parts))):
        found = [place for place in places if parts_of(place)[-len(ending) :] == ending]
        if found and parts[-1].endswith(".txt"):
            lines = folder.text(folder.root.joinpath(*found[0])).splitlines()
            return [image for line in lines if line.strip() and (image := folder.image_for(line, file))]
        if found and split_of(*ending) == split_of(*parts[-2:]):
            return [image for image in folder.images if any(image[: len(place)] == place for place in found)]
    return []
