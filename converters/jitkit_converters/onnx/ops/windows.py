"""Where the sliding windows of convolution and pooling lie."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jitkit_converters.onnx.ops.arguments import Ints

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window(NamedTuple):
    """One entry for each spatial axis. A tuple, since one is made at every call of every convolution."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        amounts = last_axis_first(self.before, self.after)
        return F.pad(x, amounts, value=value) if any(amounts) else x

    def counts(self, sizes: Sequence[int], ceil_mode: int) -> list[int]:
        """How many windows fit along each axis."""
        counts = []
        for size, span, stride, before, after in zip(
            sizes, self.spans, self.strides, self.before, self.after, strict=True
        ):
            count = (size + before + after - span + (stride - 1 if ceil_mode else 0)) // stride + 1
            # Rounding up never adds a window that starts in the padding.
            counts.append(count - 1 if ceil_mode and (count - 1) * stride >= size + before else count)
        return counts

    def covering(self, sizes: Sequence[int], ceil_mode: int) -> "Window":
        """The same windows, with the padding extended to the end of the last."""
        if not ceil_mode:
            return self
        ends = [(n - 1) * s + span for n, s, span in zip(self.counts(sizes, 1), self.strides, self.spans, strict=True)]
        needed = [end - size - before for end, size, before in zip(ends, sizes, self.before, strict=True)]
        return self._replace(after=needed)

    def patches(self, padded: Tensor) -> Tensor:
        """[batch, channels, *positions, values in a window]"""
        for axis, (span, stride, dilation) in enumerate(zip(self.spans, self.strides, self.dilations, strict=True)):
            padded = padded.unfold(axis + 2, span, stride)[..., ::dilation]
        return padded.flatten(-len(self.kernel))


def last_axis_first(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Padding in the order that torch takes it."""
    return [amount for pair in zip(reversed(before), reversed(after), strict=True) for amount in pair]


def split_padding(totals: Sequence[int], auto_pad: AutoPad) -> tuple[list[int], list[int]]:
    halves = [total // 2 for total in totals]
    rests = [total - half for total, half in zip(totals, halves, strict=True)]
    return (halves, rests) if auto_pad == "SAME_UPPER" else (rests, halves)


def even_padding(rank: int, pads: Ints, auto_pad: AutoPad) -> Any:
    """The padding for a torch kernel if the attributes alone give it, which spares most calls the cost of `place`."""
    if auto_pad != "NOTSET":
        return None
    return [0] * rank if not pads else pads[:rank] if pads[:rank] == pads[rank:] else None


def place(
    sizes: Sequence[int], kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> Window:
    rank = len(kernel)
    pads = list(pads) if pads and auto_pad != "VALID" else [0] * (2 * rank)
    window = Window(list(kernel), list(strides or [1] * rank), list(dilations or [1] * rank), pads[:rank], pads[rank:])
    if not auto_pad.startswith("SAME"):
        return window
    totals: list[Any] = [
        span - 1 if stride == 1 else torch.sym_max(0, span - 1 - (size - 1) % stride)
        for size, stride, span in zip(sizes, window.strides, window.spans, strict=True)
    ]
    before, after = split_padding(totals, auto_pad)
    return window._replace(before=before, after=after)
