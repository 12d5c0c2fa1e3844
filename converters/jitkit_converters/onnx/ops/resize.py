"""Resize and its forerunner Upsample: torch's kernels where they agree with ONNX, and one axis at a time elsewhere."""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Floats, Ints
from jitkit_converters.onnx.ops.registry import op
from jitkit_converters.onnx.ops.shapes import along

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

_TORCH_MODES = {("linear", 3): "linear", ("linear", 4): "bilinear", ("linear", 5): "trilinear", ("cubic", 4): "bicubic"}
_HALF = 0.5 + 1e-6  # A position that rounding errors moved off a tie still counts as one.
_REPEATS_EACH_PIXEL = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((name, rounding) for name in ("half_pixel", "pytorch_half_pixel") for rounding in get_args(Rounding)[:2]),
}


class _Axis(NamedTuple):
    axis: int
    size: int
    length: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    def sources(self, coordinates: Coordinates, dtype: torch.dtype) -> Tensor:
        """Where in the input each output lies."""
        steps, last = torch.arange(self.length, dtype=dtype), self.size - 1
        if coordinates == "asymmetric":
            return steps / self.scale
        if coordinates == "tf_half_pixel_for_nn":
            return (steps + 0.5) / self.scale
        if coordinates == "tf_crop_and_resize":
            if self.length == 1:
                return steps + (self.start + self.end) * last / 2
            return self.start * last + steps * (self.end - self.start) * last / (self.length - 1)
        if self.length == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
            return steps
        if coordinates == "align_corners":
            return steps * last / (self.length - 1)
        if coordinates == "half_pixel_symmetric":
            scale = torch.tensor(self.scale, dtype=dtype)
            shift = self.size / 2 * (1 - self.length / (scale * self.size))
            return (shift + (steps.double() + 0.5) / scale - 0.5).to(dtype)
        return (steps + 0.5) / self.scale - 0.5


def _changed_axes(x: Tensor, roi: Floats, scales: Floats, sizes: Ints, axes: Ints, policy: Policy) -> list[_Axis]:
    chosen = [axis % x.ndim for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in chosen]
    if sizes:
        scales = [1.0 if new == size else new / size for new, size in zip(sizes, old, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(old)
            sizes = [int(scales[0] * size + 0.5) for size in old]
    elif scales:
        sizes = [_scaled(size, scale) for size, scale in zip(old, scales, strict=True)]
    else:
        raise ValueError("neither scales nor sizes are given")
    roi = roi or [0.0] * len(old) + [1.0] * len(old)
    every = map(_Axis, chosen, old, sizes, scales, roi[: len(old)], roi[len(old) :])
    return [axis for axis in every if (axis.scale, axis.start, axis.end) != (1, 0, 1)]


def _scaled(size: int, scale: float) -> int:
    # In float32, as onnxruntime has it: 10 * 0.7 is then 7, and not just below.
    return size * int(scale) if scale == int(scale) else int(np.float32(scale) * np.float32(int(size)))


def _nearest(x: Tensor, axis: _Axis, coordinates: Coordinates, rounding: Rounding) -> Tensor:
    # In float32, so that a position on the border of two pixels falls to the same side as in onnxruntime.
    sources = axis.sources(coordinates, torch.float32)
    sources = sources.double() + {"round_prefer_floor": -_HALF, "round_prefer_ceil": _HALF}.get(rounding, 0)
    index = sources.ceil() if rounding in ("round_prefer_floor", "ceil") else sources.floor()
    return x.index_select(axis.axis, index.long().clamp(0, axis.size - 1).to(x.device))


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance <= 1, near, far * (distance < 2))


def _filtered(
    x: Tensor, axis: _Axis, coordinates: Coordinates, cubic_a: float | None, antialias: int, exclude_outside: int
) -> Tensor:
    sources = axis.sources(coordinates, torch.float64)[:, None]
    squeeze = min(axis.scale, 1.0) if antialias else 1.0
    reach = math.ceil((1 if cubic_a is None else 2) / squeeze)
    taps = sources.floor().long() + torch.arange(1 - reach, reach + 1)
    distance = (taps - sources).abs() * squeeze
    weights = (1 - distance).clamp(min=0) if cubic_a is None else _cubic(distance, cubic_a)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < axis.size))
    total = weights.sum(1, keepdim=True)
    weights = (weights / total.masked_fill(total == 0, 1)).to(x)
    terms = (
        x.index_select(axis.axis, tap) * along(weight, axis.axis, x.ndim)
        for tap, weight in zip(taps.clamp(0, axis.size - 1).to(x.device).unbind(1), weights.unbind(1), strict=True)
    )
    return sum(terms, next(terms))


