"""Quantized tensors and torch's classes of packed weights, between their stored states and `Packed`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jitkit_converters.torchscript.file.faults import Fault
from jitkit_converters.torchscript.file.stored import StoredObject, StoredTensor, untagged
from jitkit_converters.torchscript.ops.fake_quantization import CODES, Packed, PackedCell, QuantParams, with_qparams

CUSTOM_CLASSES = "__torch__.torch.classes."
LINEAR, EMBEDDING = "quantized.LinearPackedParamsBase", "quantized.EmbeddingPackedParamsBase"
CONVOLUTIONS = ("quantized.Conv2dPackedParamsBase", "quantized.Conv3dPackedParamsBase")
CELL = "rnn.CellParamsBase"
SUPPORTED = (LINEAR, EMBEDDING, *CONVOLUTIONS, CELL)


def custom_class(stored: StoredObject) -> str | None:
    """The name of the object's class, if that is written in C++."""
    name = str(stored.kind)
    return name.removeprefix(CUSTOM_CLASSES) if name.startswith(CUSTOM_CLASSES) else None


def dequantized(levels: Tensor, quantizer: tuple[Any, ...]) -> Tensor:
    """`quantizer` is that of a `StoredTensor`, with tensors in place of stored ones."""
    _, scale, zero_point, *axis = quantizer
    scale, zero_point = torch.as_tensor(scale, dtype=torch.float32), torch.as_tensor(zero_point)
    if axis:
        shape = [-1 if each == axis[0] else 1 for each in range(levels.dim())]
        scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
    qparams = QuantParams(scale, zero_point, CODES[levels.dtype])
    values = qparams.values(levels.float())
    if values.shape != levels.shape:
        raise Fault("a quantized tensor has other channels than its scales")
    return with_qparams(values, qparams)


def restore(kind: str, state: Any) -> nn.Module:
    """The weights in the state of a class of `SUPPORTED`."""
    if kind == LINEAR:
        return Packed(state[0], state[1])
    if kind == EMBEDDING:
        return Packed(state[1][0])
    if kind == CELL:
        _, _, _, flags, (from_input, from_hidden) = state
        return PackedCell(from_input, from_hidden, bool(flags and flags[0]))
    if isinstance(state[0], Tensor):
        weight, bias, *lists, groups = state
        stride, padding, dilation = ([int(each) for each in sizes] for sizes in lists)
        return Packed(weight, bias, (stride, padding, dilation, [0] * len(stride), int(groups), False))
    if state[0] == "2":
        numbers, weight, bias = state[1][0].tolist(), state[1][1], state[2][0]
    else:
        numbers, weight, bias = state[1], state[2][1], state[2][2]
    axes = numbers[0]
    lists = [numbers[1 + i * axes : 1 + (i + 1) * axes] for i in range(4)]
    return Packed(weight, bias, (*lists, numbers[1 + 4 * axes], bool(numbers[2 + 4 * axes] & 1)))


def current_values(stored: StoredObject, live: Any) -> Iterator[tuple[StoredTensor | StoredObject, Any]]:
    """The parts of a stored state that are weights, each with what the module now has for it."""
    kind, state = custom_class(stored), stored.state
    if kind == CELL:
        yield from zip(untagged(state[4]), (live.input, live.hidden), strict=True)
        # The state holds the biases a second time, and these copies are the ones that a cell reports.
        yield from zip(untagged(state[1]), (live.input.bias, live.hidden.bias), strict=False)
        return
    weights: tuple[Any, ...]
    if kind == EMBEDDING:
        weights = (untagged(state[1])[0], None)
    elif kind == LINEAR or isinstance(state[0], StoredTensor):
        weights = state[:2]
    elif state[0] == "2":
        weights = (untagged(state[1])[1], untagged(state[2])[0])
    else:
        weights = tuple(untagged(state[2])[1:3])
    yield from (pair for pair in zip(weights, Packed.unpacked(live), strict=True) if pair[0] is not None)
