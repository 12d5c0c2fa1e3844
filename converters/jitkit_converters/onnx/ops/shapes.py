"""Operators that move values without computing."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints, listed, only
from jitkit_converters.onnx.ops.registry import op
from jitkit_converters.onnx.ops.windows import last_axis_first

PadMode = Literal["constant", "reflect", "edge", "wrap"]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


@op("Identity", since=1)
def identity(x: Any) -> Any:
    return x


@op("Shape", since=1)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@op("Size", since=1)
def size_of(x: Tensor) -> Tensor:
    return torch.full((), math.prod(x.shape), dtype=torch.int64, device=x.device)


@op("Reshape", since=5, static=(1,))
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    sizes = listed(shape)
    if not allowzero:
        # A symbolic size is left alone: comparing it would tie a captured graph to one answer.
        sizes = [x.shape[i] if isinstance(n, int) and n == 0 else n for i, n in enumerate(sizes)]
    return x.reshape(sizes)


@op("Reshape", since=1)
def reshape_to_attribute(x: Tensor, *, shape: list[int]) -> Tensor:
    return reshape(x, shape)


@op("Flatten", since=1)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if axis == 1 and x.ndim > 1:
        return x.flatten(1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", since=13, static=(1,))
def squeeze(x: Tensor, axes: Ints = None) -> Tensor:
    chosen = listed(axes)
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"axes {chosen} of shape {list(x.shape)} are not all of size 1")
    return x.squeeze(chosen) if chosen else x.squeeze()


@op("Squeeze", since=1)
def squeeze_by_attribute(x: Tensor, *, axes: Ints = None) -> Tensor:
    return squeeze(x, axes)


@op("Unsqueeze", since=13, static=(1,))
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    axes = listed(axes)
    for axis in sorted([axis + x.ndim + len(axes) if axis < 0 else axis for axis in axes]):
        x = x.unsqueeze(axis)
    return x


@op("Unsqueeze", since=1)
def unsqueeze_by_attribute(x: Tensor, *, axes: list[int]) -> Tensor:
    return unsqueeze(x, axes)


@op("Transpose", since=1)
def transpose(x: Tensor, *, perm: Ints = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@op("Concat", since=1)
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    return torch.cat(inputs, axis)


@op("Split", since=13, static=(1,))
def split_by_input(
    x: Tensor, sizes: Ints = None, *, axis: int = 0, num_outputs: int | None = None, num_results: int = 1
) -> tuple[Tensor, ...]:
    if not sizes:
        length, parts = x.shape[axis], num_outputs or num_results
        step = (length + parts - 1) // parts
        sizes = [min(step, max(length - i * step, 0)) for i in range(parts)]
    return tuple(x.split(list(sizes), axis))


@op("Split", since=1, static=(1,))
def split_by_attribute(
    x: Tensor, sizes: Ints = None, *, axis: int = 0, split: Ints = None, num_results: int = 1
) -> tuple[Tensor, ...]:
    return split_by_input(x, split or [int(n) for n in listed(sizes)], axis=axis, num_results=num_results)


@op("Expand", since=8, static=(1,))
def expand(x: Tensor, shape: list[int]) -> Tensor:
    sizes = [1] * (x.ndim - len(listed(shape))) + listed(shape)
    new = len(sizes) - x.ndim
    return x.expand([-1 if i >= new and isinstance(n, int) and n == 1 else n for i, n in enumerate(sizes)])


@op("Tile", since=6, static=(1,))
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@op("Tile", since=1, static=(1, 2))
def tile_one_axis(x: Tensor, tiles: float, axis: float) -> Tensor:
    return torch.cat([x] * int(only(tiles)), int(only(axis)))


@op("Pad", since=11, static=(1, 3), scalars=(2,))
def pad(
    x: Tensor, pads: list[int], value: Tensor | float | None = None, axes: Ints = None, *, mode: PadMode = "constant"
) -> Tensor:
    chosen = range(x.ndim) if axes is None else axes
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, start, end in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        before[axis], after[axis] = start, end
    amounts = last_axis_first(before, after)
    if mode != "constant":
        return _pad_from_itself(x, before, after, mode)
    if isinstance(value, int) and abs(value) > 2**53:  # F.pad would round it to a double.
        value = x.new_tensor(value)
    if not isinstance(value, Tensor):
        return _pad_with(x, amounts, value or 0)
    if value.numel() == 0:
        return _pad_with(x, amounts, 0)
    inside = _pad_with(torch.ones_like(x, dtype=torch.bool), amounts, 0)
    return torch.where(inside, _pad_with(x, amounts, 0), value.reshape(()))


def _pad_with(x: Tensor, amounts: list[int], value: float) -> Tensor:
    if all(amount >= 0 for amount in amounts):
        return F.pad(x, amounts, value=value)
    # A negative amount may cut into the padding of the other side, so it comes second.
    return F.pad(F.pad(x, [max(n, 0) for n in amounts], value=value), [min(n, 0) for n in amounts])


def _pad_from_itself(x: Tensor, before: list[int], after: list[int], mode: PadMode) -> Tensor:
    if any(amount < 0 for amount in before + after):
        x = F.pad(x, [min(amount, 0) for amount in last_axis_first(before, after)])
        before, after = [max(n, 0) for n in before], [max(n, 0) for n in after]
    only_spatial = 3 <= x.ndim <= 5 and not any(before[:2] + after[:2])
    short = only_spatial and all(max(before[i], after[i]) < x.shape[i] for i in range(2, x.ndim))
    if short and x.is_floating_point():
        name = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
        return F.pad(x, last_axis_first(before[2:], after[2:]), name)
    for axis, (size, start, end) in enumerate(zip(x.shape, before, after, strict=True)):
        if start or end:
            index = torch.arange(-start, size + end, device=x.device)
            if mode == "reflect" and size > 1:
                index = size - 1 - (index % (2 * size - 2) - size + 1).abs()
            x = x.index_select(axis, index % size if mode == "wrap" else index.clamp(0, size - 1))
    return x


@op("Pad", since=2)
def pad_by_attribute(x: Tensor, *, pads: list[int], value: float = 0.0, mode: PadMode = "constant") -> Tensor:
    return pad(x, pads, value, mode=mode)


@op("Pad", since=1)
def pad_by_paddings(x: Tensor, *, paddings: list[int], value: float = 0.0, mode: PadMode = "constant") -> Tensor:
    return pad(x, paddings, value, mode=mode)


@op("DepthToSpace", since=1)
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth", since=1)
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


@op("Trilu", since=14, static=(1,))
def trilu(x: Tensor, k: int | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else only(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)
