"""Folders of images beside folders of their masks or their target images."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from jitkit.data import folders
from jitkit.data.masks import MASK, read_masks
from jitkit.data.naming import SPLITS, split_of, words_of
from jitkit.data.pictures import DamagedFilesError, read_image_files, read_sound_files
from jitkit.data.settings import DataSettings
from jitkit.data.split import IMAGE, Column, Images, Split
from jitkit.data.stems import StemIndex, parts_of, stem_of
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

TARGET = "target image"
"""The name of the column of images that a model is to make."""
_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "img", "inputs", "input"), IMAGE),
    **dict.fromkeys(("masks", "mask", "labels", "annotations"), MASK),
    **dict.fromkeys(("targets", "target"), TARGET),
}
_ENDING = re.compile(r"[ ._-](mask|seg|segmentation|label|gt|l|target|image|img|input)$")
_Files = dict[str, folders.PathParts]
"""Each file's folders, less those of its split and role, and its name."""


def read_image_pairs(root: Path, tree: folders.Tree, settings: DataSettings) -> dict[str, Split] | None:
    """None for a folder of another layout."""
    found, others = _by_role(root, tree)
    roles = {role for _, role in found}
    if IMAGE not in roles or len(roles) < 2 or settings.labels is not None or settings.labels_as == "names":
        return None
    role = MASK if MASK in roles else TARGET
    splits = {split: (files, found.get((split, role), {})) for (split, own), files in found.items() if own == IMAGE}
    partners = {split: _partners(*both) for split, both in splits.items()}
    if others and not any(partners.values()):
        return None  # Classes that happen to have these names.
    if len(roles) > 2:
        raise JitkitError(f"{root} has both masks and targets beside its images. Move one of the two elsewhere.")
    for split, both in splits.items():
        if not both[1] and split != "train" and any(partners.values()):
            _log.warning(f"Left out the {split} images, which have no {role}s. jitkit predict takes such images.")
        else:
            _check_paired(*both, partners[split], role, settings)
    others += [path for (split, _), files in found.items() if split not in splits for path in files]
    if others:
        _log.warning(f"Left out {len(others):,} image(s) that are part of no pair: {listed(others)}.")
    pairs = {split: each for split, each in partners.items() if each}
    sources = {split: os.path.commonpath([*each, *each.values()]) for split, each in pairs.items()}
    if role == MASK:
        masks = read_masks(root, [path for each in pairs.values() for path in each.values()], settings)
        pairs = {split: {a: b for a, b in each.items() if b in masks} for split, each in pairs.items()}
    read = {}
    for split, each in pairs.items():
        if not each:
            raise JitkitError(f"All masks in {sources[split]} are damaged. Replace them.")
        images, paths = _sound_images(each, sources[split], settings)
        if role == MASK:
            column, classes = masks.column(paths), masks.classes
            read[split] = _split(sources[split], images, {MASK: column}, column.sizes, classes)
            continue
        targets, kept = read_sound_files(paths, sources[split], settings)
        if len(kept) < len(paths):
            images = read_image_files([images.locate(row) for row in kept], sources[split], settings)
        read[split] = _split(sources[split], images, {TARGET: targets}, targets.sizes(torch.arange(len(kept))))
    return read


def _by_role(root: Path, tree: folders.Tree) -> tuple[dict[tuple[str, str], _Files], list[str]]:
    """The image files by split and role, and those that have no role."""
    found, others = defaultdict[tuple[str, str], _Files](dict), list[str]()
    for steps, names in tree.items():
        split, role, rest = split_of(*steps) or "train", None, []
        for step in steps:
            meant = [word for word in words_of(step) if word not in SPLITS]
            if len(meant) == 1 and meant[0] in _ROLES:
                role = _ROLES[meant[0]]
            elif meant:
                rest.append(step)
        for name in filter(folders.has_image_suffix, names):
            path = os.path.join(root, *steps, name)
            if role:
                found[split, role][path] = (*rest, name)
            else:
                others.append(path)
    return dict(found), others