def _torch_arguments(x: Tensor, axes: list[_Axis], mode: str, coordinates: str, rounding: str) -> dict[str, Any] | None:
    """What to give `F.interpolate` for the same result, if anything does."""
    if not x.is_floating_point() or not 3 <= x.ndim <= 5 or any(axis.axis < 2 or axis.length <= 1 for axis in axes):
        return None
    if mode == "nearest":
        whole = all(axis.scale == int(axis.scale) and axis.length == axis.size * int(axis.scale) for axis in axes)
        # torch multiplies by the rounded inverse of the factor, which is exact for small ones.
        small = all(axis.scale <= 32 for axis in axes)
        return {"mode": "nearest"} if whole and small and (coordinates, rounding) in _REPEATS_EACH_PIXEL else None
    fits = all(abs(axis.size * axis.scale - axis.length) < 1e-9 for axis in axes)
    centred = fits and coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    if (mode, x.ndim) in _TORCH_MODES and (centred or coordinates == "align_corners"):
        return {"mode": _TORCH_MODES[mode, x.ndim], "align_corners": not centred}
    return None


def _needs_a_filter(attributes: dict[str, Any]) -> str | None:
    """`antialias` only with linear and cubic"""
    unfiltered = attributes.get("antialias") and attributes.get("mode", "nearest") == "nearest"
    return "antialias with mode=nearest" if unfiltered else None


@op("Resize", since=11, static=(1, 2, 3), check=_needs_a_filter)
def resize(
    x: Tensor,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    coordinates = coordinate_transformation_mode
    crops = coordinates == "tf_crop_and_resize"
    changed = _changed_axes(x, roi if crops else None, scales, sizes, axes, keep_aspect_ratio_policy)
    # As in onnxruntime, scales too close to 1 to change the shape change nothing. With `antialias`, it goes by axis.
    resized = [axis for axis in changed if crops or axis.length != axis.size]
    if not resized:
        return x
    changed = resized if antialias else changed
    plain = not antialias and (mode != "cubic" or (cubic_coeff_a == -0.75 and not exclude_outside))
    if plain and (arguments := _torch_arguments(x, changed, mode, coordinates, nearest_mode)):
        lengths = {axis.axis: axis.length for axis in changed}
        return F.interpolate(x, [lengths.get(i, x.shape[i]) for i in range(2, x.ndim)], **arguments)
    y = x if mode == "nearest" or x.is_floating_point() else x.double()
    for axis in changed:
        if mode == "nearest":
            y = _nearest(y, axis, coordinates, nearest_mode)
        else:
            y = _filtered(y, axis, coordinates, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
    for axis in changed if crops else ():
        sources = axis.sources(coordinates, torch.float32)
        outside = ((sources < 0) | (sources > axis.size - 1)).to(y.device)
        y = y.masked_fill(along(outside, axis.axis, y.ndim), extrapolation_value)
    if y.dtype == x.dtype:
        return y
    return y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)


OldMode = Literal["nearest", "linear", "bilinear"]


@op("Resize", since=10, static=(1,))
@op("Upsample", since=9, static=(1,))
def upsample(x: Tensor, scales: list[float], *, mode: OldMode = "nearest") -> Tensor:
    if mode != "nearest":
        return resize(x, None, scales, mode="linear", coordinate_transformation_mode="asymmetric")
    # These opsets do not say how to round. onnxruntime rounds down where it enlarges, and up where it shrinks.
    if min(scales) >= 1:
        return resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    for axis in _changed_axes(x, None, scales, None, None, "stretch"):
        x = _nearest(x, axis, "asymmetric", "ceil" if axis.scale < 1 else "floor")
    return x


@op("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, scales: list[float], mode: OldMode = "nearest") -> Tensor:
    return upsample(x, scales, mode=mode)


@op("Upsample", since=1)
def upsample_image(x: Tensor, *, height_scale: float, width_scale: float, mode: OldMode = "nearest") -> Tensor:
    return upsample(x, [1.0, 1.0, height_scale, width_scale], mode=mode)
