"""What the three formats share: an image's annotation, and the search for the image that it is about."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TypeVar

from jitkit.data import folders
from jitkit.data.decoding import lines_of
from jitkit.data.folders import PathParts, Tree
from jitkit.data.naming import SPLITS, split_of, words_of
from jitkit.data.settings import DataSettings
from jitkit.data.stems import StemIndex, parts_of
from jitkit_converters.errors import JitkitError, printable

T = TypeVar("T")

MAX_CLASSES = 100_000
_PLAIN_WORDS = {"images", "image", "img", "imgs", "jpegimages"}
_MASK_FOLDER = re.compile("segmentation|mask|panoptic", re.IGNORECASE)


class Box(NamedTuple):
    corners: tuple[float, float, float, float]
    label: str | int
    crowd: bool = False


@dataclass(frozen=True)
class Annotation:
    image: PathParts
    file: str
    boxes: Sequence[Box] = ()
    size: tuple[float, float] | None = None
    """The width and height of the image, in the units of the boxes, where the file states them."""
    split: str | None = None


@dataclass(frozen=True)
class Annotations:
    images: Sequence[Annotation]
    classes: tuple[str, ...] | None = None
    """For labels that are numbers."""
    ids: tuple[int, ...] | None = None
    relative: bool = False
    """Whether the boxes are in shares of the image's width and height."""


@dataclass
class Folder:
    root: Path
    tree: Tree
    settings: DataSettings
    named: Path | None
    """The file or folder of annotations that the user named."""
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.images = [file for file in self.files("") if folders.has_image_suffix(file[-1])]
        self._stems = StemIndex(self.images)

    def files(self, *suffixes: str) -> list[PathParts]:
        return [(*steps, n) for steps, names in self.tree.items() for n in names if n.lower().endswith(suffixes)]

    def annotation_files(self, *suffixes: str) -> list[Path]:
        """In the whole folder, or in what was named."""
        if self.named is not None and self.named.is_file():
            return [self.named] if self.named.name.lower().endswith(suffixes) else []
        top = self if self.named is None else Folder(self.named, folders.walk(self.named), self.settings, None)
        return [top.root.joinpath(*file) for file in top.files(*suffixes)]

    def steps_of(self, path: Path) -> PathParts:
        top = self.root if path.is_relative_to(self.root) or self.named is None else self.named.parent
        return path.relative_to(top).parts

    def has_image(self, annotation: Path) -> bool:
        return bool(self._stems.find(annotation.stem))

    def image_for(self, name: str, annotation: Path) -> PathParts | None:
        """The image with the stem of `name`. Of several, the one whose path is most like the annotation's."""
        steps, written = self.steps_of(annotation), parts_of(name)
        near, split = {*parts_of(steps)[:-1], *written[:-1]}, split_of(*steps[:-1], *PureWindowsPath(name).parts[:-1])
        split = split or (split_of(*steps) if annotation.suffix.lower() == ".json" else None)

        def likeness(image: PathParts) -> tuple[int, ...]:
            is_mask = any(map(_MASK_FOLDER.search, image[:-1]))
            *places, own = parts_of(image)
            return not is_mask, split_of(*image[:-1]) == split, sum(map(near.__contains__, places)), own == written[-1]

        if len(found := self._stems.find(name, likeness)) > 1:
            first, second = (os.path.join(self.root, *each) for each in found[:2])
            raise JitkitError(f"{annotation} may be about {first} or {second}. Rename or remove one of them.")
        return found[0] if found else None

    def required_image(self, annotation: Path, *names: str) -> PathParts:
        for name in names:
            if image := self.image_for(name, annotation):
                return image
        wanted = printable(PureWindowsPath(names[0]).name)
        raise JitkitError(f"{annotation} is about an image called {wanted}, and {self.root} has none. Add it.")

    def each(self, read: Callable[[T], Annotation], items: Iterable[T]) -> Iterator[Annotation]:
        """What cannot be read joins `problems`."""
        for item in items:
            try:
                yield read(item)
            except JitkitError as error:
                self.problems.append(str(error))

    def text(self, path: Path) -> str:
        return "".join(lines_of(path, self.settings.encoding))

    def has_class_folders(self, classes: Sequence[str] | None = None) -> bool:
        """A classifier's data may come with boxes, which then are extras. Stated `classes` must name the folders."""
        kinds = {
            tuple(word for step in image[:-1] for word in _words(step) if word not in {*SPLITS, *_PLAIN_WORDS})
            for image in {(*each[:-1], "") for each in self.images}
            if not any(map(_MASK_FOLDER.search, image))
        }
        known = {word for name in classes or () for word in _words(name)}
        are_named = classes is None or all(kind and kind[-1] in known for kind in kinds)
        return self.named is None and len(kinds) > 1 and are_named


def _words(step: str) -> list[str]:
    return [re.sub(r"(?<=[a-z])20\d\d$", "", word) for word in words_of(step)]


def number(value: object, where: str) -> float:
    try:
        if math.isfinite(read := float(str(value).replace(",", "."))) and abs(read) < 1e9:
            return read
    except ValueError:
        pass
    raise JitkitError(f"{where} has {printable(value, 40)!r} where a box needs a number. Correct it.")
