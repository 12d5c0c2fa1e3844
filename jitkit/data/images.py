"""Images in an array, and how any image is brought to a model's size and colours."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from jitkit.data.settings import DataSettings
from jitkit.data.split import Images, ImageShape
from jitkit_converters.errors import JitkitError

_log = logging.getLogger(__name__)

LUMA = (0.299, 0.587, 0.114)
_OVERSHOOT = 0.25
"""How far past black and white float pixels may lie, as a share of white: bicubic resizing leaves them there."""
_DARK_MAX = 32


@dataclass(frozen=True, eq=False)
class ArrayImages(Images):
    """Images that stay in the array they came in, whatever its dtype and layout. Build one with `of`."""

    pixels: np.ndarray
    """A view as [N, C, H, W]."""
    shape: ImageShape
    pixel_max: float
    locator: Callable[[int], str]
    settings: DataSettings = field(default_factory=DataSettings)
    reread: Callable[[DataSettings], Images] | None = None
    in_memory: bool = True

    @classmethod
    def of(
        cls,
        array: np.ndarray,
        source: str = "the array",
        settings: DataSettings | None = None,
        locator: Callable[[int], str] | None = None,
    ) -> ArrayImages:
        """From flat rows, grey images, or images with channels first or last."""
        settings = settings or DataSettings()
        locator = locator or (lambda index: f"{source}, image {index}")
        if array.dtype.kind not in "buif":
            raise JitkitError(f"{source} holds {array.dtype} values where pixels should be. Pixels are numbers.")
        if array.size == 0:
            raise JitkitError(f"{source} is empty: it holds no images. Fill it or remove it.")
        pixels = _channels_first(_unflattened(array, source, settings), source, settings)
        if settings.transpose:
            pixels = pixels.swapaxes(2, 3)
        settings = with_recorded_white(settings, lambda: [pixels])
        white = _pixel_max(pixels, source, settings, locator)
        return cls(pixels, pixels.shape[1:], white, locator, settings, lambda new: cls.of(array, source, new, locator))

    def locate(self, row: int) -> str:
        return self.locator(row)

    def __len__(self) -> int:
        return len(self.pixels)

    def take(self, indices: Tensor, shape: ImageShape | None = None) -> Tensor:
        """As uint8 where bytes need no change, else as float32."""
        chosen, shape = self.pixels[indices.cpu().numpy()], shape or self.shape
        batch = torch.from_numpy(np.ascontiguousarray(chosen, None if chosen.dtype == np.uint8 else np.float32))
        is_row = self.shape[:2] == (1, 1) and self.shape[2] > 1
        batch = self._rows_as(batch, shape) if is_row else fitted(batch, shape, self.locate(0))
        # Last, so that an alpha channel is not inverted.
        return self.pixel_max - batch if self.settings.invert else batch

    def _rows_as(self, rows: Tensor, shape: ImageShape) -> Tensor:
        # Rows of unknown height and width can be folded, but resizing them would mix unrelated pixels.
        if shape[0] != 1 or math.prod(shape) != self.shape[2]:
            raise JitkitError(
                f"{self.locate(0)} is a row of {self.shape[2]} values, which does not fit the model's "
                f"{' x '.join(map(str, shape))}. Give the images' own size with --image-shape HEIGHT,WIDTH."
            )
        return rows.reshape(-1, *shape)


def fitted(batch: Tensor, shape: ImageShape, source: str) -> Tensor:
    """[N, C, H, W] images as [N, *shape]."""
    channels, height, width = shape
    if batch.shape[1] != channels:
        batch = _without_alpha_or_colour(batch, channels, source)
    if batch.shape[2:] != (height, width):
        batch = F.interpolate(batch.float(), (height, width), mode="bilinear", antialias=True)
    return batch.expand(-1, channels, -1, -1).contiguous()


def _without_alpha_or_colour(batch: Tensor, channels: int, source: str) -> Tensor:
    if channels not in (1, 3) or batch.shape[1] not in (1, 3, 4):
        raise JitkitError(
            f"{source} has {batch.shape[1]} channel(s) and the model takes {channels}; only grey and colour can be "
            "changed into each other. Check --input-shape and --channels."
        )
    if batch.shape[1] == 4:
        alpha = batch[:, 3:].float()
        batch = batch[:, :3] * (alpha / alpha.amax((2, 3), keepdim=True).clamp(min=1e-6))
    if batch.shape[1] == 3 and channels == 1:
        red, green, blue = batch.float().split(1, dim=1)
        # Written around green, so that a grey image stored as colour keeps its exact values.
        batch = green + LUMA[0] * (red - green) + LUMA[2] * (blue - green)
    return batch


def _unflattened(array: np.ndarray, source: str, settings: DataSettings) -> np.ndarray:
    if not 2 <= array.ndim <= 4:
        raise JitkitError(
            f"{source} has shape {list(array.shape)}, which is not a set of images. "
            "Store them as [N, pixels], [N, H, W], [N, H, W, C] or [N, C, H, W]."
        )
    values = math.prod(array.shape[1:])
    if settings.image_shape is not None:
        if math.prod(settings.image_shape) != values:
            raise JitkitError(
                f"{source} has {values} values for each image, but --image-shape makes "
                f"{math.prod(settings.image_shape)}. Give the size that is stored; jitkit resizes it for the model."
            )
        stored, given = ([size for size in sizes if size > 1] for sizes in (array.shape[1:], settings.image_shape))
        if len(stored) == len(given) and stored != given:
            raise JitkitError(
                f"{source} has images of shape {list(array.shape[1:])}, which --image-shape would scramble. "
                "Leave it out: it is for images that are stored as flat rows."
            )
        return array.reshape(len(array), *settings.image_shape)
    if array.ndim > 2:
        return array
    if side := square_side(values):
        return array.reshape(len(array), side, side)
    if (side := square_side(values / 3)) > 2:
        if settings.channels == "auto":
            raise JitkitError(
                f"{source} has rows of {values} values, which are colour images of {side} x {side}, but the order "
                "is not stored. Pass --channels last if each pixel's red, green and blue lie together, or "
                "--channels first if all red values come first."
            )
        return array.reshape(len(array), *((3, side, side) if settings.channels == "first" else (side, side, 3)))
    return array[:, None]


def square_side(count: float) -> int:
    """The side of a square of `count` pixels, or 0 if there is none."""
    side = math.isqrt(max(int(count), 0))
    return side if side * side == count else 0


def _channels_first(array: np.ndarray, source: str, settings: DataSettings) -> np.ndarray:
    if array.ndim == 3:
        return array[:, None]
    if settings.channels != "auto":
        return array if settings.channels == "first" else array.transpose(0, 3, 1, 2)
    first, middle, last = array.shape[1:]
    as_first, as_last = (first not in (1, 3), middle != last, first), (last not in (1, 3), first != middle, last)
    if as_first == as_last and first > 1:
        raise JitkitError(
            f"{source} has shape {list(array.shape)}, so its channels could come first or last. "
            "Pass --channels first or --channels last."
        )
    return array if as_first <= as_last else array.transpose(0, 3, 1, 2)


def with_recorded_white(settings: DataSettings, stored: Callable[[], list[np.ndarray]]) -> DataSettings:
    """With the white of a model's record, unless the `stored` pixels are plainly on another scale."""
    white = settings.recorded.get("pixel_max")
    if settings.pixel_max is not None or white is None:
        return settings
    arrays = stored()
    brightest, floats = max(float(each.max()) for each in arrays), arrays[0].dtype.kind == "f"
    if white <= 1:
        fits = brightest <= (_DARK_MAX if floats else 1)  # Normalised values are recorded with a white of 1.
    else:
        lower_scale = (floats and 0 < brightest < 1 + _OVERSHOOT < white and (arrays[0] % 1).any()) or (
            white > 255 and arrays[0].dtype == np.uint8
        )
        fits = brightest <= (1 + _OVERSHOOT) * white and not lower_scale
    if not fits:
        _log.warning(f"The model was trained with --pixel-max {white:g}, but these pixels are on a scale of their own.")
    return replace(settings, pixel_max=white) if fits else settings


