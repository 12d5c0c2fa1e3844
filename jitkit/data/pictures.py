"""Image files, decoded as a viewer shows them: at once if they are few, else batch by batch."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from jitkit.data.images import ArrayImages, fitted
from jitkit.data.settings import DataSettings
from jitkit.data.split import Images, ImageShape
from jitkit_converters.errors import JitkitError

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
_SAMPLE = 64
_DARK_INK = 64


def is_image_file(path: str) -> bool:
    try:
        with _opened(path):
            return True
    except JitkitError:
        return False


def read_image_files(paths: Sequence[str], source: str, settings: DataSettings) -> Images:
    # The order is shuffled because a stride could fall in step with a pattern in the names.
    chosen = np.random.default_rng(0).permutation(len(paths))[:_SAMPLE]
    sample = [(pixels.shape, pixels.nbytes) for pixels in (_decode(paths[index], settings) for index in sorted(chosen))]
    small = np.mean([size for _, size in sample]) * len(paths) <= MEMORY_BYTES
    fits = small if settings.stream is None else not settings.stream
    if fits and (images := _in_memory(paths, source, settings)):
        return images
    for path in paths:
        with _opened(path):  # Headers are quick to read, and show most bad files before training starts.
            pass
    return FileImages(paths, _most_common([shape for shape, _ in sample], settings), settings)


def _in_memory(paths: Sequence[str], source: str, settings: DataSettings) -> Images | None:
    """None if the images turn out to be too large after all."""
    buffer = bytearray()
    layouts = []
    for path in paths:
        pixels = _decode(path, settings)
        layouts.append((pixels.shape, pixels.dtype, len(buffer)))
        buffer += pixels.tobytes()
        if settings.stream is None and len(buffer) > 2 * MEMORY_BYTES:
            return None
    if len({layout[:2] for layout in layouts}) == 1:
        stacked = np.frombuffer(buffer, pixels.dtype).reshape(-1, *pixels.shape)
        as_decoded = replace(settings, pixel_max=settings.pixel_max or 255.0, channels="first", image_shape=None)
        return ArrayImages.of(stacked, source, as_decoded, paths.__getitem__)
    decoded = [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in layouts]
    return FileImages(paths, _most_common([pixels.shape for pixels in decoded], settings), settings, decoded)


def _most_common(shapes: Sequence[tuple[int, ...]], settings: DataSettings) -> ImageShape:
    [((channels, height, width), _)] = Counter(shapes).most_common(1)
    return (channels, width, height) if settings.transpose else (channels, height, width)


class FileImages(Images):
    """Images of any sizes, each fitted by itself."""

    def __init__(
        self, paths: Sequence[str], shape: ImageShape, settings: DataSettings, decoded: Sequence[np.ndarray] = ()
    ) -> None:
        self.paths, self.shape, self.settings, self.decoded = paths, shape, settings, decoded
        self.pixel_max = settings.pixel_max or 255.0
        self.in_memory = bool(decoded)

    def __len__(self) -> int:
        return len(self.paths)

    def locate(self, row: int) -> str:
        return self.paths[row]

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        shape = shape or self.shape
        batch = torch.empty(len(indices), *shape)
        for position, index in enumerate(indices.tolist()):
            # A JPEG decodes several times faster at a fraction of its size; twice the target loses no detail.
            pixels = (
                self.decoded[index] if self.decoded else _decode(self.paths[index], self.settings, 2 * max(shape[1:]))
            )
            image = torch.tensor(pixels.swapaxes(1, 2) if self.settings.transpose else pixels)
            batch[position] = fitted(image[None], shape, self.paths[index])[0]
        return self.pixel_max - batch if self.settings.invert else batch


def _decode(path: str, settings: DataSettings, least_side: int | None = None) -> np.ndarray:
    """[1 or 3, H, W]: uint8, or float32 for deeper images. The scale is 0..255 or, with `pixel_max`, the stored one."""
    with _opened(path) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _deep_grey(image, settings) if image.mode.startswith(("I", "F")) else _grey_or_colour(image)
    if pixels.dtype != np.uint8 and not _in_range(pixels, settings):
        raise JitkitError(
            f"{path} has pixels that are NaN, negative or beyond 16 bits. Remove it, or give the value of white "
            "with --pixel-max."
        )
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _in_range(pixels: np.ndarray, settings: DataSettings) -> bool:
    return bool(np.isfinite(pixels).all() if settings.pixel_max else 0 <= pixels.min() <= pixels.max() <= 255)


def _deep_grey(image: Image.Image, settings: DataSettings) -> np.ndarray:
    pixels = np.asarray(image).astype(np.float32)
    if settings.pixel_max:
        return pixels
    if image.mode == "F":
        return pixels * 255 if pixels.max() <= 1 else pixels
    return pixels / 257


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
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise JitkitError(f"{path} claims more than {MAX_PIXELS:,} pixels. Shrink or remove it.") from error
    except UnidentifiedImageError as error:
        raise JitkitError(f"{path} is not an image that jitkit reads. Save it as PNG or JPEG, or remove it.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise JitkitError(f"{path} cannot be decoded ({error}). Replace or remove it.") from error
