"""The splits and classes that the names of folders and files give to images."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from jitkit.data.folders import PathParts, Tree
from jitkit.data.labels import plain_spelling
from jitkit.data.naming import SPLITS, split_of, words_of
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

Folders = Mapping[PathParts, Sequence[str]]
"""The paths of the images in each folder."""
Labelled = dict[str, dict[str, str]]
"""For each split, the label of each path."""

_CONTAINER = re.compile(r"(all |jpe?g ?|png ?)?(images?|imgs?|pics|pictures|photos|files|data(set)?)")
_UNSORTED = re.compile(r"unknown|unlabell?ed|unsorted|all|(no )?class|none|misc")
_PART = re.compile(
    r"(.* )?(part|batch|fold|shard|chunk|split|set|subset|vol|volume|dis[ck]|images?|imgs?) ?(\d+| [a-z])( of \d+)?"
)
_RENDITION = re.compile(
    r"(colou?r(ed)?|gr[ae]y( ?scale)?|rgb|depth|segmented|masks?|labels?|annotations?|ground ?truth|gt|originals?|raw"
    r"|augmented|resized|cropped|(pre)?processed|thumb(nail)?s?|inputs?|targets?|[hl]r|(high|low) ?res|jpe?g|png)"
    r"( images?)?|\d+ ?x ?\d+|\d+ ?px"
)
_NUMBERED_NAME = re.compile(r"([^\W\d_](?:\D*[^\W\d_])?)[ ._-]*\(?\d+\)?")
_CAMERA_NAME = re.compile(r"img|image|im|dsc[nf]?|pxl|p|pic|photo|frame|scan|screenshot|file|sample|untitled|copy")
_WAYS = (
    "Put them in a folder for each class, as in cat/1.png and dog/2.png, and pass the folder above those; or name a "
    "table of file names and labels with --labels FILE. For unlabelled images, use jitkit predict."
)


class ClassFolders:
    def __init__(self, root: Path, tree: Tree, images: Folders, literally: bool) -> None:
        """`literally`, every folder in the place of a class is one."""
        self.root, self.tree, self.images, self.literally = root, tree, images, literally
        self.sources: dict[str, str] = {}
        self.by_file_names = False

    def read(self) -> Labelled:
        top = _below_wrappers(self.images, (), stop_at_split=True)
        splits = self._split_folders(top)
        labelled = {} if splits else self._splits_in_classes(top)
        if not labelled:
            for folder, split in sorted((splits or {top: "train"}).items(), key=lambda item: item[1] != "train"):
                self.sources[split] = str(self.root.joinpath(*folder))
                if labels := self._labels(folder, set(labelled.get("train", {}).values())):
                    labelled[split] = labels
                elif split == "train" or "train" not in splits.values():
                    raise JitkitError(f"The images in {self.sources[split]} have no labels. {_WAYS}")
        return labelled if self.literally else _spelled_alike(labelled)

    def _children(self, parent: PathParts) -> list[PathParts]:
        return [steps for steps in self.tree if steps and steps[:-1] == parent]

    def _split_folders(self, top: PathParts) -> dict[PathParts, str]:
        """A class may be called "train" too, but it holds images and has no "test" beside it."""
        children = self._children(top)
        named = {steps: split for steps in children if (split := split_of(steps[-1]))}
        plain = {steps: split for steps, split in named.items() if _is_split(steps[-1])}
        holds_classes = any(steps[:-1] in named or steps[:-2] in named for steps in self.images)
        filled = {steps[: len(top) + 1] for steps in self.images if len(steps) > len(top)}
        all_named = filled <= named.keys() and (len(filled) > 1 or bool(plain))
        if not (holds_classes or all_named or (len(set(plain.values())) > 1 and not self.literally)):
            return {}
        # Where a split has several candidates, as in test and test_extra, the plain name wins.
        exact = {split for steps, split in named.items() if steps[-1].lower() in SPLITS}
        chosen = {steps: split for steps, split in named.items() if split not in exact or steps[-1].lower() in SPLITS}
        if len(set(chosen.values())) < len(chosen):
            names = listed([steps[-1] for steps in chosen], most=6)
            raise JitkitError(f"{self.root} has several folders for one split among {names}. Merge or rename them.")
        return chosen

    def _splits_in_classes(self, top: PathParts) -> Labelled:
        """As in cat/train and cat/test."""
        depth, labelled = len(top), defaultdict[str, dict[str, str]](dict)
        split = {steps: split_of(steps[depth + 1]) for steps in self.images if len(steps) > depth + 1}
        if not any(_is_split(steps[depth + 1]) for steps in split):
            return {}
        classes = {steps[depth] for steps in self.images if len(steps) > depth}
        with_splits = {steps[depth] for steps, name in split.items() if name}
        if with_splits != classes and len(with_splits) < 2:
            return {}
        self._refuse_other_folders(top, sorted(classes))
        if without := sorted(classes - with_splits):
            raise JitkitError(
                f"In {self.root.joinpath(*top)}, some classes have folders for the splits, but not {listed(without)}. "
                "Arrange them all alike."
            )
        if len({steps[depth + 2] for steps in split if len(steps) > depth + 2}) > 1 and not self.literally:
            raise self._unsure(top, sorted(classes), "data sets, each with its own splits and classes")
        for steps, name in split.items():
            if name:
                labelled[name] |= dict.fromkeys(self.images[steps], steps[depth])
        return dict(labelled)

    def _labels(self, folder: PathParts, trained: Collection[str]) -> dict[str, str]:
        """Of one split. `trained` has the training split's classes, if this is another."""
        inside = {steps: paths for steps, paths in self.images.items() if steps[: len(folder)] == folder}
        if not inside:
            raise JitkitError(f"{self.root.joinpath(*folder)} is empty: it holds no images. Fill it or remove it.")
        top = _below_wrappers(inside, folder, stop_at_split=False)
        depth = len(top)
        names = list(dict.fromkeys(steps[depth] for steps in inside if len(steps) > depth))
        if not names or (not self.literally and _hold_no_class(names, trained)):
            if len(names) > 1 and all(len(steps) > depth + 1 for steps in inside):
                return {p: label for name in names for p, label in self._labels((*top, name), trained).items()}
            return self._named_by_files([path for paths in inside.values() for path in paths], trained)
        self._refuse_other_folders(top, names)
        below = [
            {steps[depth + 1] for steps in inside if steps[depth:][:1] == (n,) and steps[depth + 1 :]} for n in names
        ]
        shared = [name for name in set.intersection(*below) if not _is_no_class(name)]
        if len(names) > 1 and len(shared) > 1 and not self.literally and not set(names) <= set(trained):
            raise self._unsure(top, names, f"versions of one data set: each holds {listed(sorted(shared))}")
        if empty := [steps[-1] for steps in self._children(top) if steps[-1] not in names]:
            _log.warning(f"{self.root.joinpath(*folder)} has no images for the class(es) {listed(empty)}.")
        return {path: steps[depth] for steps, paths in inside.items() if len(steps) > depth for path in paths}

    def _named_by_files(self, paths: Sequence[str], trained: Collection[str]) -> dict[str, str]:
        """As in cat.0.jpg or great_dane_12.jpg."""
        matches = {path: _NUMBERED_NAME.fullmatch(os.path.splitext(os.path.basename(path))[0]) for path in paths}
        labels = {path: match[1] for path, match in matches.items() if match}
        names = set(map(plain_spelling, labels.values()))
        if trained:
            return labels if names and names <= set(map(plain_spelling, trained)) else {}
        generic = any(_CAMERA_NAME.fullmatch(name) for name in names) or any(map(_is_no_class, names))
        if generic or all(map(split_of, names)) or len(labels) < 0.9 * len(paths) or not 2 <= len(names) < len(labels):
            return {}
        self.by_file_names = True
        return labels

    def _refuse_other_folders(self, top: PathParts, names: Sequence[str]) -> None:
        words = [_words(name) for name in names]
        if self.literally or len(names) < 2:
            return
        if all(map(_PART.fullmatch, words)):
            raise self._unsure(top, names, "parts of one data set")
        if all(map(_RENDITION.fullmatch, words)) or any(re.fullmatch("(jpeg ?)?images|imgs?", each) for each in words):
            raise self._unsure(top, names, "versions or parts of one data set")

    def _unsure(self, top: PathParts, names: Sequence[str], what: str) -> JitkitError:
        return JitkitError(
            f"The folders {listed(names)} in {self.root.joinpath(*top)} do not look like classes, but like {what}. "
            "Pass one of them, or a table of labels with --labels FILE. If they are classes, pass --labels-as names."
        )