def _pixel_max(pixels: np.ndarray, source: str, settings: DataSettings, locator: Callable[[int], str]) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        lowest, highest = pixels.min((1, 2, 3)).astype(np.float32), pixels.max((1, 2, 3)).astype(np.float32)
    if not (finite := np.isfinite(lowest) & np.isfinite(highest)).all():
        raise JitkitError(f"{locator(int(finite.argmin()))} has a pixel that is NaN or infinite. Correct or remove it.")
    if settings.pixel_max is not None:
        return float(settings.pixel_max)
    is_float = pixels.dtype.kind == "f"
    slack = _OVERSHOOT if is_float else 0.0
    if (np.median(highest) if is_float else highest.max()) <= 1 + slack and highest.max() > 0:
        pixel_max = 1.0
    else:
        pixel_max = 65535.0 if pixels.dtype == np.uint16 and highest.max() > 255 else 255.0
    if pixel_max > 1 and 0 < highest.max() <= _DARK_MAX and lowest.min() < 0:
        slack = 0.0  # Standardised values, not dark bytes.
    if (outside := (lowest < -slack * pixel_max) | (highest > (1 + slack) * pixel_max)).any():
        index = int(outside.argmax())
        raise JitkitError(
            f"{locator(index)} has pixels from {lowest[index]:g} to {highest[index]:g}, outside 0..{pixel_max:g}. "
            "Correct it, or give the value of white with --pixel-max. For values that are already normalised, "
            "pass --pixel-max 1 --normalize unit."
        )
    if pixel_max > 1 and 0 < highest.max() <= _DARK_MAX:
        _log.warning(
            f"The brightest pixel of {source} is {highest.max():g}, and white is taken to be 255. "
            f"If it is {highest.max():g}, pass --pixel-max {highest.max():g}."
        )
    return pixel_max


def unify_pixel_max(splits: Mapping[str, Images]) -> dict[str, Images]:
    """The splits of a data set, each with its `pixel_max`. Integers of one type share the highest: one may be dark."""
    rescaled = dict(splits)
    if len({images.pixel_max for images in splits.values()}) < 2:
        return rescaled
    arrays = {name: images for name, images in splits.items() if isinstance(images, ArrayImages)}
    for name, images in arrays.items():
        if images.pixels.dtype.kind in "ui":
            alike = (other.pixel_max for other in arrays.values() if other.pixels.dtype == images.pixels.dtype)
            rescaled[name] = replace(images, pixel_max=max(alike))
    taken = ", ".join(f"{images.pixel_max:g} in {name}" for name, images in rescaled.items())
    _log.warning(
        f"The splits differ in the range of their pixels, and white is taken to be {taken}. "
        "If that is wrong, store them on one scale and give its white with --pixel-max."
    )
    return rescaled
