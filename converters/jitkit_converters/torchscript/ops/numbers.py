"""Arithmetic. One name stands for an operation on tensors, numbers, lists and strings alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.torch_compat import tree_map_only
from jitkit_converters.torchscript.ops.registry import Implementation, builtin, builtins
from jitkit_converters.torchscript.ops.strings import whole

_SIGN = 2**63


class Number:
    """A tensor without axes that is kept as a Python number until an operator needs the tensor.

    Traces compute sizes with such tensors. As numbers they cost nothing and stay symbolic in `torch.export`.
    """

    __slots__ = ("dtype", "value")

    def __init__(self, value: Any, dtype: torch.dtype | None = None) -> None:
        self.value = value
        self.dtype = dtype or (torch.float64 if _is_float(value) else torch.int64)

    def tensor(self) -> Tensor:
        return self.value if isinstance(self.value, Tensor) else torch.full((), self.value, dtype=self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]) is Number and function.__name__.partition(".")[0].endswith("_"):
            args[0].value = args[0].tensor()
        return function(*as_tensors(args), **as_tensors(kwargs or {}))


def as_tensors(value: Any) -> Any:
    """`value` with a tensor in place of each `Number`."""
    return value if isinstance(value, Tensor) else tree_map_only(Number, Number.tensor, value)


def as_tensor(value: Any) -> Any:
    return value.tensor() if type(value) is Number else value


def plain(value: Any) -> Any:
    return value.value if type(value) is Number else value


def _is_float(value: Any) -> bool:
    return isinstance(value, float | torch.SymFloat)


def _like(result: Any, *operands: Any) -> Any:
    """`result` as a `Number`, if it was computed from one."""
    dtypes = [operand.dtype for operand in operands if type(operand) is Number]
    if not dtypes or isinstance(result, Tensor):
        return result
    if _is_float(result):
        return Number(result, torch.float64 if torch.float64 in dtypes else torch.float32)
    return Number(result, torch.bool if isinstance(result, bool | torch.SymBool) else torch.int64)


def _wrapped(value: Any) -> Any:
    """An integer as 64 bits hold it."""
    return (value + _SIGN) % (2 * _SIGN) - _SIGN if type(value) is int else value


def _shift(compute: Implementation) -> Implementation:
    return arithmetic(lambda a, b: compute(a, b % 64 if type(a) is type(b) is int else b))


def arithmetic(compute: Implementation) -> Implementation:
    def run(a: Any, b: Any, *rest: Any, **options: Any) -> Any:
        if type(a) is Number or type(b) is Number:
            return _like(_wrapped(compute(plain(a), plain(b), *rest, **options)), a, b)
        result = compute(a, b, *rest, **options)
        if type(result) is int:
            return result if -_SIGN <= result < _SIGN else _wrapped(result)
        return whole(result) if type(result) is str else result

    return run


def _comparison(compare: Implementation) -> Implementation:
    on_numbers = arithmetic(compare)
    return lambda a, b: on_numbers(a, b) if type(a) is Number or type(b) is Number else compare(a, b)


def in_place(compute: Implementation, method: str) -> Implementation:
    def run(a: Any, b: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(a, Tensor):
            options.update(zip(("alpha",), rest, strict=False))
            return getattr(a, method)(plain(b), **options)
        result = compute(a, b, *rest, **options)
        if type(a) is Number:
            a.value = plain(result)
        else:
            a[:] = result
        return a

    return run


@builtin("add")
@arithmetic
def add(a: Any, b: Any, alpha: Any = 1) -> Any:
    return a + b if alpha == 1 else a + b * alpha


@builtin("sub")
@arithmetic
def subtract(a: Any, b: Any, alpha: Any = 1) -> Any:
    return a - b if alpha == 1 else a - b * alpha


@builtin("rsub")
def subtract_from(a: Any, b: Any, alpha: Any = 1) -> Any:
    return subtract(b, a, alpha)


multiply = builtin("mul")(arithmetic(operator.mul))


@builtin("div")
@arithmetic
def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return torch.div(a, b, rounding_mode=rounding_mode)
    if rounding_mode is None:
        return a / b if b != 0 else a * math.copysign(math.inf, b)
    return a // b if rounding_mode == "floor" or (a >= 0 and b > 0) else -(-a // b) if a * b < 0 else a // b


floor_divide = builtin("floor_divide", "floordiv")(arithmetic(operator.floordiv))
builtin("__round_to_zero_floordiv")(lambda a, b: divide(a, b, "trunc"))

builtins(
    {
        "add_": in_place(add, "add_"),
        "sub_": in_place(subtract, "sub_"),
        "mul_": in_place(multiply, "mul_"),
        "div_": in_place(divide, "div_"),
        "floor_divide_": in_place(floor_divide, "floor_divide_"),
        "remainder": arithmetic(operator.mod),
        "__and__": arithmetic(operator.and_),
        "__or__": arithmetic(operator.or_),
        "__xor__": arithmetic(operator.xor),
        "__lshift__": _shift(operator.lshift),
        "__rshift__": _shift(operator.rshift),
        **{name: _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    }
)


@arithmetic
def _real_power(base: Any, exponent: Any) -> Any:
    result = base**exponent
    return math.nan if isinstance(result, complex) and complex not in (type(base), type(exponent)) else result


@builtin("pow")
def power(base: Any, exponent: Any) -> Any:
    """Unlike Python's, a power of two integers is a float, and a root of a negative number is NaN."""
    if isinstance(base, Tensor):
        return base.pow(plain(exponent))
    integers = isinstance(base, int | torch.SymInt) and isinstance(exponent, int | torch.SymInt)
    return _real_power(torch.sym_float(base) if integers else base, exponent)


