"""Activation functions and Dropout."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import only
from jitkit_converters.onnx.ops.dtypes import via_float32
from jitkit_converters.onnx.ops.registry import op


@op("Relu", since=1)
def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@op("Sigmoid", since=1)
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@op("Tanh", since=1)
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


@op("LeakyRelu", since=1)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu", since=7, weights=(1,))
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    per_channel = 2 <= x.ndim <= slope.ndim + 1 and slope.shape[slope.ndim - x.ndim + 1] == slope.numel()
    if x.is_floating_point() and (slope.numel() == 1 or per_channel):
        return F.prelu(x, slope.reshape(-1))
    return torch.where(x < 0, x * slope, x)


@op("PRelu", since=1, weights=(1,))
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    # Before opset 7, a vector of slopes runs along the channels.
    return F.prelu(x, slope) if slope.ndim == 1 and x.ndim > 1 and len(slope) == x.shape[1] else prelu(x, slope)


@op("Elu", since=1)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@op("Selu", since=6)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


@op("Selu", since=1)
def selu_with_rounded_defaults(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return selu(x, alpha=alpha, gamma=gamma)


@op("Gelu", since=20)
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("HardSigmoid", since=1)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-8 and beta == 0.5:
        return F.hardsigmoid(x)
    return F.hardtanh(x * alpha + beta, 0.0, 1.0)


@op("HardSwish", since=14)
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@op("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@op("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@op("Softplus", since=1)
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@op("Softsign", since=1)
def softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


@op("ThresholdedRelu", since=1)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@op("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@op("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@op("LogSoftmax", since=13)
@via_float32
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _register_over_trailing_axes(name: str, function: Callable[..., Tensor]) -> None:
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        # Before opset 13, all axes from `axis` on count as one.
        if axis in (-1, x.ndim - 1):
            return function(x)
        return function(x.unsqueeze(-1).flatten(axis if axis >= 0 else axis - 1)).reshape(x.shape)

    over_trailing_axes.__name__ = f"{function.__name__}_of_trailing_axes"
    op(name, since=1)(over_trailing_axes)


_register_over_trailing_axes("Softmax", softmax)
_register_over_trailing_axes("LogSoftmax", log_softmax)
_register_over_trailing_axes("Hardmax", hardmax)


@op("Dropout", since=12, static=(1, 2))
def dropout(
    x: Tensor,
    ratio: float | list[float] | None = None,
    training_mode: bool | list[bool] | None = None,
    *,
    seed: int | None = None,
    training: bool = False,
    num_results: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    share = 0.5 if ratio is None else only(ratio)
    active = training if training_mode is None else bool(only(training_mode))
    if num_results == 1:
        return F.dropout(x, share, active)
    kept = F.dropout(torch.ones_like(x), share, active)
    return x * kept, kept != 0


@op("Dropout", since=10)
def dropout_by_attribute(
    x: Tensor, *, ratio: float = 0.5, training: bool = False, num_results: int = 1
) -> Tensor | tuple[Tensor, Tensor]:
    return dropout(x, ratio, training=training, num_results=num_results)


@op("Dropout", since=1)
def dropout_with_float_mask(
    x: Tensor, *, ratio: float = 0.5, is_test: int = 0, training: bool = False, num_results: int = 1
) -> Tensor | tuple[Tensor, Tensor]:
    """Follows `train()` whatever `is_test` says"""
    result = dropout(x, ratio, training=training, num_results=num_results)
    return result if isinstance(result, Tensor) else (result[0], result[1].to(x.dtype))
