"""Finding the image that a mask, an annotation or a table's row is about, by its stem."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from jitkit.data.folders import PathParts, has_image_suffix
from jitkit.data.labels import text_of

T = TypeVar("T", str, PathParts)


def parts_of(path: str | PathParts) -> PathParts:
    """Of a path from any system, alike in any letter case and Unicode form."""
    folded = text_of(path if isinstance(path, str) else "/".join(path)).casefold()
    return tuple(part for part in re.split(r"[\\/]", folded) if part not in ("", ".", "..")) or ("",)


def stem_of(path: str | PathParts) -> str:
    name = parts_of(path)[-1]
    return name.rpartition(".")[0] if has_image_suffix(name) else name


class StemIndex(Generic[T]):
    def __init__(self, images: Iterable[T], aliases: Callable[[str], Iterable[str]] = lambda stem: ()) -> None:
        """`aliases` gives the other stems by which an image may be called."""
        self._images: dict[PathParts, list[T]] = defaultdict(list)
        for image in images:
            folder: PathParts = parts_of(image)[-2:-1]
            own: str = stem_of(image)
            for stem in {own, *aliases(own)}:
                for key in {(stem,), (*folder, stem)}:  # A thousand folders may each have a 0.jpg.
                    self._images[key].append(image)

    def find(self, name: str | PathParts, fit: Callable[[T], Any] | None = None) -> list[T]:
        """The images with the stem of `name`, in its last folder if any is. Of those, all that `fit` best."""
        *folder, whole = parts_of(name)[-2:]
        # A converted image may keep its old suffix, as in 7.png.jpg.
        keys = [key for stem in (stem_of(whole), whole) for key in ((*folder, stem), (stem,))]
        found = next(filter(None, map(self._images.get, keys)), [])
        if fit is None or len(found) < 2:
            return found
        fits = list(map(fit, found))
        best = max(fits)
        return [image for image, each in zip(found, fits, strict=True) if each == best]
