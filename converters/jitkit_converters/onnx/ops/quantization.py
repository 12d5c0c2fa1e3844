"""Quantized operators.

Every quantized input may be a float tensor that holds the same numbers, and with `carry` the result is one too. The
gradient then passes straight through the rounding, and stops where the value is clipped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.onnx.ops.casts import convert
from jitkit_converters.onnx.ops.convolution import conv
from jitkit_converters.onnx.ops.dtypes import integer_range, known_type, narrow, torch_dtype, widen, without_autocast
from jitkit_converters.onnx.ops.registry import attributes_of, op
from jitkit_converters.onnx.ops.shapes import along


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, whether for the tensor, an axis or each block, shaped to broadcast with `x`."""
    parameter = widen(parameter)
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return along(parameter, axis, x.ndim)


def _rounded(exact: Tensor, zero: Tensor | int, dtype: torch.dtype, carry: bool, saturate: int = 1) -> Tensor:
    if dtype.is_floating_point:
        unclipped = exact.detach() + zero
        stored = convert(unclipped, dtype, saturate)
        if not carry:
            return stored
        codes = widen(stored).to(exact.dtype)
        inside = (codes - unclipped).abs() <= unclipped.abs().clamp(min=1) / 4
    else:
        unclipped = exact.detach().round() + zero
        codes = unclipped.clamp(*integer_range(dtype))
        if not carry:
            return narrow(codes.long().clamp(*integer_range(dtype)), dtype)
        inside = codes == unclipped
    return codes + torch.where(inside, exact - exact.detach(), 0) if exact.requires_grad else codes


def _at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else widen(x).float()


@op("QuantizeLinear", since=10, check=known_type("output_dtype"))
@op("QuantizeLinear", since=1, domain="com.microsoft", check=known_type("output_dtype"))
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    carry: bool = False,
) -> Tensor:
    dtype = torch_dtype(output_dtype) if output_dtype else torch.uint8 if zero_point is None else zero_point.dtype
    x, step = _at_least_float32(x), _at_least_float32(_spread(scale, x, axis, block_size))
    exact = _at_least_float32(x.to(torch_dtype(precision)) / step.to(torch_dtype(precision))) if precision else x / step
    zero = 0 if zero_point is None else _spread(zero_point, x, axis, block_size).to(exact.dtype)
    return _rounded(exact, zero, dtype, carry, saturate)


@op("DequantizeLinear", since=10, check=known_type("output_dtype"))
@op("DequantizeLinear", since=1, domain="com.microsoft", check=known_type("output_dtype"))
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    step = _spread(scale, x, axis, block_size)
    zero = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    return (_centred(x, zero) * step).to(torch_dtype(output_dtype) if output_dtype else step.dtype)


@op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor, *, carry: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    x = _at_least_float32(x)
    values = x.detach() if x.numel() else x.new_zeros(())
    low, high = values.min().clamp(max=0), values.max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round()
    return _rounded(x / scale, zero, torch.uint8, carry), scale, zero.to(torch.uint8)


def _centred(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    codes = _at_least_float32(codes)
    return codes if zero_point is None else codes - widen(zero_point).to(codes.dtype)


def _per_row(parameter: Tensor) -> Tensor:
    return parameter[:, None] if parameter.ndim == 1 and len(parameter) > 1 else parameter


def _sums(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, carry: bool) -> Tensor:
    # float32 is exact up to 2**24 only, which is close enough to train on and twice as fast. float16 would overflow.
    dtype = torch.promote_types(a.dtype, b.dtype) if carry else torch.float64
    with without_autocast(a):
        return product(a.to(dtype), b.to(dtype))


def _as_int32(sums: Tensor) -> Tensor:
    return sums.round().long().int()


def requantize(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero_point: Tensor, carry: bool) -> Tensor:
    exact = sums.to(scale.dtype) * (scale / _at_least_float32(y_scale))
    return _rounded(exact, widen(y_zero_point).to(exact.dtype), y_zero_point.dtype, carry)


@op("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None, *, carry: bool = False
) -> Tensor:
    a = _centred(a, None if a_zero_point is None else _per_row(a_zero_point))
    sums = _sums(torch.matmul, a, _centred(b, b_zero_point), carry)
    return sums if carry else _as_int32(sums)


@op("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    carry: bool = False,
) -> Tensor:
    sums = _sums(torch.matmul, _centred(a, _per_row(a_zero_point)), _centred(b, b_zero_point), carry)
    scale = _at_least_float32(_per_row(a_scale)) * _at_least_float32(b_scale)
    return requantize(sums, scale, _per_row(y_scale), _per_row(y_zero_point), carry)


@op("ConvInteger", since=10)
@attributes_of(conv)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    carry: bool = False,
    **window: Any,
) -> Tensor:
    w = _centred(w, None if w_zero_point is None else _spread(w_zero_point, w, 0))
    sums = _sums(partial(conv, **window), _centred(x, x_zero_point), w, carry)
    return sums if carry else _as_int32(sums)


@op("QLinearConv", since=10)
@attributes_of(conv)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    carry: bool = False,
    **window: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, carry=carry, **window)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    return requantize(sums, _at_least_float32(x_scale) * _spread(w_scale, sums, 1), y_scale, y_zero_point, carry)
