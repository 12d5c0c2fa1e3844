"""The quantized operators, computed in float with the roundings of torch's x86 kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.errors import UnsupportedError
from jitkit_converters.torchscript.ops.fake_quantization import (
    CODES,
    Packed,
    PackedCell,
    QuantParams,
    qparams_of,
    with_qparams,
)
from jitkit_converters.torchscript.ops.numbers import plain
from jitkit_converters.torchscript.ops.registry import Implementation, builtin, builtins

ROUNDING = {"avg_pool1d", "avg_pool2d", "avg_pool3d", "mean", "hardtanh", "hardtanh_", "clamp", "cat", "gelu"}
ROUNDING_PREFIXES = ("adaptive_avg_pool", "upsample_", "__interpolate", "leaky_relu")
FIXED_QPARAMS = {
    "sigmoid": QuantParams(1 / 256, 0),
    "hardsigmoid": QuantParams(1 / 256, 0),
    "tanh": QuantParams(2 / 256, 128),
}


def keeping_qparams(name: str, operator: Implementation) -> Implementation:
    """The ordinary operator `name` for a model in which its input may be quantized; then its output is too."""
    rounds = name in ROUNDING or name.startswith(ROUNDING_PREFIXES)

    def run(*args: Any, **options: Any) -> Any:
        result = operator(*args, **options)
        qparams = qparams_of(args[0][0] if name in ("cat", "stack") else args[0]) if args else None
        if qparams is None:
            return result
        if name in FIXED_QPARAMS:
            return FIXED_QPARAMS[name].fake_quantize(result)
        if rounds:
            # A mean of levels often lies just between two, where float noise must not decide the direction.
            steps = (result.detach() / qparams.scale * 1024).round() / 1024
            return qparams.fake_quantize(result + (steps.round() * qparams.scale - result).detach())
        for part in result if isinstance(result, list | tuple) else [result]:
            if isinstance(part, Tensor) and part.is_floating_point():
                with_qparams(part, qparams)
        return result

    return run


def _required_qparams(x: Tensor) -> QuantParams:
    qparams = qparams_of(x)
    if qparams is None:
        raise RuntimeError("A quantized tensor is expected here, and this one is not")
    return qparams


def _integers(x: Tensor) -> Tensor:
    qparams = _required_qparams(x)
    return qparams.levels(x).to(next(dtype for dtype, code in CODES.items() if code == qparams.code))


def _dequantize(x: Any) -> Any:
    return x.view_as(x) if isinstance(x, Tensor) else type(x)(map(_dequantize, x))


QUANTIZERS: dict[str, Implementation] = {
    "quantize_per_tensor": lambda x, scale, zero_point, code: QuantParams(
        plain(scale), plain(zero_point), code
    ).fake_quantize(x),
    "dequantize": _dequantize,
    "q_scale": lambda x: float(_required_qparams(x).scale),
    "q_zero_point": lambda x: int(_required_qparams(x).zero_point),
    "int_repr": _integers,
}
builtins({**QUANTIZERS, "prim::is_quantized": lambda x: qparams_of(x) is not None})


def dynamically_rounded(x: Tensor, reduce_range: bool) -> Tensor:
    """`x` fake-quantized to its own range, so that each sample's result depends a little on the others."""
    if x.numel() == 0:
        return x
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = (high - low) / (127 if reduce_range else 255)
    scale = torch.where(scale > 0, scale, 0.1)
    return QuantParams(scale, (-low / scale).round().long()).fake_quantize(x)


@builtin("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")
def dynamic_linear(x: Tensor, packed: Packed, reduce_range: bool = False) -> Tensor:
    x = x if packed.code is None else dynamically_rounded(x, reduce_range)
    return _linear(x, packed)


builtin("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")(lambda *a: dynamic_linear(*a).relu())


def _linear(x: Tensor, packed: Packed) -> Tensor:
    return F.linear(x, packed.rounded_weight(), packed.bias)


def _convolve(x: Tensor, packed: Packed, *repeated: Any) -> Tensor:
    """Before torch 1.6 a call repeated the settings that the packed weights hold."""
    stride, padding, dilation, output_padding, groups, transposed = packed.settings
    weight = packed.rounded_weight()
    # torch packs a 1-D convolution as a 2-D one with a single row.
    if weight.dim() == x.dim() + 1:
        weight = weight.squeeze(2)
    axes = weight.dim() - 2
    stride, padding, dilation, output_padding = (each[-axes:] for each in (stride, padding, dilation, output_padding))
    return torch.convolution(x, weight, packed.bias, stride, padding, dilation, transposed, output_padding, groups)


def _static(compute: Implementation, relu: bool = False) -> Implementation:
    """An operator whose last two arguments are the scale and zero point of its output."""

    def run(*args: Any) -> Tensor:
        if len(args) == 2:  # The overloads of `add` and `mul` for a number choose their own scale.
            x, number = args if isinstance(args[0], Tensor) else args[::-1]
            result = (shift_by if compute is torch.add else scale_by)(x, number)
            return with_qparams(result.relu(), qparams_of(result)) if relu else result
        result = compute(*args[:-2])
        return QuantParams(args[-2], args[-1]).fake_quantize(result.relu() if relu else result)

    return run


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


