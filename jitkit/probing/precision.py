"""Running a model in float64, even where its code names another dtype, to see how much of a result is rounding."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core import tolerances
from jitkit.core.difference import Difference, difference
from jitkit.probing.noise import held_outputs
from jitkit_converters.torch_compat import TorchDispatchMode, schema_of, tree_map

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}


def is_rounding(gap: Difference, module: nn.Module, inputs: tuple[Any, ...], theirs: Any = None) -> bool:
    """Whether two runtimes may be this far apart, given how far the model's own outputs are from those in float64.

    If the other runtime's outputs, `theirs`, are all but exact, the gap is a fault of torch's kernels instead.
    """
    with suppress(Exception):  # Not every operator has a kernel for float64.
        doubled = copy.deepcopy(module).double()
        with Float64():
            exact = held_outputs(doubled, tree_map(widened, inputs))
        if theirs is not None and difference(theirs, exact).relative < gap.relative / 100:
            return False
        return gap.within(tolerances.TIMES_ROUNDING * difference(held_outputs(module, inputs), exact).relative)
    return False


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class Float64(TorchDispatchMode):
    """Widens casts, constants and fresh tensors. With `smooth`, rounding leaves its input as it is."""

    def __init__(self, smooth: bool = False) -> None:
        super().__init__()
        self.smooth = smooth
        self.rounds = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name.startswith(("round", "fake_quantize", "_fake_quantize", "quantize_")):
            self.rounds = True
        if self.smooth and name in ("round", "round_"):
            return args[0].clone() if name == "round" else args[0]
        # A widened copy would take the change in the original's place.
        if function.is_view or schema_of(function).is_mutable:
            return function(*args, **kwargs)
        return tree_map(widened, function(*tree_map(widened, args), **tree_map(widened, kwargs)))
