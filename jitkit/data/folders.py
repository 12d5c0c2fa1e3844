"""The files in a folder, and which of them are images."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from jitkit.data import pictures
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


def images_in(root: Path, tree: Tree, used: Collection[str] = ()) -> dict[PathParts, list[str]]:
    """The paths of the images in each folder that has any, and a warning of the other files that are not `used`."""
    found: dict[PathParts, list[str]] = defaultdict(list)
    strays: list[str] = []
    for steps, names in tree.items():
        for name in names:
            path = os.path.join(root, *steps, name)
            (found[steps] if has_image_suffix(name) or pictures.is_image_file(path) else strays).append(path)
    if (strays := [path for path in strays if path not in used]) and found:
        _log.warning(f"Left out {len(strays):,} file(s) that are not images: {listed(strays)}.")
    return dict(found)
