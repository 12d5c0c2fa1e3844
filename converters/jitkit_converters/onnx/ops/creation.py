"""Constants, ranges and random numbers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import listed, only
from jitkit_converters.onnx.ops.dtypes import known_type, torch_dtype
from jitkit_converters.onnx.registry import op

Device = torch.device | None
_TYPED: dict[str, Any] = {"check": known_type("dtype")}


@op("Constant", since=1)
def constant(
    *,
    value: Any = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
    device: Device = None,
) -> Any:
    if value is not None:
        return value.to(device) if isinstance(value, Tensor) else value
    if value_float is not None or value_floats is not None:
        return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32, device=device)
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64, device=device)
    return np.array(value_strings if value_string is None else value_string, dtype=object)


@op("ConstantOfShape", since=9, static=(0,))
def constant_of_shape(shape: list[int], *, value: Tensor | None = None, device: Device = None) -> Tensor:
    if value is None:
        return torch.zeros(listed(shape), dtype=torch.float32, device=device)
    return value.to(device).reshape(()).expand(listed(shape)).contiguous()


@op("EyeLike", since=9, **_TYPED)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows[:, None] + k == columns).to(torch_dtype(dtype) if dtype else x.dtype)


@op("Range", since=11, static=(1,), scalars=(2,))
def arange(start: Tensor, limit: float, delta: Tensor | float, *, stash_type: int = 1) -> Tensor:
    # `start` stays a tensor because it is what tells the element type.
    first, end = start.item(), only(limit)
    step = delta.item() if isinstance(delta, Tensor) else delta
    if not start.is_floating_point():
        count = torch.sym_max(-((first - end) // step), 0)
        return torch.arange(count, dtype=start.dtype, device=start.device) * step + first
    wide = torch.promote_types(start.dtype, torch.float32)
    count = max(math.ceil((end - first) / step), 0)
    return (start.reshape(()) + torch.arange(count, dtype=wide, device=start.device) * delta).to(start.dtype)


@op("RandomNormal", since=1, **_TYPED)
def random_normal(
    *,
    shape: list[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    device: Device = None,
) -> Tensor:
    """`seed` gives way to torch's generator"""
    return torch.randn(shape, dtype=torch_dtype(dtype), device=device) * scale + mean


@op("RandomNormalLike", since=1, **_TYPED)
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    """`seed` gives way to torch's generator"""
    return torch.randn_like(x, dtype=torch_dtype(dtype) if dtype else x.dtype) * scale + mean


@op("RandomUniform", since=1, **_TYPED)
def random_uniform(
    *,
    shape: list[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    device: Device = None,
) -> Tensor:
    """`seed` gives way to torch's generator"""
    return torch.rand(shape, dtype=torch_dtype(dtype), device=device) * (high - low) + low


@op("RandomUniformLike", since=1, **_TYPED)
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    """`seed` gives way to torch's generator"""
    return torch.rand_like(x, dtype=torch_dtype(dtype) if dtype else x.dtype) * (high - low) + low


@op("Bernoulli", since=15, **_TYPED)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    """`seed` gives way to torch's generator"""
    return torch.bernoulli(x.detach()).to(torch_dtype(dtype) if dtype else x.dtype)


@op("Multinomial", since=7, **_TYPED)
def multinomial(x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    """`seed` gives way to torch's generator"""
    return torch.multinomial(torch.exp(x - x.amax(-1, keepdim=True)), sample_size, True).to(torch_dtype(dtype))
