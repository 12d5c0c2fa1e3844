"""The quantized operators of the domain com.microsoft, with the gradients that `quantization` describes."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops import recurrent
from jitkit_converters.onnx.ops.microsoft import embed_layer_normalization, microsoft, plus
from jitkit_converters.onnx.ops.microsoft_attention import self_attention
from jitkit_converters.onnx.ops.pooling import average_pool, global_average_pool
from jitkit_converters.onnx.ops.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
    requantize,
)
from jitkit_converters.onnx.ops.registry import attributes_of


def _quantized(
    y: Tensor, scale: Tensor, zero_point: Tensor | None, like: tuple[Tensor | None, ...], carry: bool
) -> Tensor:
    """Without a zero point of its own, the result has the type of the input, or of the input's zero point."""
    if zero_point is None:
        typed = [tensor for tensor in like if tensor is not None and not tensor.is_floating_point()]
        if not typed:
            raise ValueError("training this operator needs a zero point, which tells the range of its result")
        zero_point = typed[0].new_zeros(())
    return quantize_linear(y, scale, zero_point, carry=carry)


def _register_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        *,
        carry: bool = False,
    ) -> Tensor:
        y = function(dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
        return _quantized(y, y_scale, y_zero, (a, a_zero, b, b_zero), carry)

    binary.__name__ = f"qlinear_{function.__name__}"
    microsoft(name)(binary)


_register_binary("QLinearAdd", torch.add)
_register_binary("QLinearMul", torch.mul)


@microsoft("QLinearSigmoid")
def qlinear_sigmoid(
    x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None, *, carry: bool = False
) -> Tensor:
    return _quantized(dequantize_linear(x, scale, zero).sigmoid(), y_scale, y_zero, (x, zero), carry)


@microsoft("QLinearLeakyRelu")
def qlinear_leaky_relu(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
    carry: bool = False,
) -> Tensor:
    return _quantized(F.leaky_relu(dequantize_linear(x, scale, zero), alpha), y_scale, y_zero, (x, zero), carry)


@microsoft("QLinearSoftmax")
def qlinear_softmax(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
    carry: bool = False,
) -> Tensor:
    real = dequantize_linear(x, scale, zero)
    y = real.softmax(axis) if opset >= 13 else real.flatten(axis).softmax(-1).reshape(x.shape)
    return quantize_linear(y, y_scale, y_zero, carry=carry)


@microsoft("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: int = 0,
    carry: bool = False,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = global_average_pool(dequantize_linear(x, scale, zero).movedim(channels, 1)).movedim(1, channels)
    return quantize_linear(y, y_scale, y_zero, carry=carry)


@microsoft("QLinearAveragePool")
@attributes_of(average_pool)
def qlinear_average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    carry: bool = False,
    **window: Any,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = average_pool(dequantize_linear(x, scale, zero).movedim(channels, 1), **window)
    return _quantized(y.movedim(1, channels), y_scale, y_zero, (x, zero), carry)


@microsoft("QLinearConcat")
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int, carry: bool = False) -> Tensor:
    parts = [dequantize_linear(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize_linear(torch.cat(parts, axis), y_scale, y_zero, carry=carry)


@microsoft("QLinearWhere")
def qlinear_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    carry: bool = False,
) -> Tensor:
    y = torch.where(condition, dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero))
    return quantize_linear(y, y_scale, y_zero, carry=carry)


@microsoft("QGemm")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    carry: bool = False,
) -> Tensor:
    sums = plus(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero, carry=True), c)
    scale = alpha * a_scale * b_scale
    return sums * scale if y_scale is None or y_zero is None else requantize(sums, scale, y_scale, y_zero, carry)


@microsoft("MatMulIntegerToFloat", weights=(6,))
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return plus((matmul_integer(a, b, a_zero, b_zero, carry=True) * (a_scale * b_scale)).to(a_scale.dtype), bias)


@microsoft("DynamicQuantizeMatMul", weights=(4,))
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(a, carry=True)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@microsoft("QAttention", weights=(2,))
@attributes_of(self_attention)
def quantized_attention(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return self_attention(projected, mask, past, None, **attributes)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Tensor, segment_ids: Tensor | None, *rest: Any, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor]:
    # Three tables, gamma and beta; then the mask; then the scales of those five, and their zero points.
    tables: Any = [
        codes if codes is None else dequantize_linear(codes, scale, zero)
        for codes, scale, zero in zip(rest[:5], rest[6:11], rest[11:], strict=True)
    ]
    return embed_layer_normalization(input_ids, segment_ids, *[*tables, rest[5]], epsilon=epsilon)[:2]


class _QuantizedLayer(recurrent.RecurrentLayer):
    """A recurrent layer that quantizes what it multiplies, the state at every step."""

    qparams: tuple[Tensor, Tensor, Tensor, Tensor]

    def project(self, direction: int) -> Tensor:
        scale, zero = (parameter[direction] for parameter in self.qparams[:2])
        return dynamic_quantize_matmul(self.x, self.w[direction].T, scale, zero, self.w_bias[direction])

    def recur(self, direction: int, h: Tensor) -> Tensor:
        scale, zero = (parameter[direction] for parameter in self.qparams[2:])
        return dynamic_quantize_matmul(h, self.r[direction].T, scale, zero, self.r_bias[direction])


@microsoft("DynamicQuantizeLSTM", weights=(3, 7), check=recurrent.known_activations)
@attributes_of(recurrent.RecurrentLayer)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: int = 0,
    layout: Literal[0] = 0,
    **shared: Any,
) -> tuple[Tensor, ...]:
    layer = _QuantizedLayer(
        x, (w.mT, r.mT, b), sequence_lens, [initial_h, initial_c], recurrent.LSTM_DEFAULTS, **shared
    )
    layer.qparams = (w_scale, w_zero, r_scale, r_zero)
    return recurrent.unrolled_lstm(layer, peepholes, input_forget)


def _unpacked(packed: Tensor, bits: int, rows: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return ((packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)).flatten(1)


@microsoft("MatMulNBits", weights=(5,))
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """The packed matrix does not train; computes in float whatever `accuracy_level` allows"""
    weight = dequantize_n_bits(b, scales, zero_points, groups, K=K, N=N, block_size=block_size, bits=bits)
    return F.linear(a, weight.to(a.dtype), bias)


def dequantize_n_bits(
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    groups: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Tensor:
    """The matrix of MatMulNBits, as [N, K]."""
    blocks = torch.arange(K, device=b.device) // block_size if groups is None else groups[:K]
    zeros: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None:
        table = zero_points.reshape(N, -1) if zero_points.is_floating_point() else _unpacked(zero_points, bits, N)
        zeros = table[:, blocks]
    return (_unpacked(b, bits, N)[:, :K].to(scales.dtype) - zeros) * scales.reshape(N, -1)[:, blocks]
