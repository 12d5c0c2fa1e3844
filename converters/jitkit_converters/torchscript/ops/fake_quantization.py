"""Fake quantization: quantized tensors as rounded floats, with a straight-through gradient."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

RANGES = {12: (-128, 127), 13: (0, 255), 14: (-(1 << 31), (1 << 31) - 1)}
"""By TorchScript's numbers for qint8, quint8 and qint32."""
CODES = {torch.int8: 12, torch.uint8: 13, torch.int32: 14}
QUINT8 = 13


@dataclass(frozen=True)
class QuantParams:
    """The values `(level - zero_point) * scale`. Both are numbers, or tensors that broadcast over the values."""

    scale: Any
    zero_point: Any
    code: int = QUINT8

    def levels(self, x: Tensor) -> Tensor:
        shifted = x * (1 / self.scale)
        # Embeddings have fractional zero points, which count before the rounding.
        if isinstance(self.zero_point, Tensor) and self.zero_point.is_floating_point():
            return (shifted + self.zero_point).round().clamp(*RANGES[self.code])
        return (shifted.round() + self.zero_point).clamp(*RANGES[self.code])

    def values(self, levels: Tensor) -> Tensor:
        return (levels - self.zero_point) * self.scale

    def fake_quantize(self, x: Tensor) -> Tensor:
        """The gradient is that of clamping to the range."""
        exact = self.values(self.levels(x.detach()))
        if x.requires_grad:
            low, high = ((end - self.zero_point) * self.scale for end in RANGES[self.code])
            inside = (x >= low - self.scale) & (x <= high + self.scale)
            exact = exact + torch.where(inside, x - x.detach(), 0)
        return with_qparams(exact, self)

    def covering(self, weight: Tensor) -> QuantParams:
        """These, with the scale made just so much larger that the range holds weights which training has moved."""
        low, high = RANGES[self.code]
        room = torch.where(weight > 0, high - self.zero_point, self.zero_point - low)
        needed = weight.detach().abs() / (room + 0.5).clamp(min=1)
        spread = [axis for axis in range(weight.dim()) if self.scale.dim() == 0 or self.scale.shape[axis] == 1]
        needed = needed.amax(spread, keepdim=self.scale.dim() > 0) if spread else needed
        return replace(self, scale=torch.maximum(self.scale, needed))


def with_qparams(x: Tensor, qparams: QuantParams | None) -> Tensor:
    x.__dict__["qparams"] = qparams
    return x


def qparams_of(x: Any) -> QuantParams | None:
    return x.__dict__.get("qparams") if isinstance(x, Tensor) else None


class Packed(nn.Module):
    """The weights of one quantized layer, as float parameters."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    scale: Tensor | None
    zero_point: Tensor | None
    _jitkit_methods: ClassVar[dict[str, str]] = {"unpack": "unpacked"}
    """Those that stored code may call."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, settings: tuple[Any, ...] = ()) -> None:
        """A `weight` that is not quantized is rounded to float16. `settings` are those of a convolution."""
        super().__init__()
        qparams = qparams_of(weight)
        self.weight = nn.Parameter(weight.detach())
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach()))
        self.register_buffer("scale", qparams.scale if qparams else None, persistent=False)
        self.register_buffer("zero_point", qparams.zero_point if qparams else None, persistent=False)
        self.code = qparams.code if qparams else None
        self.settings = settings
        self.training = False

    def qparams(self) -> QuantParams | None:
        if self.code is None or self.scale is None or self.zero_point is None:
            return None
        scale, zero_point = self.scale, self.zero_point
        if scale.dim() and len(scale) not in (1, len(self.weight)):
            # A new head has other channels, so none of the stored scales belongs to them.
            scale = scale.amin(0, keepdim=True).expand(len(self.weight), *scale.shape[1:])
            zero_point = zero_point[:1].expand_as(scale)
        return QuantParams(scale, zero_point, self.code).covering(self.weight)

    def rounded_weight(self) -> Tensor:
        qparams = self.qparams()
        if qparams is not None:
            return qparams.fake_quantize(self.weight)
        return self.weight + (self.weight.half().to(self.weight.dtype) - self.weight).detach()

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        return with_qparams(self.weight.detach(), self.qparams()), self.bias


class PackedCell(nn.Module):
    """The weights of one direction of one layer of a quantized LSTM or GRU."""

    def __init__(self, input: Packed, hidden: Packed, reduce_range: bool) -> None:
        super().__init__()
        self.input, self.hidden, self.reduce_range = input, hidden, reduce_range
        self.training = False
