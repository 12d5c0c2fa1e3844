"""ONNX's element types as torch's.

The types of fewer than eight bits take one byte for each value. torch names them but cannot compute with them, so
`widen` and `narrow` go to and from types that it can.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import numpy as np
import onnx
import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NAMES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    "FLOAT8E8M0": "float8_e8m0fnu",
    "FLOAT4E2M1": "float4_e2m1fn_x2",
}
DTYPES: dict[int, torch.dtype] = {
    number: dtype
    for name, number in onnx.TensorProto.DataType.items()
    if isinstance(dtype := getattr(torch, _NAMES.get(name, name.lower()), None), torch.dtype)
}
_NUMPY = {dtype: onnx.helper.tensor_dtype_to_np_dtype(number) for number, dtype in DTYPES.items()}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in _NUMPY.items()}

FLOAT4 = DTYPES[onnx.TensorProto.FLOAT4E2M1]
FLOAT4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SMALL_INTEGERS = {
    DTYPES[onnx.TensorProto.INT4]: (-8, 7),
    DTYPES[onnx.TensorProto.UINT4]: (0, 15),
    DTYPES[onnx.TensorProto.INT2]: (-2, 1),
    DTYPES[onnx.TensorProto.UINT2]: (0, 3),
}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def torch_dtype(number: int) -> torch.dtype:
    if number not in DTYPES:
        raise ValueError(f"torch has no type for {type_name(number)}")
    return DTYPES[number]


def type_name(number: int) -> str:
    known = number in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(number).lower() if known else f"type {number}"


def known_type(attribute: str) -> Callable[[dict[str, Any]], str | None]:
    """A check that refuses an attribute which names an element type that torch lacks."""

    def check(attributes: dict[str, Any]) -> str | None:
        number = attributes.get(attribute)
        return None if not number or number in DTYPES else f"{attribute}={type_name(number)}"

    return check


def from_numpy(array: np.ndarray) -> Any:
    """The array as a tensor, sharing its memory where that is writable. Strings stay as they are."""
    if array.dtype.kind in "OSU":
        return array
    if array.dtype not in _FROM_NUMPY:
        raise ValueError(f"torch has no type for {array.dtype}")
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(_FROM_NUMPY[array.dtype])


def to_numpy(tensor: Tensor) -> np.ndarray:
    numpy = _NUMPY[tensor.dtype]
    if numpy.isbuiltin == 1:
        return tensor.numpy(force=True)
    bits = tensor.detach().view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return bits.numpy(force=True).view(numpy)


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return _SMALL_INTEGERS.get(dtype) or (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def widen(x: Tensor) -> Tensor:
    """The same values in a type that torch can compute with."""
    if x.dtype in _SMALL_INTEGERS:
        low, high = _SMALL_INTEGERS[x.dtype]
        return ((x.view(torch.int8) - low) & (high - low)) + low
    if x.dtype == FLOAT4:
        values = torch.tensor(FLOAT4_VALUES, device=x.device)
        return torch.cat([values, -values])[x.view(torch.uint8).long() & 15]
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, also for the types of fewer than eight bits."""
    if dtype in _SMALL_INTEGERS:
        low, high = _SMALL_INTEGERS[dtype]
        return (x.long() & (high - low)).to(torch.uint8).view(dtype)
    if dtype == FLOAT4:
        x = x.float()
        values = torch.tensor(FLOAT4_VALUES, device=x.device)
        halfway, size = (values[1:] + values[:-1]) / 2, x.abs().nan_to_num(0).contiguous()
        down, up = torch.bucketize(size, halfway), torch.bucketize(size, halfway, right=True)
        nearest_even = torch.where(down % 2 == 0, down, up)
        return (nearest_even + 8 * (x.signbit() ^ x.isnan())).to(torch.uint8).view(dtype)
    return x.to(dtype)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    kind = x.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()


def via_float32(function: _Function) -> _Function:
    """Keep the steps inside an operator from overflowing or cancelling when its first input has 16 bits."""

    @functools.wraps(function)
    def call(x: Tensor, *inputs: Any, **attributes: Any) -> Tensor:
        if x.dtype in (torch.float16, torch.bfloat16):
            return function(x.float(), *inputs, **attributes).to(x.dtype)
        return function(x, *inputs, **attributes)

    return cast(_Function, call)


def via_int64(*, wraps_around: bool = False) -> Callable[[_Function], _Function]:
    """Give an operator the unsigned types above uint8, for which torch has few kernels.

    uint64 from 2**63 on turns negative, which is harmless only in arithmetic that `wraps_around`.
    """

    def signed(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in _WIDE_UNSIGNED:
            return value
        result = value.long()
        if value.dtype == torch.uint64 and not wraps_around and bool((result < 0).any()):
            raise ValueError("uint64 values from 2**63 on are not implemented")
        return result

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(first: Any, *inputs: Any, **attributes: Any) -> Any:
            if getattr(first, "dtype", None) not in _WIDE_UNSIGNED:
                return function(first, *inputs, **attributes)
            result = function(signed(first), *map(signed, inputs), **attributes)
            return result if result.dtype == torch.bool else result.to(first.dtype)

        return cast(_Function, call)

    return decorate
