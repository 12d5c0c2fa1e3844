"""Pooling."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints
from jitkit_converters.onnx.ops.registry import op
from jitkit_converters.onnx.ops.windows import AutoPad, Window, place

_MAX = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
_AVERAGE = {3: F.avg_pool1d, 4: F.avg_pool2d, 5: F.avg_pool3d}


def _torch_can_pad(window: Window) -> bool:
    return window.before == window.after and all(2 * p <= k for p, k in zip(window.before, window.kernel, strict=True))


@op("MaxPool", since=1)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints = None,
    num_results: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    window = place(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    values = x if x.is_floating_point() else x.float()
    native = num_results == 1 and x.ndim in _MAX
    if native and _torch_can_pad(window):
        y = _MAX[x.ndim](values, window.kernel, window.strides, window.before, window.dilations, bool(ceil_mode))
        return y if values is x else y.to(x.dtype)
    window = window.covering(x.shape[2:], ceil_mode)
    padded = window.pad(values, -math.inf)
    if native:
        return _MAX[x.ndim](padded, window.kernel, window.strides, 0, window.dilations).to(x.dtype)
    y, best = window.patches(padded).max(-1)
    positions = window.patches(window.pad(_positions(x, storage_order), -1))
    return y.to(x.dtype), positions.gather(-1, best.unsqueeze(-1)).squeeze(-1)


def _positions(x: Tensor, column_major: int) -> Tensor:
    positions = torch.arange(x.numel(), device=x.device)
    if not column_major:
        return positions.reshape(x.shape)
    return positions.reshape(*x.shape[:2], *reversed(x.shape[2:])).permute(0, 1, *range(x.ndim - 1, 1, -1))


def _means(padded: Tensor, window: Window) -> Tensor:
    fits_torch = padded.ndim in _AVERAGE and (padded.ndim < 5 or padded.itemsize > 2)
    if fits_torch and set(window.dilations) == {1}:
        return _AVERAGE[padded.ndim](padded, window.kernel, window.strides)
    return window.patches(padded).mean(-1)


def _has_one_meaning(attributes: dict[str, Any]) -> str | None:
    """`dilations` with both `ceil_mode` and `count_include_pad` needs `pads`"""
    # Without them, ONNX's reference counts what overhangs the input and onnxruntime does not.
    dilated = any(step > 1 for step in attributes.get("dilations", ()))
    disputed = (
        dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad") and "pads" not in attributes
    )
    return "dilations, ceil_mode and count_include_pad without pads, on which runtimes disagree" if disputed else None


@op("AveragePool", since=1, check=_has_one_meaning)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = place(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if x.ndim in (3, 4) and _torch_can_pad(window) and set(window.dilations) == {1}:
        pool = _AVERAGE[x.ndim]
        return pool(x, window.kernel, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    covering = window.covering(x.shape[2:], ceil_mode)
    counted = window.pad(x.new_ones(1, 1, *x.shape[2:]), 1 if count_include_pad else 0)
    overhang = [end - after for end, after in zip(covering.after, window.after, strict=True)]
    counted = window._replace(before=[0] * len(overhang), after=overhang).pad(counted)
    return _means(covering.pad(x), window) / _means(counted, window)


@op("LpPool", since=1)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = place(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad).covering(x.shape[2:], ceil_mode)
    return torch.linalg.vector_norm(window.patches(window.pad(x)), p, -1)


@op("GlobalAveragePool", since=1)
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@op("GlobalMaxPool", since=1)
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@op("GlobalLpPool", since=1)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x.abs()


@op("MaxUnpool", since=9, static=(2,))
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = place(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    sizes = [
        (x.shape[i + 2] - 1) * window.strides[i] + kernel - window.before[i] - window.after[i]
        for i, kernel in enumerate(kernel_shape)
    ]
    shape = list(output_shape or [*x.shape[:2], *sizes])
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)
