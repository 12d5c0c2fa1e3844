"""The fused layers that onnxruntime's optimizers write, mostly into the domain com.microsoft."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops import activations
from jitkit_converters.onnx.ops.arithmetic import clip
from jitkit_converters.onnx.ops.convolution import conv
from jitkit_converters.onnx.ops.linear import gemm
from jitkit_converters.onnx.ops.normalization import layer_normalization, rms_normalization
from jitkit_converters.onnx.ops.registry import attributes_of, op

microsoft = partial(op, since=1, domain="com.microsoft")

Activation = Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"]


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


microsoft("Gelu")(activations.gelu)


@microsoft("BiasGelu", weights=(1,))
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


@microsoft("FastGelu", weights=(1,))
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(plus(x, bias), approximate="tanh")


@microsoft("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@microsoft("SkipLayerNormalization", weights=(2, 3, 4))
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    num_results: int = 1,
) -> tuple[Tensor, ...]:
    total = plus(x + skip, bias)
    result = layer_normalization(total, gamma, beta, epsilon=epsilon, num_results=num_results)
    return (result,) if isinstance(result, Tensor) else (*result, total)


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(list(range(axis % x.ndim, x.ndim)), keepdim=True) + epsilon)


@op("SimplifiedLayerNormalization", since=1, weights=(1,))
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, num_results: int = 1
) -> tuple[Tensor, ...]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    return (y,) if num_results == 1 else (y, _inverse_rms(x, axis, epsilon))


@microsoft("SkipSimplifiedLayerNormalization", weights=(2, 3))
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12, num_results: int = 1
) -> tuple[Tensor, ...]:
    total = plus(x + skip, bias)
    y = rms_normalization(total, gamma, epsilon=epsilon)
    if num_results == 1:
        return (y,)
    inverse = _inverse_rms(total, -1, epsilon)
    return y, torch.zeros_like(inverse), inverse, total


@microsoft("EmbedLayerNormalization", weights=(2, 3, 4, 5, 6))
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    placed = positions[: input_ids.shape[1]] if position_ids is None else F.embedding(position_ids, positions)
    total = F.embedding(input_ids, words) + placed
    if segment_ids is not None and segments is not None:
        total = total + F.embedding(segment_ids, segments)
    lengths = (torch.zeros_like(input_ids) if mask is None else mask == 1).sum(1, dtype=torch.int32)
    return F.layer_norm(total, total.shape[-1:], gamma, beta, epsilon), lengths, total


def _as_matrices(x: Tensor, batch_is_inside: int, transposed: int) -> Tensor:
    x = x.movedim(0, -2) if batch_is_inside else x
    return x.mT if transposed and x.ndim > 1 else x


@microsoft("FusedMatMul", weights=(0, 1))
@microsoft("TransposeMatMul", weights=(0, 1))
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = _as_matrices(a, transBatchA, transA) @ _as_matrices(b, transBatchB, transB)
    return y if alpha == 1 else alpha * y


def _activate(x: Tensor, name: Activation, parameters: Sequence[float | None]) -> Tensor:
    given = {key: value for key, value in zip(("alpha", "beta"), parameters, strict=False) if value is not None}
    if name == "Clip":
        return clip(x, *parameters)
    if name == "LeakyRelu":
        return activations.leaky_relu(x, alpha=given.get("alpha", 0.01))
    if name == "HardSigmoid":
        return activations.hard_sigmoid(x, **given)
    return {"Relu": torch.relu, "Tanh": torch.tanh, "Sigmoid": torch.sigmoid}[name](x) if name else x


@microsoft("FusedGemm", weights=(0, 1, 2))
@attributes_of(gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **product: Any,
) -> Tensor:
    return _activate(gemm(a, b, c, **product), activation, [activation_alpha, activation_beta])


@microsoft("FusedConv", weights=(1, 2))
@attributes_of(conv)
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    return _activate(plus(conv(x, w, b, **window), residual), activation, activation_params)