_WITH_RELU: dict[str, Implementation] = {
    "linear": _linear,
    "add": torch.add,
    "mul": torch.mul,
    "cat": torch.cat,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolve),
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
}
_WITHOUT_RELU: dict[str, Implementation] = {
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "matmul": torch.matmul,
    "softmax": torch.softmax,
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    "instance_norm": lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "leaky_relu": lambda x, slope, in_place: F.leaky_relu(x, slope),
    "prelu": F.prelu,
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _convolve),
}
builtins({f"quantized::{name}": _static(compute) for name, compute in (_WITH_RELU | _WITHOUT_RELU).items()})
builtins({f"quantized::{name}_relu": _static(compute, relu=True) for name, compute in _WITH_RELU.items()})
builtins(
    {
        "quantized::relu6": lambda x, in_place=False: _required_qparams(x).fake_quantize(x.clamp(0, 6)),
        "quantized::elu": lambda x, scale, zero_point, alpha=1.0: QuantParams(scale, zero_point).fake_quantize(
            F.elu(x, alpha)
        ),
    }
)


@builtin("quantized::mul_scalar")
def scale_by(x: Tensor, factor: float) -> Tensor:
    qparams = _required_qparams(x)
    zero_point = qparams.zero_point if factor >= 0 else 255 - qparams.zero_point
    return with_qparams(x * factor, QuantParams(qparams.scale * abs(factor) or 1.0, zero_point, qparams.code))


@builtin("quantized::add_scalar")
def shift_by(x: Tensor, amount: float) -> Tensor:
    qparams = _required_qparams(x)
    steps = round(amount / qparams.scale)
    zero_point = qparams.zero_point - steps
    # Where the zero point would leave its range, torch raises the scale.
    scale = qparams.scale * max(255 - zero_point, zero_point, 255) / 255
    return QuantParams(scale, min(max(zero_point, 0), 255), qparams.code).fake_quantize(x + steps * qparams.scale)


builtin("quantized::linear_prepack", "quantized::linear_prepack_fp16", "quantized::embedding_bag_prepack")(Packed)
builtin("quantized::embedding_bag_unpack")(lambda packed: Packed.unpacked(packed)[0])
_UNPACKED = "linear conv conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
builtin("quantized::linear_unpack_fp16", *(f"quantized::{name}_unpack" for name in _UNPACKED.split()))(Packed.unpacked)


@builtin(*(f"quantized::conv{axes}_prepack" for axes in ("", "1d", "2d", "3d")))
def pack_convolution(weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Packed:
    return Packed(weight, bias, (stride, padding, dilation, [0] * len(stride), groups, False))


@builtin(*(f"quantized::conv_transpose{axes}d_prepack" for axes in (1, 2, 3)))
def pack_transposed(
    weight: Tensor, bias: Any, stride: Any, padding: Any, extra: Any, dilation: Any, groups: int
) -> Packed:
    return Packed(weight, bias, (stride, padding, dilation, extra, groups, True))


@builtin("quantized::embedding_byte")
def embed(packed: Packed, indices: Tensor, pruned: bool = False) -> Tensor:
    return F.embedding(indices, packed.rounded_weight())


@builtin("quantized::embedding_bag_byte")
def embed_bags(packed: Packed, indices: Tensor, offsets: Tensor | None = None, *rest: Any) -> Tensor:
    # The kernel always sums, whatever mode the call names.
    sample_weights, last_offset = rest[3] if len(rest) > 3 else None, len(rest) > 5 and rest[5]
    offsets = offsets if indices.dim() == 1 else None
    weight = packed.rounded_weight()
    return F.embedding_bag(
        indices, weight, offsets, mode="sum", per_sample_weights=sample_weights, include_last_offset=last_offset
    )


State = tuple[Tensor, ...]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    write, keep, candidate, show = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return ((state[0] - candidate) * (update + hidden_update).sigmoid() + candidate,)


def _recur(step: Callable[..., State], x: Any, states: State, cells: list[PackedCell], *settings: Any) -> State:
    if not isinstance(settings[0], bool) or not isinstance(cells[0], PackedCell):
        raise UnsupportedError(
            "jitkit does not run a quantized LSTM or GRU on a packed sequence, or one from before torch 1.6.\n"
            "Use the file from before quantization."
        )
    _has_biases, layers, dropout, training, bidirectional, batch_first = settings[:6]
    x = x.transpose(0, 1) if batch_first else x
    directions, finals = 2 if bidirectional else 1, []
    for layer in range(layers):
        outputs = []
        for backward in range(directions):
            index = layer * directions + backward
            cell, state, steps = cells[index], tuple(part[index] for part in states), []
            projected = dynamic_linear(x, cell.input, cell.reduce_range)
            for from_input in projected.flip(0) if backward else projected:
                state = step(from_input, dynamic_linear(state[0], cell.hidden, cell.reduce_range), state)
                steps.append(state[0])
            outputs.append(torch.stack(steps[::-1] if backward else steps))
            finals.append(state)
        x = F.dropout(torch.cat(outputs, -1), dropout, training and layer < layers - 1)
    return (x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True)))


def _cell(step: Callable[..., State], x: Tensor, state: State, from_input: Packed, from_hidden: Packed) -> State:
    return step(dynamic_linear(x, from_input, True), dynamic_linear(state[0], from_hidden, True), state)


# The calls also pass the biases, but torch uses those among the packed weights.
builtin("quantized::quantized_lstm_cell_dynamic")(lambda x, state, *rest: _cell(_lstm_step, x, state, *rest[:2]))
builtin("quantized::quantized_gru_cell_dynamic")(lambda x, state, *rest: _cell(_gru_step, x, (state,), *rest[:2])[0])
builtin("quantized_lstm")(lambda x, states, *rest, **_: _recur(_lstm_step, x, states, *rest))
builtin("quantized_gru")(lambda x, state, *rest, **_: _recur(_gru_step, x, (state,), *rest))
