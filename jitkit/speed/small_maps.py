"""Convolutions on tiny feature maps as matrix products, which skip the kernel taps that meet only padding.

On a 2 x 2 map, 20 of the 36 taps of a padded 3 x 3 kernel do. oneDNN computes them all, and on such maps slowly.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitkit.speed.products import product

Pair = tuple[int, int]


def dense_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """`conv2d` with one group and no dilation. It is fastest with a channels-last weight."""
    if torch.is_autocast_enabled("cpu"):
        return functional.conv2d(x, weight, bias, stride, padding)
    y: Tensor = _TapProducts.apply(x, weight, stride, padding)
    return y if bias is None else y + bias[:, None, None]


def pixel_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """A 1 x 1 kernel on a single pixel, as in squeeze-and-excitation."""
    y = product(x.flatten(1), weight.flatten(1))
    return (y if bias is None else y + bias.to(y.dtype))[:, :, None, None]


def depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """`conv2d` with one filter for each channel: a matrix for each, from all input pixels to all output pixels."""
    count, channels, height, width = x.shape
    taps = _tap_of_each_pair((height, width), (weight.shape[2], weight.shape[3]), stride, padding)
    matrices = (weight.flatten(1) @ taps.flatten(1).to(weight)).reshape(channels, height * width, -1)
    y = _Transposed.apply(x.permute(0, 2, 3, 1).reshape(-1, channels)).view(channels, count, -1).bmm(matrices)
    y = _Transposed.apply(y.view(channels, -1)).view(count, *taps.shape[2:], channels).permute(0, 3, 1, 2)
    return y if bias is None else y + bias.to(y.dtype)[:, None, None]


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # The cached tensor may later be saved for a backward pass.
def _tap_of_each_pair(size: Pair, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    """[tap, input pixel, output row, output column], 1 where that tap joins the two pixels."""
    pixels = torch.eye(size[0] * size[1], device="cpu").reshape(-1, 1, *size)
    taps = torch.eye(kernel[0] * kernel[1], device="cpu").reshape(-1, 1, *kernel)
    return functional.conv2d(pixels, taps, None, stride, padding).transpose(0, 1).contiguous()


class _Transposed(torch.autograd.Function):
    """A contiguous transpose whose gradient is contiguous too. Given anything else, bmm goes matrix by matrix."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        return matrix.T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].T.contiguous()


class _TapProducts(torch.autograd.Function):
    """One product for each tap: the pixels under it, in all samples, times its matrix of weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        size = [(x.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in (0, 1)]
        rows, columns = (_spans(x.shape[2 + i], size[i], weight.shape[2 + i], stride[i], padding[i]) for i in (0, 1))
        ctx.taps = [tuple(zip(*spans, strict=True)) for spans in itertools.product(rows, columns)]
        pixels, kernel = x.permute(2, 3, 0, 1).contiguous(), weight.permute(2, 3, 0, 1)
        y = x.new_zeros(*size, len(x), len(weight))
        for tap, inputs, outputs in ctx.taps:
            y[outputs].add_(product(pixels[inputs].flatten(0, 2), kernel[tap]).view_as(y[outputs]))
        ctx.save_for_backward(x, weight)
        return y.permute(2, 3, 0, 1).clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        pixels, y = (each.permute(2, 3, 0, 1).contiguous() for each in (x, gradients[0]))
        to_pixels = torch.zeros_like(pixels) if ctx.needs_input_grad[0] else None
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for (row, column), inputs, outputs in ctx.taps:
            piece = y[outputs].flatten(0, 2)
            if to_weight is not None:
                to_weight[:, :, row, column] = product(piece.T, pixels[inputs].flatten(0, 2).T)
            if to_pixels is not None:
                to_pixels[inputs].add_(product(piece, weight[:, :, row, column].T).view_as(pixels[inputs]))
        if to_pixels is not None:
            to_pixels = to_pixels.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
        return to_pixels, to_weight, None, None


def _spans(size: int, outputs: int, kernel: int, stride: int, padding: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each tap that meets the image, with the inputs that it meets and the outputs that they reach."""
    for tap in range(kernel):
        reached = [row for row in range(outputs) if 0 <= row * stride - padding + tap < size]
        if reached:
            first, last = (row * stride - padding + tap for row in (reached[0], reached[-1]))
            yield tap, slice(first, last + 1, stride), slice(reached[0], reached[-1] + 1)
