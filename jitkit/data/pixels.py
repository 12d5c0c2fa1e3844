"""Whether stored numbers are plainly images, with no model to tell."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jitkit.data.images import square_side
from jitkit.data.naming import pattern_of, words_of

_PIXEL_WORD = re.compile(r"(pixels?|pix|px|images?|imgs?)\d*")
_FEWEST = 16
_BRIGHT = 128


def names_pixels(name: str) -> bool:
    return any(map(_PIXEL_WORD.fullmatch, words_of(name)))


def is_picture(shape: Sequence[int]) -> bool:
    """Whether a sample is a square, grey or in colour, as a series seldom is."""
    *channels, height, width = [1, 1, *sorted(size for size in shape if size > 1)]
    return height == width >= 8 and math.prod(channels) in (1, 3)


def are_pixels(array: np.ndarray) -> bool:
    """Whether the samples have an image's shape, and hold bytes or bytes over 255. A few faulty ones do not count."""
    sides = sorted(size for size in array.shape[1:] if size > 1)
    count = math.prod(sides)
    if array.dtype.kind not in "buif" or not 1 < array.ndim <= 4 or count < _FEWEST or not len(array):
        return False
    if not (sides[-2] > 3 if sides[1:] else square_side(count) or square_side(count / 3) > 3):
        return False
    with np.errstate(all="ignore"):
        sample = array[:: max(len(array) // 64, 1)].reshape(-1, count).astype(np.float32)
        sample = np.nan_to_num(sample)
        brightest, lit = np.median(sample.max(1)), (sample > 0).mean()
        if count < 36 and len(sides) == 1 and lit > 0.75:  # So few numbers are features, unless on a background.
            return False
        if not np.median(sample.min(1)) >= 0 or not brightest <= 255:
            return array.dtype == np.uint16 and len(sides) > 1
        is_square = count == 784 or is_picture(array.shape[1:])
        if brightest > 1:
            bright = sample.max() >= _BRIGHT and lit > 0.03 and (is_square or (sample % 1 > 0).mean() < 0.01)
            return bool(bright or (array.dtype == np.uint8 and len(sides) > 1))
        between = sample[(sample > 0) & (sample < 1)] * 255
        return bool(is_square or (len(np.unique(between)) > 8 and np.abs(between - between.round()).mean() < 0.05))


def rows_are_pixels(names: Sequence[str], values: np.ndarray) -> bool:
    """Of a table's first rows of numbers, which may also hold labels and an index. Pixels are named alike."""
    patterns = list(map(pattern_of, names))
    [(usual, count)] = Counter(patterns).most_common(1) or [("", 0)]
    alike = values[:, [pattern == usual for pattern in patterns]]
    if names_pixels(usual) and count >= 4 and values.size and not 1 < np.median(alike.max(1)) <= 16:
        return True
    if count >= _FEWEST and len(names) - 3 * count in range(4):  # Named by colour, as in r0, g0 and b0.
        return any(are_pixels(values[:, start : start + 3 * count]) for start in range(len(names) - 3 * count + 1))
    ends = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1)) if usual == "0" else ((0, 0),)
    return any(are_pixels(alike[:, start : count - end]) for start, end in ends)
