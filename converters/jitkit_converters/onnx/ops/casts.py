"""Conversions between element types."""

from typing import Any, Literal

import onnx
import torch
from torch import Tensor

from jitkit_converters.onnx.ops.dtypes import FLOAT4, known_type, narrow, torch_dtype, widen
from jitkit_converters.onnx.ops.registry import op

Rounding = Literal["up", "down", "nearest"]

_ROUNDS_TO_INFINITY = 464  # Halfway from float8_e4m3fn's largest number to the next one that it would have.


def convert(x: Tensor, dtype: torch.dtype, saturate: int = 1, round_mode: Rounding = "up") -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError("casting strings is not implemented")
    if x.dtype == dtype:
        return x
    x = widen(x)
    if dtype == torch.float8_e8m0fnu:
        return _to_power_of_two(x.double(), saturate, round_mode)
    if dtype.is_floating_point and dtype.itemsize == 1 and dtype != FLOAT4:
        x, largest = x.float(), torch.finfo(dtype).max
        if saturate:
            x = x.clamp(-largest, largest)
        elif dtype == torch.float8_e4m3fn:
            x = x.masked_fill(x.abs() > _ROUNDS_TO_INFINITY, torch.nan)
    return narrow(x, dtype)


def _to_power_of_two(x: Tensor, saturate: int, round_mode: Rounding) -> Tensor:
    mantissa, exponent = torch.frexp(x.abs())
    rounds_up = {"up": mantissa > 0.5, "down": mantissa > 1, "nearest": mantissa >= 0.75}[round_mode]
    bits = (exponent + rounds_up + 126).masked_fill(x == 0, -1).masked_fill(x.isinf(), 255)
    bits = bits.clamp(0, 254) if saturate else bits.masked_fill((bits < 0) | (bits > 254), 255)
    return bits.masked_fill(x.isnan(), 255).to(torch.uint8).view(torch.float8_e8m0fnu)


@op("Cast", since=6, check=known_type("to"))
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> Tensor:
    return convert(x, torch_dtype(to), saturate, round_mode)


def _type_number(name: str | int) -> int:
    return name if isinstance(name, int) else dict(onnx.TensorProto.DataType.items()).get(name.upper(), -1)


def _known_name(attributes: dict[str, Any]) -> str | None:
    return known_type("to")({"to": _type_number(attributes.get("to", -1))})


@op("Cast", since=1, check=_known_name)
def cast_by_name(x: Tensor, *, to: str | int) -> Tensor:
    return cast(x, to=_type_number(to))


@op("CastLike", since=15)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: Rounding = "up") -> Tensor:
    if not isinstance(like, Tensor):
        raise ValueError("casting to strings is not implemented")
    return convert(x, like.dtype, saturate, round_mode)


@op("BitCast", since=26, check=known_type("to"))
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(torch_dtype(to))
