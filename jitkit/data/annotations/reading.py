"""A folder of images with annotations, as splits that have a column of boxes."""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from jitkit.data import folders
from jitkit.data.annotations import coco, voc, yolo
from jitkit.data.annotations.files import Annotation, Annotations, Folder
from jitkit.data.boxes import BOXES, Boxes
from jitkit.data.class_lists import distinct
from jitkit.data.folders import PathParts, Tree
from jitkit.data.labels import plain_spelling
from jitkit.data.naming import split_of
from jitkit.data.pictures import read_sound_files, report_damage
from jitkit.data.settings import DataSettings
from jitkit.data.split import IMAGE, Split
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

_SUFFIXES = (".json", ".yaml", ".yml")


def read_annotation_file(path: Path, settings: DataSettings) -> dict[str, Split] | None:
    """A COCO file or a data.yaml, with the images around it. None for any other file."""
    if path.suffix.lower() not in _SUFFIXES:
        return None
    path = path.absolute()
    root = path.parent.parent if path.parent.name.lower() in ("annotations", "labels") else path.parent
    if path.suffix.lower() == ".json" and not coco.holds_boxes(path, settings):
        return None
    splits = read_annotated(root, folders.walk(root), replace(settings, labels=path))
    if splits is None:
        raise JitkitError(f"{path} describes no images with boxes in {root}. Pass their folder, with --labels {path}.")
    return splits if len(splits) > 1 else {"train": next(iter(splits.values()))}


def read_annotated(root: Path, tree: Tree, settings: DataSettings) -> dict[str, Split] | None:
    """None where the folder has no boxes."""
    named = None if settings.labels is None else Path(settings.labels).expanduser().absolute()
    if named is not None and not (named.is_dir() or named.suffix.lower() in _SUFFIXES):
        return None
    folder = Folder(root if named is None else root.absolute(), tree, settings, named)
    found = next(filter(None, (kind.read(folder) for kind in (coco, voc, yolo))), None) if folder.images else None
    if found is None or folder.has_class_folders(found.classes or ()):
        return None
    if settings.transpose:
        raise JitkitError(f"--transpose would part the images of {root} from their boxes. Pass --no-transpose.")
    report_damage(folder.problems, settings, bool(found.images))
    classes, numbers = _classes(found)
    faults: dict[str, list[str]] = defaultdict(list)
    splits = {}
    for name, entries in _by_split(folder, found).items():
        paths = [os.path.join(root, *each.image) for each in entries]
        images, kept = read_sound_files(paths, str(root), settings)
        rows = torch.arange(len(kept))
        pairs = zip((entries[index] for index in kept), images.sizes(rows).tolist(), strict=True)
        boxes = [_in_pixels(each, size, found.relative, numbers, faults) for each, size in pairs]
        column = Boxes(boxes, [entries[index].file or paths[index] for index in kept], found.ids)
        splits[name] = Split(str(root), None, torch.empty(len(kept), 0), rows, classes, {IMAGE: images, BOXES: column})
    for fault, files in faults.items():
        _log.warning(f"{fault.format(len(files))}: {listed(list(dict.fromkeys(files)), 3)}.")
    return splits


def _classes(found: Annotations) -> tuple[tuple[str, ...] | None, dict[str | int, int]]:
    """The names, and the number of each label. Spellings such as Cat and cat are one class."""
    labels = {box.label for each in found.images for box in each.boxes}
    if found.classes is None and not any(isinstance(label, str) for label in labels):
        return None, {label: int(label) for label in labels}
    if found.classes is not None:
        return distinct(found.classes), {
            key: label for label, name in enumerate(found.classes) for key in (name, label)
        }
    spellings = {plain_spelling(name): name for name in sorted(map(str, labels), reverse=True)}
    classes = tuple(sorted(spellings.values(), key=lambda name: name.zfill(20) if name.isdecimal() else name))
    return classes, {label: classes.index(spellings[plain_spelling(str(label))]) for label in labels}


