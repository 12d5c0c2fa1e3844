"""Values that follow a formula, which training would never have left so exact."""

import numpy as np
import torch
from torch import Tensor

_LUMA = (0.299, 0.587, 0.114)
_PIXEL_STATISTICS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),  # CLIP
    ((0.4488, 0.4371, 0.4040), (1, 1, 1)),  # DIV2K
    ((0.4850, 0.4580, 0.4076), (1, 1, 1)),  # Caffe's ImageNet
)
_NORMALIZERS = np.array(
    [
        form
        for mean, std in np.array(_PIXEL_STATISTICS)
        for form in (mean, std, 1 / std, mean / std, 255 * mean, 255 * std, 1 / (255 * std))
        if np.ptp(form)
    ]
)
_ROUNDING = 1e-2
"""Generous enough for bfloat16."""
_SAMPLED = 64
_LONGEST_PERIOD = 32
_MOST_VALUES = 2**18


def formula_of(tensor: Tensor) -> str | None:
    """What a tensor is by its values alone, wherever it is used."""
    values = tensor.squeeze()
    if tensor.ndim > 2 and tensor.shape[1] == 1 and _is_difference_filter(tensor.flatten(1)):
        return "an edge or pre-emphasis filter"
    if values.ndim == 1:
        return _vector_formula(_array(values))
    if values.ndim == 0 or not values.numel():
        return None
    rows = values.flatten(1)
    if any(_is_trigonometric(each[::step]) for each in (rows, rows.T) for step in (1, 2)):
        return "a Fourier basis or another table of sines"
    if any(map(_is_filter_bank, (rows, rows.T))):
        return "a mel or other filter bank"
    if tensor.ndim > 2 and tensor.shape[1] == 1 and _is_one_filter(tensor.flatten(1)):
        return "one filter for all channels"
    if values.ndim == 3 and any(_is_coordinate_pair(values.movedim(axis, 0)) for axis in (0, 2)):
        return "a grid of coordinates"
    if _is_binary(rows):
        return "a mask or adjacency matrix"
    is_colour = rows.shape == (3, 3) and any(_is_luma(_array(each)) for each in (rows[0], rows[:, 0]))
    return "a colour conversion" if is_colour else None


def is_ramp(tensor: Tensor) -> bool:
    values = tensor.squeeze()
    if values.ndim != 1 or len(values) < 3:
        return False
    steps = np.diff(_array(values))
    return bool(steps[0] and np.abs(steps - steps[0]).max() <= _ROUNDING * abs(steps[0]))


def holds_bins(tensor: Tensor) -> bool:
    """Whether the values could be the centres of a distribution's bins, evenly spaced or not."""
    values = tensor.squeeze()
    return is_ramp(values) or (values.ndim == 1 and len(values) >= 8 and bool((np.diff(_array(values)) > 0).all()))


def is_meshgrid(tensor: Tensor) -> bool:
    """Whether the values are coordinates: few different ones, evenly spaced along two axes."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 4]
    if len(axes) != 2:
        return False
    values = _array(tensor)
    is_even = all(np.abs(np.diff(values, 2, axis)).max() <= _ROUNDING * np.ptp(values) for axis in axes)
    return is_even and 4 < len(np.unique(values)) <= sum(tensor.shape)


def is_typed_in(tensor: Tensor) -> bool:
    """Whether the values differ and have at most three decimals, as those of a configuration do."""
    values = _array(tensor.flatten()[:_MOST_VALUES])
    return bool(values.size and np.ptp(values) and (values.round(3).astype(np.float32) == values).all())


def has_random_signs(tensor: Tensor) -> bool:
    """Whether, as a scale, it is a layer's weight: a range is positive, and a change of direction repeats its size."""
    values = _array(tensor.flatten()[:_MOST_VALUES])
    return bool(min((values < 0).sum(), (values > 0).sum()) > len(values) / 8 and not is_typed_in(tensor))


def is_diagonal(tensor: Tensor, grouped: bool) -> bool:
    """Whether, as a layer's weight, it only scales and reorders the channels."""
    if grouped:
        return tensor.numel() == len(tensor)
    rows = tensor.squeeze()
    if rows.ndim != 2 or rows.shape[0] != rows.shape[1] or rows[0].count_nonzero() != 1:
        return False
    is_fresh = tensor.ndim == 2 and torch.equal(rows, torch.eye(len(rows)).to(rows))
    return not is_fresh and all(bool((rows.count_nonzero(axis) == 1).all()) for axis in (0, 1))


