"""The folder into which `predict` writes a picture for each input."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Image

from jitkit.core.atomic import staged
from jitkit_converters.errors import JitkitError

_NAME_BYTES = 200
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*\ud800-\udfff]')


class PictureFolder:
    """Each picture has the stem of its input, and a number where that name is an input's or another picture's."""

    def __init__(self, folder: str | os.PathLike[str], inputs: Sequence[str]) -> None:
        self.folder = Path(folder).expanduser()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JitkitError(f"Cannot make the folder {folder}: {error.strerror}. Name another one.") from error
        self._spared, self._taken = {_identity(name) for name in inputs} - {None}, set[str]()
        stems = [_stem(name) for name in inputs]
        own = [self._claim(stem) for stem in stems]
        numbers = {stem: itertools.count(2) for stem in stems}
        self.paths = [
            path or next(filter(None, (self._claim(f"{stem}-{number}") for number in numbers[stem])))
            for path, stem in zip(own, stems, strict=True)
        ]

    def write(self, position: int, picture: Image) -> str:
        with staged(self.paths[position], sweep=not position) as file:
            picture.save(file, "PNG")
        return str(self.paths[position])

    def _claim(self, stem: str) -> Path | None:
        path = self.folder / f"{stem}.png"
        if stem.casefold() in self._taken or _identity(path) in self._spared:
            return None
        self._taken.add(stem.casefold())
        return path


def _identity(path: str | Path) -> tuple[int, int] | None:
    return ((status := os.stat(path)).st_dev, status.st_ino) if os.path.exists(path) else None


def _stem(source: str) -> str:
    """Of a file, or of a place in one, such as "x.npz, image 3"."""
    name = Path(source).stem if os.path.isfile(source) else re.sub(r"\W+", "-", Path(source).name).strip("-")
    return _UNSAFE.sub("_", name).encode()[-_NAME_BYTES:].decode(errors="ignore").lstrip(".") or "image"
