"""Elementwise arithmetic, comparison and logic."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from jitkit_converters.onnx.ops.dtypes import via_int64
from jitkit_converters.onnx.ops.registry import op

_UNARY: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "Acos": (7, torch.acos),
    "Acosh": (9, torch.acosh),
    "Asin": (7, torch.asin),
    "Asinh": (9, torch.asinh),
    "Atan": (7, torch.atan),
    "Atanh": (9, torch.atanh),
    "Ceil": (1, torch.ceil),
    "Cos": (7, torch.cos),
    "Cosh": (9, torch.cosh),
    "Exp": (1, torch.exp),
    "Expm1": (29, torch.expm1),
    "Floor": (1, torch.floor),
    "Log": (1, torch.log),
    "Log1p": (29, torch.log1p),
    "Neg": (1, torch.neg),
    "Not": (1, torch.logical_not),
    "Reciprocal": (1, torch.reciprocal),
    "Round": (11, torch.round),
    "Sin": (7, torch.sin),
    "Sinh": (9, torch.sinh),
    "Sqrt": (1, torch.sqrt),
    "Tan": (7, torch.tan),
}


def _register_unary(name: str, since: int, function: Callable[[Tensor], Tensor]) -> None:
    def unary(x: Tensor) -> Tensor:
        return function(x)

    unary.__name__ = function.__name__
    op(name, since=since)(unary)


for _name, (_since, _function) in _UNARY.items():
    _register_unary(_name, _since, _function)


def _binary(name: str, **roles: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register an operator that broadcasts as numpy does from opset 7, and along a given axis before."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def along_axis(a: Tensor, b: Tensor, *, axis: int | None = None, broadcast: int = 0) -> Tensor:
            if broadcast and axis is not None:
                b = b.reshape(*b.shape, *[1] * (a.ndim - axis % a.ndim - b.ndim)) if b.ndim else b
            return function(a, b)

        along_axis.__name__ = f"{function.__name__}_along_axis"
        op(name, since=1)(along_axis)
        return op(name, since=7, **roles)(function)

    return register


@_binary("Add")
@via_int64(wraps_around=True)
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@_binary("Sub")
@via_int64(wraps_around=True)
def sub(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@_binary("Mul")
@via_int64(wraps_around=True)
def mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@_binary("Div")
@via_int64()
def div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@_binary("Pow", scalars=(1,))
def power(x: Tensor, y: Tensor | float) -> Tensor:
    if x.is_floating_point():
        return x ** (y.to(x.dtype) if isinstance(y, Tensor) else y)
    y = torch.as_tensor(y, device=x.device, dtype=torch.float64 if isinstance(y, float) else None)
    return (x.double() ** y.double() if y.is_floating_point() else x.long() ** y.long()).to(x.dtype)


@_binary("Equal")
def equal(a: Tensor, b: Tensor) -> Tensor:
    return a == b


@_binary("Greater")
@via_int64()
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@_binary("Less")
@via_int64()
def less(a: Tensor, b: Tensor) -> Tensor:
    return a < b


@op("GreaterOrEqual", since=12)
@via_int64()
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@op("LessOrEqual", since=12)
@via_int64()
def less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a <= b


@op("BitwiseAnd", since=18)
@_binary("And")
@via_int64(wraps_around=True)
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return a & b


@op("BitwiseOr", since=18)
@_binary("Or")
@via_int64(wraps_around=True)
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return a | b


@op("BitwiseXor", since=18)
@_binary("Xor")
@via_int64(wraps_around=True)
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return a ^ b


@op("BitwiseNot", since=18)
@via_int64(wraps_around=True)
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@op("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    wide, steps = x.long(), y.long()
    if direction == "LEFT":
        return (wide << steps).to(x.dtype)
    shifted = wide >> steps
    if x.dtype == torch.uint64:
        # int64 shifts copies of its sign bit in, which have to be cleared.
        shifted = shifted & ~(torch.full_like(steps, -1) << (64 - steps)) * ((steps >= 0) & (steps < 64))
    return shifted.to(x.dtype)


@op("Mod", since=10)
@via_int64()
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("Abs", since=1)
def absolute(x: Tensor) -> Tensor:
    return x.abs() if x.dtype.is_signed else x


@op("Sign", since=9)
@via_int64()
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


@op("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    return x.erf().to(x.dtype)


@op("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    return x.isnan()


@op("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x.float() if x.itemsize == 1 else x
    return (x == math.inf) & bool(detect_positive) | (x == -math.inf) & bool(detect_negative)


@op("Max", since=1)
@via_int64()
def maximum(*inputs: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, inputs)


@op("Min", since=1)
@via_int64()
def minimum(*inputs: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, inputs)


@op("Sum", since=1)
def total(*inputs: Tensor) -> Tensor:
    return functools.reduce(torch.add, inputs)


@op("Mean", since=1)
def mean(*inputs: Tensor) -> Tensor:
    return total(*inputs) / len(inputs)


@op("Where", since=9)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@op("Clip", since=11, scalars=(1, 2))
@via_int64()
def clip(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    if isinstance(low, float) and isinstance(high, float) and low < high:
        return torch.nn.functional.hardtanh(x, low, high)  # Its backward pass is one kernel, and clamp's is four.
    x = x if low is None else x.clamp(min=low)
    return x if high is None else x.clamp(max=high)


@op("Clip", since=1)
def clip_to_attributes(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    limits = torch.finfo(x.dtype if x.itemsize == 2 else torch.float32)
    low = limits.min if min is None or min < limits.min else min
    high = limits.max if max is None or max > limits.max else max
    return clip(x, low, high)
