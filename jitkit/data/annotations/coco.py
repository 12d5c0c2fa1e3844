"""COCO: a JSON file for each split."""

from __future__ import annotations

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from jitkit.data.annotations.files import Annotation, Annotations, Box, Folder, number
from jitkit.data.decoding import decoded
from jitkit.data.labels import text_of
from jitkit.data.naming import split_of
from jitkit.data.settings import DataSettings
from jitkit.data.streams import translate_io_errors
from jitkit_converters.errors import JitkitError, printable

MAX_BYTES = 2 << 30
_MOST_FILES = 64
"""More JSON files than this are one for each image, as other tools write them."""


def read(folder: Folder) -> Annotations | None:
    files = folder.annotation_files(".json")
    files = [file for file in files if file.name.lower().startswith("instances")] or files
    files = files if len(files) <= _MOST_FILES else []
    documents = {file: each for file in files if (each := _document(file, folder.settings))}
    if not any(has_boxes for _, has_boxes in documents.values()):
        return None
    ids: dict[str, Any] = {}
    found: list[Annotation] = []
    for file, (document, _) in documents.items():
        try:
            names = {each["id"]: text_of(each["name"]) or str(each["id"]) for each in document["categories"]}
            ids = {name: key for key, name in names.items()} | ids
            objects = _objects(file, document, names)
            found += folder.each(partial(_annotation, folder, file, objects), document["images"])
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else printable(error)
            raise JitkitError(f"{file} is not in COCO's form: {cause}. Export it again.") from error
    numbered = all(type(key) is int for key in ids.values())
    classes = tuple(sorted(ids, key=ids.__getitem__) if numbered else ids)
    return Annotations(found, classes, tuple(map(ids.__getitem__, classes)) if numbered else None)


def holds_boxes(file: Path, settings: DataSettings) -> bool:
    return bool((found := _document(file, settings)) and found[1])


def _document(file: Path, settings: DataSettings) -> tuple[dict[str, Any], bool] | None:
    """And whether it has boxes."""
    with translate_io_errors(file):
        if file.stat().st_size > MAX_BYTES:
            raise JitkitError(f"{file} has over {MAX_BYTES:,} bytes. Split it into several files.")
        raw = file.read_bytes()
    plain = raw.replace(b"\0", b"")
    if not (b'"images"' in plain and (b'"bbox"' in plain or b'"categories"' in plain)):
        return None
    try:
        document = json.loads(decoded(raw, file, settings.encoding))
    except (ValueError, RecursionError) as error:
        raise JitkitError(f"{file} is no valid JSON ({error}). Export it again.") from error
    return (document, b'"bbox"' in plain) if isinstance(document, dict) and "annotations" in document else None


def _objects(file: Path, document: dict[str, Any], names: dict[Any, str]) -> dict[str, list[Box]]:
    """By the id of their image."""
    known, found = {str(image["id"]) for image in document["images"]}, defaultdict(list)
    if len(known) < len(document["images"]):
        raise JitkitError(f"{file} gives two images the same id, so their boxes cannot be told apart. Correct it.")
    by_text = {str(key): name for key, name in names.items()}
    for count, each in enumerate(document["annotations"], 1):
        where = f"{file}, annotation {count},"
        for key, listed, entries in (("image_id", known, "images"), ("category_id", by_text, "categories")):
            if str(each[key]) not in listed:
                raise JitkitError(f"{where} has the {key} {printable(each[key])}, which `{entries}` lacks. Correct it.")
        if not isinstance(each["bbox"], list) or len(each["bbox"]) != 4:
            raise JitkitError(f"{where} needs a bbox of x, y, width and height. Correct it.")
        x, y, width, height = (number(value, where) for value in each["bbox"])
        name, crowd = by_text[str(each["category_id"])], each.get("iscrowd") in (1, "1")
        found[str(each["image_id"])].append(Box((x, y, x + width, y + height), name, crowd))
    return found


def _annotation(folder: Folder, file: Path, objects: dict[str, list[Box]], image: dict[str, Any]) -> Annotation:
    size = image.get("width"), image.get("height")
    stated: Any = size if all(isinstance(side, int | float) and 0 < side < 1e9 for side in size) else None
    path = folder.required_image(file, str(image["file_name"]))
    return Annotation(path, str(file), objects[str(image["id"])], stated, split_of(*folder.steps_of(file)))
