"""Convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints
from jitkit_converters.onnx.ops.registry import op
from jitkit_converters.onnx.ops.shapes import along
from jitkit_converters.onnx.ops.windows import AutoPad, even_padding, last_axis_first, place, split_padding

_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def _require_known_rank(w: Tensor) -> None:
    if w.ndim not in _CONVOLUTIONS:
        raise ValueError(f"a convolution over {w.ndim - 2} axes is not implemented")


@op("Conv", since=1, weights=(1, 2))
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Up to three spatial axes"""
    _require_known_rank(w)
    if padding := even_padding(w.ndim - 2, pads, auto_pad):
        ones = [1] * len(padding)
        return _CONVOLUTIONS[w.ndim](x, w, b, tuple(strides or ones), padding, tuple(dilations or ones), group)
    window = place(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    padding = window.before
    if padding != window.after:
        x, padding = window.pad(x), [0] * len(padding)
    return _CONVOLUTIONS[w.ndim](x, w, b, window.strides, padding, window.dilations, group)


@op("ConvTranspose", since=1, weights=(1, 2))
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Up to three spatial axes"""
    _require_known_rank(w)
    sizes, rank = x.shape[2:], x.ndim - 2
    window = place(sizes, w.shape[2:], strides, dilations, pads, "VALID" if auto_pad == "VALID" else "NOTSET")
    before, after, extra = window.before, window.after, list(output_padding or [0] * rank)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else [n * s for n, s in zip(sizes, window.strides, strict=True)]
        totals = [(sizes[i] - 1) * window.strides[i] + extra[i] + window.spans[i] - wanted[i] for i in range(rank)]
        before, after = split_padding([max(total, 0) for total in totals], auto_pad)
        if output_shape:  # SAME alone never lengthens the result, in onnxruntime and in ONNX's shape inference.
            extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    extra = [more + start - end for more, start, end in zip(extra, before, after, strict=True)]
    convolve = _TRANSPOSED[w.ndim]
    if all(0 <= more < stride for more, stride in zip(extra, window.strides, strict=True)):
        return convolve(x, w, b, window.strides, before, extra, group, window.dilations)
    y = convolve(x, w, None, window.strides, 0, 0, group, window.dilations)
    y = F.pad(y, last_axis_first([-n for n in before], [more - n for more, n in zip(extra, before, strict=True)]))
    return y if b is None else y + along(b, 1, y.ndim)


@op("Col2Im", since=18, static=(1, 2))
def col2im(
    x: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = place(image_shape, block_shape, strides, dilations, pads, "NOTSET")
    size = math.prod(image_shape)
    # Padding points at one spare position, which is cut off.
    positions = window.pad(torch.arange(size, device=x.device).reshape(1, 1, *image_shape), size)
    targets = window.patches(positions).movedim(-1, 0).flatten()
    columns = x.unflatten(1, (-1, math.prod(block_shape))).flatten(2)
    image = columns.new_zeros(*columns.shape[:2], size + 1).index_add(2, targets, columns)
    return image[..., :size].unflatten(2, image_shape)
