"""Image files, decoded as a viewer shows them: at once if they are few, else batch by batch."""

from __future__ import annotations

import functools
import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from jitkit.data.images import ArrayImages, fitted, with_recorded_white
from jitkit.data.settings import DataSettings
from jitkit.data.split import Images, ImageShape
from jitkit_converters.errors import JitkitError

_log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_PIXELS = 150_000_000
MEMORY_BYTES = 1 << 30
"""A split that decodes to more than this stays on disk."""

SUFFIXES = tuple(
    f".{suffix}"
    for suffixes in ("png apng jpg jpeg jpe jfif", "bmp dib gif tif tiff webp avif", "pbm pgm ppm pnm", "heic heif")
    for suffix in suffixes.split()
)
# Pillow knows more formats, some of which start other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_SAMPLE = 64
_DARK_INK = 64
_MOST_NAMED = 100
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""


def is_image_file(path: str) -> bool:
    try:
        with _opened(path):
            return True
    except JitkitError:
        return False


def read_image_files(paths: Sequence[str], source: str, settings: DataSettings) -> Images:
    return read_sound_files(paths, source, settings)[0]


def read_sound_files(paths: Sequence[str], source: str, settings: DataSettings) -> tuple[Images, list[int]]:
    """The images, and which of `paths` they are: all, unless `skip_damaged` leaves some out."""
    # The order is shuffled because a stride could fall in step with a pattern in the names.
    chosen = [paths[index] for index in sorted(np.random.default_rng(0).permutation(len(paths))[:_SAMPLE])]
    as_stored = functools.partial(_decode, settings=replace(settings, pixel_max=1.0), least_side=64)
    settings = with_recorded_white(settings, lambda: list(_each(as_stored, chosen, {})) or [np.zeros(1)])
    decode, damaged = functools.partial(_decode, settings=settings), dict[str, str]()
    sample = [(pixels.shape, pixels.nbytes) for pixels in _each(decode, chosen, damaged)]
    small = sum(size for _, size in sample) * len(paths) <= MEMORY_BYTES * len(chosen)
    fits = small if settings.stream is None else not settings.stream
    decoded = _in_memory(_each(decode, paths, damaged), settings) if fits else None
    sizes = {}
    if decoded is None:
        # Both ends are quick to read, and show most bad files. Once there is one, all are looked for.
        sizes = dict(_each(lambda path: (path, _size_of(path)), paths, damaged))
        if damaged or settings.skip_damaged:
            sample = list(_each(lambda path: ((len(decode(path, least_side=8)), *sizes[path]), 0), paths, damaged))
    kept = [index for index, path in enumerate(paths) if path not in damaged]
    report_damage([damaged[path] for path in paths if path in damaged], settings, bool(kept))
    sound = [paths[index] for index in kept]
    if decoded is None:
        shape = _most_common([shape for shape, _ in sample], settings)
        return FileImages(sound, source, shape, [sizes[path] for path in sound], settings), kept
    return _from_decoded(sound, source, settings, *decoded), kept


def _each(read: Callable[[str], T], paths: Sequence[str], damaged: dict[str, str]) -> Iterator[T]:
    for path in paths:
        if path not in damaged:
            try:
                yield read(path)
            except JitkitError as error:
                damaged[path] = str(error)


def report_damage(problems: list[str], settings: DataSettings, some_are_sound: bool) -> None:
    """Refuse these files together, or else say that they are left out."""
    if problems and not (settings.skip_damaged and some_are_sound):
        raise DamagedFilesError(problems, settings)
    if problems:
        _log.warning("\n".join([f"Left out {len(problems):,} damaged file(s):", *problems]))


class DamagedFilesError(JitkitError):
    def __init__(self, problems: list[str], settings: DataSettings) -> None:
        self.problems = problems
        more = [f"... and {len(problems) - _MOST_NAMED:,} more."] if problems[_MOST_NAMED:] else []
        advice = f"To leave out {'it' if len(problems) == 1 else f'all {len(problems):,}'}, pass --skip-damaged."
        advice = "Nothing would be left of a split without them." if settings.skip_damaged else advice
        super().__init__("\n".join([*problems[:_MOST_NAMED], *more, advice]))


