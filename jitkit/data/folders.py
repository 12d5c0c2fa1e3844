"""Folders of images by class, with or without folders for the splits."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from jitkit.data import pictures
from jitkit.data.labels import RawSplit
from jitkit.data.naming import SPLITS, parse_name
from jitkit.data.settings import DataSettings
from jitkit.data.streams import translate_io_errors
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

PathParts = tuple[str, ...]
"""The names of the folders that lead from the root to a folder."""
Tree = dict[PathParts, list[str]]
"""The names of the files in each folder."""

MAX_DEPTH = 32
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "$recycle.bin"}


def walk(root: Path, depth: int | None = None) -> Tree:
    """All files in natural order, less hidden ones and those that operating systems leave."""
    with translate_io_errors(root):
        return dict(_walk(root, (), frozenset(), depth))


def _walk(
    folder: Path, steps: PathParts, above: frozenset[Path], depth: int | None
) -> Iterator[tuple[PathParts, list[str]]]:
    if (real := folder.resolve()) in above:
        return
    if len(steps) > MAX_DEPTH:
        raise JitkitError(f"{folder} lies more than {MAX_DEPTH} folders deep. Pass the folder that holds the data.")
    with translate_io_errors(folder), os.scandir(folder) as scan:
        entries = sorted((entry for entry in scan if not _is_clutter(entry.name)), key=_natural_order)
    # A broken link counts as a file, so that it is reported. Pipes and devices would block a reader.
    yield steps, [entry.name for entry in entries if entry.is_file() or not os.path.exists(entry)]
    for entry in entries:
        if entry.is_dir() and len(steps) != depth:
            yield from _walk(folder / entry.name, (*steps, entry.name), above | {real}, depth)


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def _natural_order(entry: os.DirEntry[str]) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name), entry.name


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(pictures.SUFFIXES)


def images_in(root: Path, tree: Tree) -> dict[PathParts, list[str]]:
    """The paths of the images in each folder that has any, and a warning of the other files."""
    found: dict[PathParts, list[str]] = defaultdict(list)
    strays: list[str] = []
    for steps, names in tree.items():
        for name in names:
            path = os.path.join(root, *steps, name)
            (found[steps] if has_image_suffix(name) or pictures.is_image_file(path) else strays).append(path)
    if strays and found:
        _log.warning(f"Left out {len(strays):,} file(s) that are not images: {listed(strays)}.")
    return dict(found)


def read_folders(root: Path, tree: Tree, settings: DataSettings) -> dict[str, RawSplit]:
    images = images_in(root, tree)
    top = _below_wrappers(images, (), stop_at_split=True)
    splits = _split_folders(_children(tree, top), images, root)
    if splits:
        outside = [path for steps, paths in images.items() if steps[: len(top) + 1] not in splits for path in paths]
        _warn_of_unused(outside, "lie outside the train, val and test folders")
    parts = {}
    for folder, split in (splits or {top: "train"}).items():
        if part := _read_split(
            root, folder, tree, images, settings, required=split == "train" or "train" not in splits.values()
        ):
            parts[split] = part
    return parts


def _below_wrappers(folders: Collection[PathParts], top: PathParts, stop_at_split: bool) -> PathParts:
    """Where `folders` part ways, below the single folders that unpackers add."""
    while len(below := {steps[: len(top) + 1] for steps in folders if len(steps) > len(top)}) == 1:
        [only] = below
        if only in folders or (stop_at_split and only[-1].lower() in SPLITS):
            break
        top = only
    return top


def _children(tree: Tree, parent: PathParts) -> list[PathParts]:
    return [steps for steps in tree if steps and steps[:-1] == parent]


def _split_folders(children: Sequence[PathParts], images: Collection[PathParts], root: Path) -> dict[PathParts, str]:
    """A class may be called "train" too, but it holds images, where a split holds folders."""
    named = {steps: split for steps in children if (split := parse_name(steps[-1]).split)}
    holds_classes = any(steps[:-1] in named or steps[:-2] in named for steps in images)
    if not holds_classes and not len(named) == len(children) > 1:
        return {}
    # Where a split has several candidates, as in test and test_extra, the plain name wins.
    plain = {split for steps, split in named.items() if steps[-1].lower() in SPLITS}
    chosen = {steps: split for steps, split in named.items() if split not in plain or steps[-1].lower() in SPLITS}
    if len(set(chosen.values())) < len(chosen):
        names = listed([steps[-1] for steps in chosen], most=6)
        raise JitkitError(f"{root} has several folders for one split among {names}. Merge or rename them.")
    return chosen


def _read_split(
    root: Path,
    folder: PathParts,
    tree: Tree,
    images: dict[PathParts, list[str]],
    settings: DataSettings,
    required: bool,
) -> RawSplit | None:
    source = str(root.joinpath(*folder))
    inside = {steps: paths for steps, paths in images.items() if steps[: len(folder)] == folder}
    if not inside:
        raise JitkitError(f"{source} is empty: it holds no images. Fill it or remove it.")
    top = _below_wrappers(inside, folder, stop_at_split=False)
    loose = inside.pop(top, [])
    if not inside and required:
        raise JitkitError(
            f"The images in {source} have no labels. Put them in a folder for each class, as in cat/1.png and "
            "dog/2.png, and pass the folder above those. For unlabelled images, use jitkit predict."
        )
    _warn_of_unused(loose, "lie in no class's folder")
    if not inside:
        return None
    used = {steps[: len(top) + 1] for steps in inside}
    if empty := [steps[-1] for steps in _children(tree, top) if steps not in used]:
        _log.warning(f"{source} has no images for the class(es) {listed(empty)}.")
    paths = [path for paths in inside.values() for path in paths]
    labels = np.array([steps[len(top)] for steps, paths in inside.items() for _ in paths], object)
    return RawSplit(source, pictures.read_image_files(paths, source, settings), labels)


def _warn_of_unused(paths: Sequence[str], reason: str) -> None:
    if paths:
        _log.warning(f"Left out {len(paths):,} image(s) that {reason}: {listed(paths)}.")


def label_kind(parts: dict[str, RawSplit]) -> Literal["numbers", "names"]:
    """Folders called 0, 1, 2 are class numbers; years, product codes and all else are names."""
    names = {name for part in parts.values() for name in part.labels}
    if not all(re.fullmatch(r"[0-9]{1,9}", name) for name in names):
        return "names"
    return "numbers" if max(map(int, names)) < max(1000, 2 * len(names)) else "names"
