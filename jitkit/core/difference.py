"""How far apart two results of a model are."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitkit_converters.torch_compat import tree_leaves

_NOISE = 1e-6  # Outputs that should be zero carry rounding errors of the larger values that cancelled.


@dataclass(frozen=True)
class Difference:
    absolute: float
    relative: float
    """The largest difference within one output, as a share of that output's largest value."""

    def __str__(self) -> str:
        return f"{self.absolute:.3g}, which is {self.relative:.3g} of the largest output"

    def within(self, tolerance: float) -> bool:
        return self.relative <= tolerance or self.absolute <= _NOISE


def difference(actual: Any, expected: Any) -> Difference:
    """Compares tensors and numbers in any nesting. Another count or shape of outputs is infinitely far off."""
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    if len(ours) != len(theirs):
        return Difference(math.inf, math.inf)
    parts = [_leaf_difference(a, b) for a, b in zip(ours, theirs, strict=True)]
    return Difference(
        max((part.absolute for part in parts), default=0.0),
        max((part.relative for part in parts if part.absolute > _NOISE), default=0.0),
    )


def _leaf_difference(actual: Any, expected: Any) -> Difference:
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):  # Labels that are strings.
        return Difference(0.0, 0.0) if np.array_equal(actual, expected) else Difference(math.inf, math.inf)
    if not all(isinstance(value, Tensor | int | float) for value in (actual, expected)):
        same = type(actual).__name__ == type(expected).__name__ and (not isinstance(actual, str) or actual == expected)
        return Difference(0.0, 0.0) if same else Difference(math.inf, math.inf)
    a, b = _as_doubles(actual), _as_doubles(expected)
    if a.shape != b.shape:
        return Difference(math.inf, math.inf)
    if not a.numel():
        return Difference(0.0, 0.0)
    equal = (a == b) | (a.isnan() & b.isnan())
    gap = float((a - b).abs().masked_fill(equal, 0).nan_to_num(math.inf, math.inf).max())
    largest = float(b.nan_to_num(0, 0, 0).abs().max())
    return Difference(gap, gap / largest if largest else math.inf if gap else 0.0)


def _as_doubles(value: Tensor | float) -> Tensor:
    tensor = torch.as_tensor(value).detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
