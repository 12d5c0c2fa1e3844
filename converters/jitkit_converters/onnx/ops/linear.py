"""Matrix products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.dtypes import via_int64
from jitkit_converters.onnx.ops.registry import attributes_of, op


def _exactly(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    # Only the CPU multiplies integer matrices.
    return product(a.cpu(), b.cpu()).to(a.device)


@op("MatMul", since=1, weights=(0, 1))
@via_int64(wraps_around=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.is_floating_point() else _exactly(torch.matmul, a, b)


@op("Gemm", since=7, weights=(0, 1, 2))
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.mT if transA and a.ndim > 1 else a
    if a.is_floating_point() and alpha == 1 and (c is None or (beta == 1 and (a.ndim == 2 or c.ndim == 1))):
        return F.linear(a, b if transB else b.T, c)
    y = matmul(a, b.T if transB else b)
    wide = y.dtype if a.is_floating_point() else torch.int64 if alpha == 1 and beta in (0, 1) else torch.float64
    y = y.to(wide) if alpha == 1 else alpha * y.to(wide)
    if c is not None and beta != 0:
        y = y + (c.to(wide) if beta == 1 else beta * c.to(wide))
    return y if a.is_floating_point() else y.to(a.dtype)


@op("Gemm", since=1, weights=(0, 1, 2))
@attributes_of(gemm)
def gemm_of_flattened(a: Tensor, b: Tensor, c: Tensor, *, broadcast: int = 0, **product: Any) -> Tensor:
    # Caffe2 flattened both factors, and the files that it exported rely on that.
    return gemm(a.flatten(1), b.flatten(1), c, **product)


@op("Einsum", since=12, weights=tuple(range(8)))
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs).to(inputs[0].dtype)


@op("Det", since=11)
def det(x: Tensor) -> Tensor:
    return torch.linalg.det(x.float() if x.itemsize < 4 else x).to(x.dtype)
