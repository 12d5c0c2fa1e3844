"""Pascal VOC: an XML file for each image, and lists in ImageSets/Main."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from jitkit.data.annotations.files import Annotation, Annotations, Box, Folder, number
from jitkit.data.labels import text_of
from jitkit.data.naming import split_of
from jitkit.data.stems import stem_of
from jitkit_converters.errors import JitkitError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(folder: Folder) -> Annotations | None:
    files = folder.annotation_files(".xml")
    if not files or folder.has_class_folders():
        return None
    texts = ((file, folder.text(file)) for file in files)
    own = [(file, text) for file, text in texts if folder.has_image(file) or "<bndbox" in text.lower()]
    if not any("<bndbox" in text.lower() for _, text in own):
        return None
    found = list(folder.each(partial(_annotation, folder), own))
    if lists := _lists(folder):
        found = [replace(each, split=lists.get(stem_of(each.image), "")) for each in found]
    return Annotations(found)


def _annotation(folder: Folder, item: tuple[Path, str]) -> Annotation:
    file, text = item
    if "<!ENTITY" in text:
        raise JitkitError(f"{file} defines XML entities, which jitkit does not expand. Remove them.")
    try:
        # The text is decoded already, and an ampersand in a path is often left as it is.
        root = ElementTree.fromstring(re.sub(r"&(?!#?\w+;)", "&amp;", re.sub(r"^\s*<\?xml.*?\?>", "", text)))
    except (ElementTree.ParseError, ValueError) as error:
        raise JitkitError(f"{file} is no valid XML ({error}). Correct it.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    boxes = []
    for count, each in enumerate(root.findall("object"), 1):
        where, name = f"{file}, object {count},", text_of(each.findtext("name"))
        if not name or each.find("bndbox") is None:
            raise JitkitError(f"{where} has no {'<bndbox>' if name else '<name>'}. Correct it.")
        left, top, right, bottom = (number(each.findtext(f"bndbox/{corner}", ""), where) for corner in _CORNERS)
        boxes.append(Box((left, top, right, bottom), name))
    width, height = (text_of(root.findtext(f"size/{side}")) for side in ("width", "height"))
    size = (float(width), float(height)) if re.fullmatch(r"([1-9][0-9]{0,8} ){2}", f"{width} {height} ") else None
    # Files are often renamed together, and the name inside stays the old one.
    return Annotation(folder.required_image(file, file.stem, root.findtext("filename") or ""), str(file), boxes, size)


def _lists(folder: Folder) -> dict[str, str]:
    """The split of each stem. train.txt and val.txt outweigh trainval.txt."""
    files = [file for file in folder.files(".txt") if "imagesets" in map(str.lower, file[-3:-1])]
    files = [file for file in files if file[-2].lower() in ("main", "imagesets")]
    splits: dict[str, str] = {}
    for file in sorted(files, key=lambda file: Path(file[-1]).stem.lower() != "trainval"):
        name = Path(file[-1]).stem.lower()
        if split := "train" if name == "trainval" else name.isalpha() and split_of(name):
            lines = folder.text(folder.root.joinpath(*file)).splitlines()
            splits |= {stem_of(line.strip().removesuffix(".xml")): split for line in lines if line.strip()}
    return splits