def _is_split(folder: str) -> bool:
    return folder.lower().rstrip("0123456789_- ") in SPLITS


def _words(name: str) -> str:
    return " ".join(words_of(name))


def _is_no_class(name: str) -> bool:
    return any(p.fullmatch(_words(name)) for p in (_CONTAINER, _PART)) or bool(re.fullmatch(r"(19|20)\d\d", name))


def _hold_no_class(names: Sequence[str], trained: Collection[str]) -> bool:
    """Whether these folders only store images: as parts, or as the lone folder that ImageFolder needs."""
    known = set(map(plain_spelling, trained))
    if len(names) > 1:
        return all(_PART.fullmatch(_words(name)) and plain_spelling(name) not in known for name in names)
    if known:
        return plain_spelling(names[0]) not in known and not names[0].isdecimal()
    return any(p.fullmatch(_words(names[0])) for p in (_CONTAINER, _UNSORTED, _PART)) or _is_split(names[0])


def _below_wrappers(folders: Collection[PathParts], top: PathParts, stop_at_split: bool) -> PathParts:
    """Where `folders` part ways, below the single folders that unpackers add."""
    while len(below := {steps[: len(top) + 1] for steps in folders if len(steps) > len(top)}) == 1:
        [only] = below
        if only in folders or (stop_at_split and only[-1].lower() in SPLITS):
            break
        top = only
    return top


def _spelled_alike(labelled: Labelled) -> Labelled:
    """Cat and cat become one class, under the commoner spelling."""
    counts, usual = Counter(label for labels in labelled.values() for label in labels.values()), dict[str, str]()
    spelling = {name: usual.setdefault(plain_spelling(name), name) for name, _ in counts.most_common()}
    if merged := [f"{name} as {kept}" for name, kept in spelling.items() if name != kept]:
        _log.warning(f"Read the class(es) {listed(merged)}. To keep them apart, pass --labels-as names.")
    return {split: {path: spelling[name] for path, name in labels.items()} for split, labels in labelled.items()}
