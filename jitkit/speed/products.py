"""Dense layers in oneDNN, on the CPUs where torch's own matrix product leaves half of each vector unit idle."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkit.core.devices import device_of
from jitkit.core.intercept import call_name
from jitkit_converters.torch_compat import functorch_is_active, onednn_linear

_LEAST_WEIGHTS = 1 << 13
_LEAST_PRODUCTS = 1 << 21
"""Below this many multiplications, the call costs more than it saves."""


@functools.cache
def onednn_is_faster() -> bool:
    """torch's products come from MKL, which uses AVX-512 on Intel's CPUs only. Only AMD's have SSE4a."""
    features = torch.cpu.get_capabilities()
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(available and features.get("avx512_f") and features.get("sse4a"))


def has_large_products(model: nn.Module) -> bool:
    matrices = (p for p in model.parameters() if p.dim() > 1 and p.shape[2:].numel() == 1)
    return device_of(model).type == "cpu" and onednn_is_faster() and any(p.numel() >= _LEAST_WEIGHTS for p in matrices)


def fast_products(wanted: bool) -> AbstractContextManager[Any]:
    return OneDnnProducts() if wanted else nullcontext()


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for two matrices, by whichever library is faster here."""
    fast = onednn_is_faster() and _suits(x, weight, None)
    return _Linear.apply(x, weight, None) if fast else x @ weight.T


class OneDnnProducts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = None if kwargs else _as_linear(function, args)
        if operands is None or not _suits(*operands):
            return function(*args, **(kwargs or {}))
        x, weight, bias = operands
        y = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], -1)


@functools.lru_cache(maxsize=1024)
def _kind(function: Any) -> str:
    return call_name(function).removeprefix("__").removesuffix("__")


def _as_linear(function: Any, args: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    kind = _kind(function)
    if kind == "linear" and len(args) > 1:
        return args[0], args[1], args[2] if len(args) > 2 else None
    if kind in ("matmul", "mm") and isinstance(args[1], Tensor) and args[1].dim() == 2:
        return args[0], args[1].T, None
    if kind == "addmm" and len(args) == 3 and args[2].dim() == 2:
        return args[1], args[2].T, args[0]
    return None


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(type(t) in (Tensor, nn.Parameter) and t.dtype == torch.float32 and t.is_cpu for t in tensors)
        and all(t.layout == torch.strided and not t.is_nested for t in tensors)
        and x.dim() >= 2 == weight.dim()
        and x.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and x.numel() * len(weight) >= _LEAST_PRODUCTS
        and not (functorch_is_active() or torch.is_autocast_enabled("cpu"))
    )


def _dense(matrix: Tensor) -> Tensor:
    """With other strides, oneDNN falls back to its reference kernel."""
    if matrix.is_contiguous() or matrix.T.is_contiguous():
        return matrix
    return matrix.contiguous() if matrix.stride(1) <= matrix.stride(0) else matrix.T.contiguous().T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.by_rows = weight.is_contiguous()
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        return onednn_linear(x, _dense(weight), None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), y, to_weight = ctx.saved_tensors, gradients[0], None
        if x is not None:  # In the weight's own layout, so that it is not copied once more.
            to_weight = _Linear.apply(y.T, x.T, None) if ctx.by_rows else _Linear.apply(x.T, y.T, None).T
        to_x = None if weight is None else _Linear.apply(y, weight.T, None)
        return to_x, to_weight, y.sum(0) if ctx.needs_input_grad[2] else None
