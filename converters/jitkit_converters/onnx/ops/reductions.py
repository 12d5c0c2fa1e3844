"""Reductions, scans and sorting."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints, listed, only
from jitkit_converters.onnx.ops.dtypes import via_float32, via_int64
from jitkit_converters.onnx.ops.registry import op

_Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _reduction(name: str, axes_are_input_since: int = 18) -> Callable[[_Reduction], _Reduction]:
    def register(function: _Reduction) -> _Reduction:
        @via_int64()
        def by_input(x: Tensor, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
            chosen = listed(axes)
            if x.ndim == 0 or (noop_with_empty_axes and not chosen):
                # Nothing is reduced, but the steps around the reduction (a square, a logarithm) still apply.
                return function(x.unsqueeze(0), [0], False).to(x.dtype)
            y = function(
                x, sorted({axis + x.ndim if axis < 0 else axis for axis in chosen or range(x.ndim)}), bool(keepdims)
            )
            return y if x.is_floating_point() else y.to(x.dtype)

        def by_attribute(x: Tensor, *, axes: Ints = None, keepdims: int = 1) -> Tensor:
            return by_input(x, axes, keepdims=keepdims)

        by_input.__name__, by_attribute.__name__ = function.__name__, f"{function.__name__}_by_attribute"
        op(name, since=1)(by_attribute)
        op(name, since=axes_are_input_since, static=(1,))(by_input)
        return function

    return register


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _extreme(x: Tensor, *, highest: bool) -> float:
    if x.dtype == torch.bool:
        return highest
    if x.is_floating_point():
        return math.inf if highest else -math.inf
    return torch.iinfo(x.dtype).max if highest else torch.iinfo(x.dtype).min


@_reduction("ReduceSum", axes_are_input_since=13)
def reduce_sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keep)


@_reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in axes):
        return x.sum(axes, keep)  # The specification leaves the mean of nothing open, and onnxruntime gives 0.
    return _real(x).mean(axes, keep)


@_reduction("ReduceMax")
def reduce_max(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes):
        return x.new_full(x.sum(axes, keep).shape, _extreme(x, highest=False))
    return x.amax(axes, keep)


@_reduction("ReduceMin")
def reduce_min(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes):
        return x.new_full(x.sum(axes, keep).shape, _extreme(x, highest=True))
    return x.amin(axes, keep)


@_reduction("ReduceProd")
@via_float32
def reduce_prod(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keep)
    return x


@_reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.abs().sum(axes, keep)


@_reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return torch.linalg.vector_norm(_real(x), 2, axes, keep)


@_reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.square().sum(axes, keep)


@_reduction("ReduceLogSum")
@via_float32
def reduce_log_sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _real(x).sum(axes, keep).log()


@_reduction("ReduceLogSumExp")
@via_float32
def reduce_log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return _real(x).logsumexp(axes, keep)


def _position(find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    if last:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@op("ArgMax", since=1)
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmax, x, axis, keepdims, select_last_index)


@op("ArgMin", since=1)
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmin, x, axis, keepdims, select_last_index)


def _running(scan: Callable[..., Tensor], start: int, x: Tensor, axis: int, exclusive: int, reverse: int) -> Tensor:
    source = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        first = torch.full_like(source.narrow(axis, 0, 1), start)
        source = torch.cat([first, source.narrow(axis, 0, x.shape[axis] - 1)], axis)
    y = scan(source, axis, dtype=x.dtype)
    return y.flip(axis) if reverse else y


@op("CumSum", since=11, static=(1,))
@via_int64(wraps_around=True)
def cum_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumsum, 0, x, only(axis), exclusive, reverse)


@op("CumProd", since=26, static=(1,))
@via_int64(wraps_around=True)
def cum_prod(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumprod, 1, x, only(axis), exclusive, reverse)


@op("TopK", since=10, static=(1,))
def top_k(
    x: Tensor, k: list[int], *, axis: int = -1, largest: int = 1, sorted: Literal[0, 1] = 1
) -> tuple[Tensor, Tensor]:
    # Ties go to the lower index, which torch.topk does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, only(k)), indices.narrow(axis, 0, only(k))


@op("TopK", since=1)
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return top_k(x, [k], axis=axis)


@op("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    _, inverse, counts = torch.unique(x.detach(), dim=axis, return_inverse=True, return_counts=True)
    positions = torch.arange(len(inverse), device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, positions, "amin", include_self=False)
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis, first), first, inverse, counts
