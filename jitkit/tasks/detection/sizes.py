"""Which sizes in a model's code count its classes.

Their values cannot tell, as 80 may be the classes or the side of a grid. So the last class's weights are made NaN for
one run, and each reshape, split and slice shows along which axis, and how often, that class passes through it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from jitkit.core.intercept import call_name
from jitkit.core.isolation import evaluating
from jitkit.probing.running import tensors_in
from jitkit_converters.resizing import OPEN_END, Kind, SizeChanges, Sizes

_RESHAPES = ("view", "reshape", "_unsafe_view", "expand")
_REDUCTIONS = ("max", "amax", "sum", "mean")


def size_changes(
    model: nn.Module, image: Tensor, last_class: Mapping[str, tuple[int, Tensor]], old: int, new: int
) -> SizeChanges:
    """`last_class` has, for each class tensor, an axis and which rows along it make the last of the `old` classes."""
    marked = {name: model.get_parameter(name).detach().clone() for name in last_class}
    for name, (axis, rows) in last_class.items():
        marked[name].movedim(axis, 0)[rows] = torch.nan
    watch = _Watch(new - old, old == 1)
    with evaluating(model), suppress(Exception):  # Code that picks boxes may stumble over NaN, after all that counts.
        with watch:
            returned = functional_call(model, marked, (image,))
        for output in tensors_in(returned):
            watch.shape(output)
    return SizeChanges(watch.growth)


class _Watch(TorchFunctionMode):
    def __init__(self, step: int, one_class: bool) -> None:
        super().__init__()
        self.growth: dict[tuple[Kind, Sizes], Sequence[int]] = {}
        self._step, self._one_class = step, one_class

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = call_name(function), function(*args, **(kwargs or {}))
        if not (args and isinstance(x := args[0], Tensor) and x.is_floating_point()):
            return result
        if name in ("softmax", "log_softmax"):  # It would spread the mark over all classes.
            return result.nan_to_num().masked_fill(x.isnan(), torch.nan)
        if name in _REDUCTIONS:
            return function(x.nan_to_num(), *args[1:], **(kwargs or {}))
        if name in _RESHAPES:
            self.shape(result)
        elif name in ("split", "split_with_sizes") and (marks := self._marks(x)):
            lengths = tuple(part.shape[marks[0]] for part in result)
            if sum(lengths) == len(marks[1]):
                self._note("parts", lengths, [int(part.sum()) for part in marks[1].split(lengths)])
        elif name == "slice":
            self._slice(x, *[*args[1:4], None, None][:3])
        elif name == "__getitem__":
            index = [each for each in (args[1] if isinstance(args[1], tuple) else [args[1]]) if each is not None]
            skipped = 0
            for place, each in enumerate(index):
                skipped += (x.dim() - len(index)) * (each is ...)
                if isinstance(each, slice):
                    self._slice(x, place + skipped, each.start, each.stop)
        return result

    def shape(self, tensor: Tensor) -> None:
        if marks := self._marks(tensor):
            counts = [int(marks[1].sum()) * (axis == marks[0]) for axis in range(tensor.dim())]
            self._note("shape", tuple(tensor.shape), counts)

    def _slice(self, x: Tensor, axis: int | None, start: int | None, end: int | None) -> None:
        if (marks := self._marks(x)) and marks[0] == (axis or 0) % x.dim():
            bounds = int(start or 0), OPEN_END if end is None else min(int(end), OPEN_END)
            counts = [-marks[1][at:].sum() if at < 0 else marks[1][:at].sum() * (at < OPEN_END) for at in bounds]
            self._note("range", bounds, list(map(int, counts)))

    def _note(self, kind: Kind, sizes: Sizes, counts: list[int]) -> None:
        if any(counts):
            self.growth.setdefault((kind, sizes), [count * self._step for count in counts])

    def _marks(self, tensor: Tensor) -> tuple[int, Tensor] | None:
        """The axis that has the classes, and where the last class is along it."""
        if not tensor.is_floating_point() or not (marked := tensor.isnan()).any():
            return None
        along = [marked.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(tensor.shape)]
        axes = [axis for axis, each in enumerate(along) if not each.all()]
        if not axes and self._one_class:
            axes = [axis for axis, size in enumerate(tensor.shape) if size == 1 and axis][-1:]
        return (axes[0], along[axes[0]]) if len(axes) == 1 else None
