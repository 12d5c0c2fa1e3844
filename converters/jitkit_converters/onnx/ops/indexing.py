"""Slices, gathers and scatters."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints, listed, only
from jitkit_converters.onnx.ops.registry import op
from jitkit_converters.onnx.ops.shapes import along

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_TO_THE_END = 2**62


def _from_start(indices: Tensor, size: int) -> Tensor:
    # Not a remainder: an index that is out of range has to stay an error.
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def _positions(x: Tensor, axis: int, rank: int) -> Tensor:
    return along(torch.arange(x.shape[axis], device=x.device), axis, rank)


def backward_end(end: int) -> int:
    """Where a negative step stops. onnxruntime reads the largest integers as "all the way", in either direction."""
    return -_TO_THE_END if isinstance(end, int) and end in (2**31 - 1, 2**63 - 1) else end


def _in_range(bound: int) -> int:
    # A symbolic size is left alone: torch 2.11 cannot prove that the maximum equals it.
    return max(bound, -_TO_THE_END) if isinstance(bound, int) else bound


@op("Slice", since=10, static=(1, 2, 3, 4))
def slice_of(x: Tensor, starts: list[int], ends: list[int], axes: Ints = None, steps: Ints = None) -> Tensor:
    starts = listed(starts)
    chosen, strides = listed(axes) or range(len(starts)), listed(steps) or [1] * len(starts)
    for axis, start, end, step in zip(chosen, starts, listed(ends), strides, strict=True):
        if step < 0:
            size, end = x.shape[axis], backward_end(end)
            start = min(max(start + size if start < 0 else start, 0), size - 1)
            end = min(max(end + size if end < 0 else end, -1), size - 1)
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        unbounded = isinstance(end, int) and end >= _TO_THE_END
        part = slice(_in_range(start), None if unbounded else _in_range(end), min(step, 2**31))
        x = x[(slice(None),) * (axis + x.ndim if axis < 0 else axis) + (part,)]
    return x


@op("Slice", since=1)
def slice_by_attribute(x: Tensor, *, starts: list[int], ends: list[int], axes: Ints = None) -> Tensor:
    return slice_of(x, starts, ends, axes)


@op("Gather", since=1, weights=(0,), scalars=(1,))
def gather(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)
    axis = axis + x.ndim if axis < 0 else axis
    indices = _from_start(indices, x.shape[axis])
    if axis == 0 and x.ndim == 2:
        return F.embedding(indices, x)
    return x.index_select(axis, indices.flatten()).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@op("GatherElements", since=11, weights=(0,))
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@op("GatherND", since=11, weights=(0,))
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [_positions(x, axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[(*batches, *indices.long().unbind(-1))]


@op("Scatter", since=9)
@op("ScatterElements", since=11)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices, updates = _from_start(indices, x.shape[axis]), updates.to(x.dtype)  # They differ under autocast.
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "mean":
        wide = torch.float64 if x.is_floating_point() else torch.int64  # The sum may overflow where the mean does not.
        return x.to(wide).scatter_reduce(axis, indices, updates.to(wide), "mean").to(x.dtype)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    coordinates, depth = indices.long().unbind(-1), indices.shape[-1]
    if depth and reduction in ("none", "add"):
        return x.index_put(coordinates, updates.to(x.dtype), accumulate=reduction == "add")
    count, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    rows = torch.arange(count, device=x.device).reshape(x.shape[:depth])[coordinates].expand(indices.shape[:-1])
    rows = rows.reshape(-1, 1).expand(-1, width)
    y = scatter_elements(x.reshape(count, width), rows, updates.reshape(rows.shape), reduction=reduction)
    return y.reshape(x.shape)


@op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    positions = _positions(update, axis, update.ndim)
    if write_indices is not None:
        positions = positions + along(write_indices, 0, update.ndim)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand(update.shape), update.to(cache.dtype))


@op("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    steps, lengths = _positions(x, time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(steps < lengths, lengths - 1 - steps, steps).expand(x.shape))


@op("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return x.index_select(axis, condition[: x.shape[axis]].nonzero().flatten())


@op("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    return torch.atleast_1d(x).nonzero().T  # A scalar has one axis here, as in onnxruntime.


@op("OneHot", since=9, static=(1,))
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    count = only(depth)
    count = int(count) if isinstance(count, float) else count
    hot = _from_start(indices, count).unsqueeze(-1) == torch.arange(count, device=indices.device)
    return torch.where(hot.movedim(-1, axis), values[1], values[0])
