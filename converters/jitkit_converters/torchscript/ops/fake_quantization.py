"""Quantized tensors as floats that lie on a grid, so that gradients pass straight through the rounding."""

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
class Grid:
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

    def snap(self, x: Tensor) -> Tensor:
        """`x` rounded to the grid. The gradient is that of clamping to its range."""
        exact = self.values(self.levels(x.detach()))
        if x.requires_grad:
            low, high = ((end - self.zero_point) * self.scale for end in RANGES[self.code])
            inside = (x >= low - self.scale) & (x <= high + self.scale)
            exact = exact + torch.where(inside, x - x.detach(), 0)
        return on_grid(exact, self)

    def covering(self, weight: Tensor) -> Grid:
        """This grid, with steps made just so much wider that it holds weights which training has moved."""
        low, high = RANGES[self.code]
        room = torch.where(weight > 0, high - self.zero_point, self.zero_point - low)
        needed = weight.detach().abs() / (room + 0.5).clamp(min=1)
        spread = [axis for axis in range(weight.dim()) if self.scale.dim() == 0 or self.scale.shape[axis] == 1]
        needed = needed.amax(spread, keepdim=self.scale.dim() > 0) if spread else needed
        return replace(self, scale=torch.maximum(self.scale, needed))


def on_grid(x: Tensor, grid: Grid | None) -> Tensor:
    x.__dict__["grid"] = grid
    return x


def grid_of(x: Any) -> Grid | None:
    return x.__dict__.get("grid") if isinstance(x, Tensor) else None


class Packed(nn.Module):
    """The weights of one quantized layer, as float parameters."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    scale: Tensor | None
    zero_point: Tensor | None
    _jitkit_methods: ClassVar[dict[str, str]] = {"unpack": "unpacked"}
    """Those that stored code may call."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, settings: tuple[Any, ...] = ()) -> None:
        """A `weight` that is on no grid is rounded to float16. `settings` are those of a convolution."""
        super().__init__()
        grid = grid_of(weight)
        self.weight = nn.Parameter(weight.detach())
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach()))
        self.register_buffer("scale", grid.scale if grid else None, persistent=False)
        self.register_buffer("zero_point", grid.zero_point if grid else None, persistent=False)
        self.code = grid.code if grid else None
        self.settings = settings
        self.training = False

    def grid(self) -> Grid | None:
        if self.code is None or self.scale is None or self.zero_point is None:
            return None
        scale, zero_point = self.scale, self.zero_point
        if scale.dim() and len(scale) not in (1, len(self.weight)):
            # A new head has other channels, so none of the stored steps belongs to them.
            scale = scale.amin(0, keepdim=True).expand(len(self.weight), *scale.shape[1:])
            zero_point = zero_point[:1].expand_as(scale)
        return Grid(scale, zero_point, self.code).covering(self.weight)

    def rounded_weight(self) -> Tensor:
        grid = self.grid()
        if grid is not None:
            return grid.snap(self.weight)
        return self.weight + (self.weight.half().to(self.weight.dtype) - self.weight).detach()

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        return on_grid(self.weight.detach(), self.grid()), self.bias


class PackedCell(nn.Module):
    """The weights of one direction of one layer of a quantized LSTM or GRU."""

    def __init__(self, input: Packed, hidden: Packed, reduce_range: bool) -> None:
        super().__init__()
        self.input, self.hidden, self.reduce_range = input, hidden, reduce_range
        self.training = False