_Stored = tuple[tuple[int, ...], np.dtype, int]


def _in_memory(decoded: Iterator[np.ndarray], settings: DataSettings) -> tuple[bytearray, list[_Stored]] | None:
    """One buffer, and each image's shape, dtype and offset. None if they turn out to be too large after all."""
    buffer = bytearray()
    layouts = []
    for pixels in decoded:
        layouts.append((pixels.shape, pixels.dtype, len(buffer)))
        buffer += pixels.tobytes()
        if settings.stream is None and len(buffer) > 2 * MEMORY_BYTES:
            return None
    return buffer, layouts


def _from_decoded(
    paths: Sequence[str], source: str, settings: DataSettings, buffer: bytearray, layouts: list[_Stored]
) -> Images:
    if len({layout[:2] for layout in layouts}) == 1:
        stacked = np.frombuffer(buffer, layouts[0][1]).reshape(-1, *layouts[0][0])
        as_decoded = replace(settings, pixel_max=settings.pixel_max or 255.0, channels="first", image_shape=None)
        images = ArrayImages.of(stacked, source, as_decoded, paths.__getitem__)
        return replace(images, settings=settings, reread=functools.partial(read_image_files, paths, source))
    decoded = [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in layouts]
    shapes = [pixels.shape for pixels in decoded]
    return FileImages(paths, source, _most_common(shapes, settings), [s[1:] for s in shapes], settings, decoded)


def _most_common(shapes: Sequence[tuple[int, ...]], settings: DataSettings) -> ImageShape:
    [((channels, height, width), _)] = Counter(shapes).most_common(1)
    return (channels, width, height) if settings.transpose else (channels, height, width)


class FileImages(Images):
    """Images of any sizes, each fitted by itself."""

    def __init__(
        self,
        paths: Sequence[str],
        source: str,
        shape: ImageShape,
        sizes: Sequence[tuple[int, ...]],
        settings: DataSettings,
        decoded: Sequence[np.ndarray] = (),
    ) -> None:
        self.paths, self.shape, self.settings, self.decoded = paths, shape, settings, decoded
        self.pixel_max = settings.pixel_max or 255.0
        self.in_memory = bool(decoded)
        self.reread = functools.partial(read_image_files, paths, source)
        self._sizes = torch.tensor(sizes).flip(1) if settings.transpose else torch.tensor(sizes)

    def sizes(self, indices: Tensor) -> Tensor:
        return self._sizes[indices.cpu()]

    def slow_at(self, shape: ImageShape) -> bool:
        return not self.settings.stream

    def __len__(self) -> int:
        return len(self.paths)

    def locate(self, row: int) -> str:
        return self.paths[row]

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        shape = shape or self.shape
        batch = torch.empty(len(indices), *shape)
        for position, index in enumerate(indices.tolist()):
            # A JPEG decodes several times faster at a fraction of its size; twice the target loses no detail.
            pixels = self.decoded[index] if self.decoded else self._decoded(index, 2 * max(shape[1:]))
            image = torch.tensor(pixels.swapaxes(1, 2) if self.settings.transpose else pixels)
            batch[position] = fitted(image[None], shape, self.paths[index])[0]
        return self.pixel_max - batch if self.settings.invert else batch

    def _decoded(self, index: int, least_side: int) -> np.ndarray:
        try:
            return _decode(self.paths[index], self.settings, least_side)
        except JitkitError as error:
            damaged = {self.paths[index]: str(error)}
            for _ in _each(functools.partial(_decode, settings=self.settings, least_side=8), self.paths, damaged):
                pass
            raise DamagedFilesError(list(damaged.values()), self.settings) from error