def is_regular(tensor: Tensor) -> bool:
    """Whether the values are round numbers or repeat, as grids, strides and prior boxes do."""
    values = _array(tensor.flatten()[:_MOST_VALUES])
    counts = np.unique(values, return_counts=True)[1]
    if len(counts) < 2:
        return bool(len(counts) and values[0] >= 0.2 and values[0] != 1)  # Layer scales start small, or at 1.
    if max(len(values), values.max()) >= 8 and ((np.round(2 * values) == 2 * values).all() or is_ramp(tensor)):
        return True
    # In 16 bits learned values are often equal too, but at no particular distance.
    chance = (counts * (counts - 1.0)).sum() / (len(values) * (len(values) - 1))
    lags = range(1, min(_LONGEST_PERIOD, len(values) // 2) + 1)
    return len(values) >= 6 and any((values[lag:] == values[:-lag]).mean() >= 0.35 + 0.65 * chance for lag in lags)


def _array(tensor: Tensor) -> np.ndarray:
    return np.nan_to_num((tensor.real if tensor.is_complex() else tensor).float().numpy()).astype(np.float64)


def _is_luma(values: np.ndarray) -> bool:
    return len(values) == 3 and any(np.abs(each - _LUMA).max() < 1e-3 for each in (values, values[::-1]))


def _vector_formula(values: np.ndarray) -> str | None:
    if _is_luma(values):
        return "a colour conversion"
    if len(values) == 3 and any(
        np.abs(np.abs(v) / _NORMALIZERS - 1).max(1).min() < 2e-3 for v in (values, values[::-1])
    ):
        return "the mean or deviation of a well-known image set"
    if len(values) < 4 or values.min() < -1e-6:
        return None
    if len(values) >= 8 and (values == np.arange(len(values))).all():
        return "a ramp"
    if _is_geometric(values) or (len(values) >= 8 and _is_geometric(values[::2])):  # Each may stand twice.
        return "a series of frequencies"
    is_peaked = len(values) >= 8 and values[len(values) // 2] > 2 * values[0] + 1e-3
    is_mirrored = is_peaked and any(np.abs(v - v[::-1]).max() < _ROUNDING * v.max() for v in (values, values[1:]))
    return "a window" if is_mirrored and len(np.unique(values)) > 3 else None


def _is_geometric(values: np.ndarray) -> bool:
    falling = values if values[0] > values[-1] else values[::-1]
    falls = falling[-1] > 0 and (np.diff(falling) < 0).all() and falling[0] > 50 * falling[-1]
    return bool(falls and abs(falling[0] * falling[2] / falling[1] ** 2 - 1) < _ROUNDING)


def _is_trigonometric(rows: Tensor) -> bool:
    """Whether each column is a sinusoid of its own frequency f, so that r[k-1] + r[k+1] = 2 cos(f) r[k].

    That holds under any window, and for cosines and sines alike. The first row is often scaled apart.
    """
    if min(rows.shape) < 4 or len(rows) < 5:
        return False
    # An odd step does not keep to the sines or the cosines, nor to the zeros, of an interleaved table.
    block = _array(rows[1 : 9 if len(rows) >= 20 else 5, :: rows.shape[1] // _SAMPLED | 1])
    middle, around = block[1:-1], block[:-2] + block[2:]
    energy = np.square(middle).sum(0)
    used = energy > 1e-4 * energy.max()
    if used.sum() < 3:
        return False
    factors = (middle * around).sum(0)[used] / energy[used]
    error = np.square(around[:, used] - factors * middle[:, used]).sum()
    return bool(error < _ROUNDING**2 * energy.sum() and np.ptp(factors) > 0.3 and np.abs(factors).max() < 2.05)


def _is_filter_bank(rows: Tensor) -> bool:
    """Whether each row is one band of positive values, and the bands follow each other."""
    if len(rows) < 3 or rows.numel() < 24 or rows.is_complex() or rows[0].min() < 0 or rows[0].min() > 0:
        return False
    values = _array(rows)
    inside = values > 1e-6 * values.max()
    inside = inside[inside.any(1)]
    if values.min() < 0 or len(inside) < 3 or inside.mean() > 0.6 or inside.sum(1).max() < 2:
        return False
    first, last = inside.argmax(1), inside.shape[1] - inside[:, ::-1].argmax(1)
    in_order = all((np.diff(edge) >= 0).all() and edge[-1] > edge[0] for edge in (first, last))
    return bool(in_order and (last - first == inside.sum(1)).all())


def _is_difference_filter(rows: Tensor) -> bool:
    return is_typed_in(rows) and bool((rows.sum(1).abs() <= 0.05 * rows.abs().sum(1)).all())


def _is_coordinate_pair(planes: Tensor) -> bool:
    """Whether one plane varies only by row and the other only by column, evenly or not."""
    if len(planes) != 2 or min(planes.shape[1:]) <= 4:
        return False
    constant = [(bool((plane == plane[:1]).all()), bool((plane == plane[:, :1]).all())) for plane in planes]
    return sorted(constant) == [(False, True), (True, False)]


def _is_binary(rows: Tensor) -> bool:
    """An identity is not counted, since layers start as one."""
    if min(rows.shape) <= 4 or not all(((part == 0) | (part == 1)).all() for part in (rows[0], rows)):
        return False
    return max(rows.shape) < int(rows.count_nonzero()) < rows.numel()


def _is_one_filter(rows: Tensor) -> bool:
    """As for blurring before a stride, or for bilinear upsampling."""
    varied = len(rows) > 1 and torch.equal(rows[0], rows[1]) and rows[0].count_nonzero() > 2
    return bool(varied and (rows[0] != rows[0, 0]).any() and (rows == rows[0]).all())