def _partners(images: _Files, targets: _Files) -> dict[str, str]:
    """For each image that has one: the file of its stem, or else one whose stem differs by an ending such as _mask."""
    paths = defaultdict(list)
    for path, name in targets.items():
        paths[name].append(path)
    index = StemIndex(paths, lambda stem: [_ENDING.sub("", stem)])
    claimed = set(map(_unsuffixed, images.values()))
    owners: dict[str, str] = {}
    for image, name in images.items():
        found = [path for each in _candidates(name, index, claimed) for path in paths[each]]
        if len(found) > 1:
            raise _sharing_a_stem(found)
        if found and (owner := owners.setdefault(found[0], image)) != image:
            raise _sharing_a_stem([owner, image])
    return {image: target for target, image in owners.items()}


def _candidates(
    image: folders.PathParts, index: StemIndex[folders.PathParts], claimed: set[folders.PathParts]
) -> list[folders.PathParts]:
    """The targets in its folders that are spelled as it is, or else the alike ones that no image has `claimed` so."""
    place = parts_of(image)[:-1]
    # Without a suffix, the index would take the end of a stem such as 7.jpg for one.
    named = index.find((*image[:-1], _ENDING.sub("", stem_of(image)) + ".png"))
    alike = [each for each in named if parts_of(each)[:-1] == place]
    exact = [each for each in alike if _unsuffixed(each) == _unsuffixed(image)]
    return exact or [each for each in alike if _unsuffixed(each) not in claimed]


def _sharing_a_stem(paths: list[str]) -> JitkitError:
    return JitkitError(f"Files are paired by their stems, and {listed(sorted(paths))} share one. Keep one.")


def _unsuffixed(name: folders.PathParts) -> folders.PathParts:
    return *name[:-1], Path(name[-1]).stem


def _check_paired(images: _Files, targets: _Files, pairs: dict[str, str], role: str, settings: DataSettings) -> None:
    lone, spare = (
        [path for path in files if path not in used]
        for files, used in ((images, pairs), (targets, set(pairs.values())))
    )
    if not pairs:
        raise JitkitError(
            f"No image has a {role} of the same stem: there are {listed(lone)}, and {listed(spare) or f'no {role}s'}. "
            "Name them alike, as in images/7.jpg and masks/7.png. If the folders are classes, pass --labels-as names."
        )
    if lone and not settings.skip_damaged:
        raise DamagedFilesError([f"{path} has no {role} of the same stem." for path in lone], settings)
    if lone or spare:
        _log.warning(f"Left out {len(lone + spare):,} file(s) that have no partner: {listed(lone + spare)}.")


def _sound_images(pairs: dict[str, str], source: str, settings: DataSettings) -> tuple[Images, list[str]]:
    """With the partner of each."""
    images, kept = read_sound_files(list(pairs), source, settings)
    partners = list(pairs.values())
    return images, [partners[index] for index in kept]


def _split(
    source: str, images: Images, more: Mapping[str, Column], sizes: torch.Tensor, classes: tuple[str, ...] | None = None
) -> Split:
    rows, [(role, column)] = torch.arange(len(images)), more.items()
    own = images.sizes(rows)
    # Each of the four sides may have been rounded by a pixel.
    unlike = (own[:, 0] * sizes[:, 1] - own[:, 1] * sizes[:, 0]).abs() > own.maximum(sizes).sum(1)
    for row in unlike.nonzero()[:1, 0].tolist():
        first, second = ("{} x {}".format(*each[row].tolist()) for each in (own, sizes))
        turned = " One may be turned by its EXIF data." * own[row].flip(0).equal(sizes[row])
        raise JitkitError(
            f"{images.locate(row)} is {first} and its {role} {column.locate(row)} is {second}, so they do not show "
            f"the same area.{turned} Give both the same proportions."
        )
    return Split(source, None, torch.empty(len(rows), 0), rows, classes, {IMAGE: images, **more})