def _decode(path: str, settings: DataSettings, least_side: int | None = None) -> np.ndarray:
    """[1 or 3, H, W]: uint8, or float32 for deeper images. The scale is 0..255 or, with `pixel_max`, the stored one."""
    with _opened(path) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        upright = image.transpose(turn) if (turn := _turn_of(image)) is not None else image
        deep = image.mode.startswith(("I", "F"))
        pixels = _deep_grey(upright, image.format, settings) if deep else _grey_or_colour(upright)
    if pixels.dtype != np.uint8 and not _in_range(pixels, settings):
        raise JitkitError(
            f"{path} has pixels that are NaN, negative or beyond 16 bits. Remove it, or give the value of white "
            "with --pixel-max."
        )
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def stored_image(path: str) -> tuple[Image.Image, str | None]:
    """Upright, in the mode that it was stored in; and its format."""
    with _opened(path) as image:
        return image.copy() if (turn := _turn_of(image)) is None else image.transpose(turn), image.format


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. Pillow turns a TIFF file itself, and a viewer passes over a bad EXIF block."""
    with suppress(Exception):
        return None if image.format == "TIFF" else _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _size_of(path: str) -> tuple[int, int]:
    with _opened(path) as image:
        # Asking a PNG file for EXIF that is not in its header would decode it.
        turn = _turn_of(image) if image.format != "PNG" or "exif" in image.info else None
        sideways = turn in (_TURNS[5], _TURNS[6], _TURNS[7], _TURNS[8])
        size = (image.width, image.height) if sideways else (image.height, image.width)
        if not _ends_with(path, _ENDINGS.get(image.format or "", b"")):  # It may be cut short, as downloads are.
            image.draft(None, (8, 8))
            image.load()
        return size


def _ends_with(path: str, ending: bytes) -> bool:
    with open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 16, 0))
        return ending in file.read()


def _in_range(pixels: np.ndarray, settings: DataSettings) -> bool:
    return bool(np.isfinite(pixels).all() if settings.pixel_max else 0 <= pixels.min() <= pixels.max() <= 255)


def _deep_grey(image: Image.Image, format: str | None, settings: DataSettings) -> np.ndarray:
    pixels = np.asarray(image).astype(np.float32)
    if settings.pixel_max:
        return pixels
    if image.mode == "F":
        return pixels * 255 if pixels.max() <= 1 else pixels
    # Pillow stores any array of plain integers in 32 bits, so that depth says nothing about white.
    return pixels if image.mode == "I" and format == "TIFF" and pixels.max() <= 255 else pixels / 257


def _grey_or_colour(image: Image.Image) -> np.ndarray:
    has_palette = image.mode in ("P", "PA")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        pixels = _on_background(image.convert(f"{mode}A"))
    else:
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels[..., 0] if has_palette and (pixels == pixels[..., :1]).all() else pixels


def _on_background(image: Image.Image) -> np.ndarray:
    """Black shows through, except behind a drawing in dark ink, which would vanish on it."""
    colour, alpha = image.convert(image.mode[:-1]), np.asarray(image.getchannel("A"))
    dark_ink = alpha.min() < alpha.max() and np.asarray(colour)[alpha > 0].max() < _DARK_INK
    background = Image.new(colour.mode, image.size, "white" if dark_ink else "black")
    return np.asarray(Image.composite(colour, background, image))


@functools.cache
def _formats() -> list[str]:
    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS takes its place.
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # It warns of each bad EXIF block.
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file into memory, and then scrambles a grey TIFF that it has to rotate.
        with open(path, "rb") as file, Image.open(file, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise JitkitError(f"{path} claims more than {MAX_PIXELS:,} pixels. Shrink or remove it.") from error
    except UnidentifiedImageError as error:
        raise JitkitError(f"{path} is not an image that jitkit reads. Save it as PNG or JPEG, or remove it.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise JitkitError(f"{path} cannot be decoded ({error}). Replace or remove it.") from error