def _on_tensors_or(name: str, on_numbers: Implementation) -> Implementation:
    on_tensors = getattr(torch, name)

    def run(*args: Any, **options: Any) -> Any:
        if isinstance(args[0], Tensor) or type(args[0]) is Number:
            return on_tensors(*args, **options)
        return on_numbers(*args, **options)

    return run


def _keeping_numbers(on_tensors: Implementation, on_numbers: Implementation) -> Implementation:
    def run(x: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(plain(x), Tensor):
            return on_tensors(plain(x), *rest, **options)
        result = _wrapped(on_numbers(plain(x), *rest))
        return Number(result, x.dtype) if type(x) is Number else result

    return run


def _or_nan(function: Callable[..., float]) -> Callable[..., float]:
    """Outside its domain C's function gives NaN where Python's raises."""

    def run(*args: float) -> float:
        try:
            return function(*args)
        except ValueError:
            return -math.inf if args[0] == 0 else math.nan
        except OverflowError:
            return math.inf

    return run


_MATH = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc lgamma"
_EXACT_MATH = "isnan isinf isfinite copysign fmod gcd ldexp frexp"
builtins({name: _on_tensors_or(name, _or_nan(getattr(math, name))) for name in _MATH.split()})
builtins({name: _on_tensors_or(name, getattr(math, name)) for name in (*_EXACT_MATH.split(), "tanh")})
builtins({name: getattr(math, name) for name in ("degrees", "radians", "fabs", "factorial", "gamma", "modf")})
builtins(
    {
        "neg": _keeping_numbers(torch.neg, operator.neg),
        "floor": _keeping_numbers(torch.floor, math.floor),
        "ceil": _keeping_numbers(torch.ceil, math.ceil),
        "round": _keeping_numbers(torch.round, lambda x: float(round(x))),
        "detach": _keeping_numbers(torch.detach, lambda x: x),
        "prim::abs": _keeping_numbers(torch.abs, abs),
        "prim::NumToTensor": Number,
        "mathremainder": math.remainder,
        "divmod": divmod,
    }
)


@builtin("ScalarImplicit", "item", "prim::ImplicitTensorToNum", "prim::TensorToNum")
def to_number(value: Any) -> Any:
    value = plain(value)
    return value.item() if isinstance(value, Tensor) else value


@builtin("Int", "IntImplicit", "prim::Int")
def to_int(value: Any) -> Any:
    number = value if type(value) in (int, float) else to_number(value)
    if type(number) is float:
        return int(number) if abs(number) < _SIGN else -_SIGN  # So x86 has a float that 64 bits cannot hold.
    return torch.sym_int(number)


@builtin("Float", "FloatImplicit", "prim::Float")
def to_float(value: Any) -> Any:
    return torch.sym_float(to_number(value))


@builtin("Complex")
def to_complex(real: Any, imaginary: Any) -> complex:
    return complex(to_number(real), to_number(imaginary))


@builtin("Bool", "prim::Bool")
def to_bool(value: Any) -> bool:
    return bool(value.value if type(value) is Number else value)


def _extreme(of_two: Implementation, of_many: Implementation) -> Implementation:
    def run(*values: Any) -> Any:
        if len(values) == 2 and not isinstance(values[0], list):
            return of_two(*values)
        return of_many(*values)

    return run


builtins({"prim::min": _extreme(torch.sym_min, min), "prim::max": _extreme(torch.sym_max, max)})
