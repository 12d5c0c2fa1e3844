"""Convolutions on tiny feature maps as matrix products, which skip the kernel taps that meet only padding.

On a 2 x 2 map, 20 of the 36 taps of a padded 3 x 3 kernel do. oneDNN computes them all, and on such maps slowly.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]


def dense_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """`conv2d` with one group and no dilation. It is fastest with a channels-last weight."""
    y: Tensor = _TapProducts.apply(x, weight, stride, padding)
    return y if bias is None else y + bias[:, None, None]


def depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """`conv2d` with one filter for each channel: a matrix for each, from all input pixels to all output pixels."""
    count, channels, height, width = x.shape
    taps = _tap_of_each_pair((height, width), (weight.shape[2], weight.shape[3]), stride, padding)
    matrices = (weight.flatten(1) @ taps.flatten(1).to(weight)).reshape(channels, height * width, -1)
    y = _Transposed.apply(x.permute(0, 2, 3, 1).reshape(-1, channels)).view(channels, count, -1).bmm(matrices)
    y = _Transposed.apply(y.view(channels, -1)).view(count, *taps.shape[2:], channels).permute(0, 3, 1, 2)
    return y if bias is None else y + bias[:, None, None]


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
    """With channels last, the taps of a kernel row and the pixels under them are two strided matrices, so each
    kernel row and output column is one product, without a copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        rows, kernel = x.permute(2, 0, 3, 1).contiguous(), weight.permute(0, 2, 3, 1).contiguous()
        height, width = ((x.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in (0, 1))
        y = x.new_zeros(width, height, len(x), len(weight))
        columns = list(_column_spans(x.shape[3], width, weight.shape[3], stride[1], padding[1], x.shape[1]))
        spans = list(_row_spans(x.shape[2], height, weight.shape[2], stride[0], padding[0]))
        for tap, inputs, outputs in spans:
            pixels, taps = _as_matrix(rows[inputs]), kernel[:, tap].flatten(1)
            for column, under, used in columns:
                y[column, outputs].flatten(0, 1).addmm_(pixels[:, under], taps[:, used].T)
        ctx.save_for_backward(x, kernel)
        ctx.spans = spans, columns
        return y.permute(2, 3, 1, 0).clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, kernel), (spans, columns) = ctx.saved_tensors, ctx.spans
        rows, y = x.permute(2, 0, 3, 1).contiguous(), gradients[0].permute(3, 2, 0, 1).contiguous()
        to_rows = torch.zeros_like(rows) if ctx.needs_input_grad[0] else None
        to_kernel = torch.zeros_like(kernel) if ctx.needs_input_grad[1] else None
        for tap, inputs, outputs in spans:
            pixels, taps = _as_matrix(rows[inputs]), kernel[:, tap].flatten(1)
            to_pixels = torch.zeros_like(pixels)
            for column, under, used in columns:
                piece = y[column, outputs].flatten(0, 1)
                if to_kernel is not None:
                    to_kernel[:, tap].flatten(1)[:, used].addmm_(piece.T, pixels[:, under])
                if to_rows is not None:
                    to_pixels[:, under].addmm_(piece, taps[:, used])
            if to_rows is not None:
                to_rows[inputs] += to_pixels.view(-1, *rows.shape[1:])
        return (
            None if to_rows is None else to_rows.permute(1, 3, 0, 2).contiguous(memory_format=torch.channels_last),
            None if to_kernel is None else to_kernel.permute(0, 3, 1, 2),
            None,
            None,
        )


def _as_matrix(rows: Tensor) -> Tensor:
    return rows.reshape(rows.shape[0] * rows.shape[1], -1)


def _row_spans(size: int, outputs: int, kernel: int, stride: int, padding: int) -> Iterator[tuple[int, slice, slice]]:
    """Each kernel row that meets the image, with the input rows that it meets and the output rows that they reach."""
    for tap in range(kernel):
        reached = [row for row in range(outputs) if 0 <= row * stride - padding + tap < size]
        if reached:
            first, last = (row * stride - padding + tap for row in (reached[0], reached[-1]))
            yield tap, slice(first, last + 1, stride), slice(reached[0], reached[-1] + 1)


def _column_spans(
    size: int, outputs: int, kernel: int, stride: int, padding: int, channels: int
) -> Iterator[tuple[int, slice, slice]]:
    """Each output column, with the parts of an input row and of a kernel row that meet there."""
    for column in range(outputs):
        start = column * stride - padding
        first, end = max(start, 0), min(start + kernel, size)
        if first < end:
            yield (
                column,
                slice(first * channels, end * channels),
                slice((first - start) * channels, (end - start) * channels),
            )