def _by_split(folder: Folder, found: Annotations) -> dict[str, list[Annotation]]:
    """With the images that lie among the annotated ones, as negatives."""
    entries = list(found.images)
    if not any(each.split for each in entries) and found.ids is None and not folder.problems:
        places, taken = {each.image[:-1] for each in entries}, {each.image for each in entries}
        entries += [Annotation(image, "") for image in folder.images if image[:-1] in places and image not in taken]
    splits: dict[str, dict[PathParts, Annotation]] = defaultdict(dict)
    for each in entries:
        split = (split_of(*each.image[:-1]) or "unnamed") if each.split is None else each.split
        if (other := splits[split].setdefault(each.image, each)) is not each:
            image = os.path.join(folder.root, *each.image)
            raise JitkitError(f"{image} is annotated in {other.file} and in {each.file}. Pick with --labels PATH.")
    if "train" not in splits and "unnamed" in splits:
        splits["train"] = splits.pop("unnamed")
    kept = {name: splits[name] for name in ("train", "val", "test") if name in splits}
    if "train" in kept:  # A file of all images often lies beside those of the splits.
        measured = {image for name in ("val", "test") for image in kept.get(name, ())}
        if len(rest := {k: v for k, v in kept["train"].items() if k not in measured}) < len(kept["train"]) and rest:
            _log.warning(f"Left {len(kept['train']) - len(rest):,} image(s) out of training that another split has.")
            kept["train"] = rest
    kept = {name: images for name, images in kept.items() if any(each.boxes for each in images.values())}
    if not kept:
        raise JitkitError(f"The annotations in {folder.root} hold no box for any image of a split.")
    used = {image for images in kept.values() for image in images}
    if unused := [os.path.join(*each.image) for each in entries if each.image not in used]:
        _log.warning(f"Left out {len(unused):,} image(s) that are in no split with boxes: {listed(unused, 3)}.")
    if bare := [os.path.join(*each.image) for each in entries if not each.file and each.image in used]:
        _log.warning(f"{len(bare):,} image(s) have no annotation file, and count as empty: {listed(bare, 3)}.")
    order = {image: place for place, image in enumerate(folder.images)}
    return {name: [images[image] for image in sorted(images, key=order.__getitem__)] for name, images in kept.items()}


def _in_pixels(
    each: Annotation, size: Sequence[int], relative: bool, numbers: dict[str | int, int], faults: dict[str, list[str]]
) -> Tensor:
    height, width = size
    rows = torch.tensor([[*box.corners, numbers[box.label], box.crowd] for box in each.boxes], dtype=torch.float64)
    rows, limits = rows.reshape(-1, 6), torch.tensor([width, height] * 2, dtype=torch.float64)
    stated = (1.0, 1.0) if relative else each.size or (width, height)
    if relative or abs(stated[0] * height / (stated[1] * width) - 1) < 0.02:
        rows[:, :4] *= limits / limits.new_tensor(stated * 2)
        fault = "{:,} image(s) are larger or smaller than their annotations say, so their boxes are scaled"
    else:
        fault = "{:,} image(s) have other proportions than their annotations say, so their boxes may be misplaced"
    if not relative and stated != (width, height):
        faults[fault].append(each.file)
    inside = rows[:, :4].clamp(min=0).minimum(limits)
    empty = (inside[:, 2:] - inside[:, :2] < 0.01).any(1)
    cut = ~empty & ((inside - rows[:, :4]).abs() > 1).any(1)
    for count, fault in (
        (empty.sum(), "Left out {:,} box(es) that are empty or outside of their images"),
        (cut.sum(), "{:,} box(es) reach beyond their images, and are cut to them"),
    ):
        if count:
            faults[fault] += [each.file] * int(count)
    return torch.cat([inside, rows[:, 4:]], 1)[~empty].float()
