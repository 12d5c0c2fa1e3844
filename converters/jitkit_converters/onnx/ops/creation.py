"""Constants, ranges and random numbers. These come from torch's generator, whatever `seed` says."""

import math
from typing import Any

import torch
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import listed
from jitkit_converters.onnx.ops.dtypes import known_type, torch_dtype
from jitkit_converters.onnx.ops.registry import op

Device = torch.device | None
_TYPED: dict[str, Any] = {"check": known_type("dtype")}


@op("ConstantOfShape", since=9, static=(0,))
def constant_of_shape(shape: list[int], *, value: Tensor | None = None, device: Device = None) -> Tensor:
    if value is None:
        return torch.zeros(listed(shape), dtype=torch.float32, device=device)
    return value.to(device).reshape(()).expand(listed(shape)).contiguous()


@op("EyeLike", since=9, **_TYPED)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows[:, None] + k == columns).to(torch_dtype(dtype) if dtype else x.dtype)


def range_of_numbers(start: int, limit: int, delta: int, *, dtype: torch.dtype, device: Device = None) -> Tensor:
    """Range of integers whose type is known, which reads no tensor and so can be captured."""
    end: Any = torch.sym_max(start, limit) if delta > 0 else torch.sym_min(start, limit)
    return torch.arange(start, end, delta, dtype=dtype, device=device)


@op("Range", since=11)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if not start.is_floating_point():
        return range_of_numbers(int(start), int(limit), int(delta), dtype=start.dtype, device=start.device)
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    steps = torch.arange(count, dtype=torch.promote_types(start.dtype, torch.float32), device=start.device)
    return (start.reshape(()) + steps * delta.reshape(())).to(start.dtype)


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
    return torch.randn(shape, dtype=torch_dtype(dtype), device=device) * scale + mean


@op("RandomNormalLike", since=1, **_TYPED)
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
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
    return torch.rand(shape, dtype=torch_dtype(dtype), device=device) * (high - low) + low


@op("RandomUniformLike", since=1, **_TYPED)
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return torch.rand_like(x, dtype=torch_dtype(dtype) if dtype else x.dtype) * (high - low) + low


@op("Bernoulli", since=15, **_TYPED)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return torch.bernoulli(x.detach()).to(torch_dtype(dtype) if dtype else x.dtype)


@op("Multinomial", since=7, **_TYPED)
def multinomial(x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    return torch.multinomial(torch.exp(x - x.amax(-1, keepdim=True)), sample_size, True).to(torch_dtype(dtype))
