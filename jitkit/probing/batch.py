"""Which axis counts samples, and a call's arguments seen along it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.state import find_state
from jitkit.probing.running import failure_on, tensors_in
from jitkit.probing.values import draw
from jitkit_converters.protocol import Axis, ValueSpec
from jitkit_converters.torch_compat import tree_map_only

_NO_TENSOR = torch.zeros(())


def names_batch(axis: Axis, tentative: bool = False) -> bool:
    """A small n or a b may as well be a length, so they count only where the guess is then tried on the model."""
    return isinstance(axis, str) and (axis == "N" or "batch" in axis.lower() or (tentative and axis in ("n", "b", "B")))


def batch_axes(shape: Sequence[Axis], stored: int | None = None, tentative: bool = False) -> list[int]:
    """The axes of an input's declared shape that may be the batch, the likeliest first.

    In a file that is fixed at a `stored` batch size they have that size. Otherwise a name decides, if one says so.
    """
    if stored is not None:
        return [axis for axis, size in enumerate(shape[:2]) if size == stored or (axis == 0 and type(size) is not int)]
    if named := [axis for axis, size in enumerate(shape) if names_batch(size, tentative)]:
        return named[:1]
    # Recurrent inputs and states are [steps or layers, batch, features].
    if len(shape) == 3 and isinstance(shape[0], int) and shape[0] != 1 and not isinstance(shape[1], int):
        return [1, 0]
    return [0, 1][: len(shape)]


def output_axis(shape: Sequence[int], stored: int) -> int | None:
    if shape and shape[0] == stored:
        return 0
    # Recurrent states are [layers, batch, features].
    return 1 if len(shape) > 1 and shape[1] == stored and (stored > 1 or len(shape) > 2) else None


@dataclass(frozen=True)
class Batch:
    """A call's arguments, with the batch axis of each; None marks one that all samples share."""

    values: tuple[Any, ...]
    axes: tuple[int | None, ...]
    size: Any
    """An int, or a symbol for one while the model is being exported."""

    @staticmethod
    def of(values: Sequence[Any], specs: Sequence[ValueSpec], stored: int | None = None) -> Batch | None:
        """None where no argument has a batch axis. `stored` is the batch size that the file is fixed at."""
        shapes = [spec.shape for spec in specs] + [None] * len(values)
        options = [_possible_axes(value, shape, stored) for value, shape in zip(values, shapes, strict=False)]
        size = next((_first_tensor(v).shape[axes[0]] for v, axes in zip(values, options, strict=True) if axes), None)
        if size is None:
            return None
        chosen = [
            next((axis for axis in axes if _first_tensor(value).shape[axis] == size), None)
            for value, axes in zip(values, options, strict=True)
        ]
        return Batch(tuple(values), tuple(chosen), size)

    def mapped(self, change: Callable[[Tensor, int], Tensor], size: int) -> Batch:
        def each(value: Any, axis: int | None) -> Any:
            if axis is None:
                return value
            return tree_map_only(Tensor, lambda leaf: change(leaf, axis) if leaf.dim() > axis else leaf, value)

        return replace(self, values=tuple(map(each, self.values, self.axes)), size=size)

    def rows(self, start: int, count: int) -> Batch:
        """These samples; the last one is repeated where the batch runs out."""
        index = torch.arange(start, start + count).clamp(max=self.size - 1)
        return self.mapped(lambda tensor, axis: tensor.index_select(axis, index.to(tensor.device)), count)

    def made_up(self, size: int) -> Batch:
        """Samples like these that surely differ from each other, so that mixing them up would show."""
        generator = torch.Generator().manual_seed(0)

        def drawn(tensor: Tensor, axis: int) -> Tensor:
            shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
            # Levels far apart and of both signs, so that a branch or a maximum over the whole batch shows too.
            levels = torch.tensor([1, -8, 0.25, 3])[torch.arange(size) % 4].view(size, *[1] * (len(shape) - axis - 1))
            is_real = tensor.is_floating_point() or tensor.is_complex()
            if is_real and tensor.dim() == 1 and tensor is not _first_tensor(self.values):
                return draw(shape, tensor, generator, (0.5, 1.5))  # A setting, such as a speed that divides.
            return draw(shape, tensor, generator, (0, levels) if is_real else None)

        return self.mapped(drawn, size)


def several_samples(model: nn.Module, inputs: tuple[Any, ...], count: int) -> Batch | None:
    """`count` made-up samples like `inputs`; None if the model does not take them."""
    state = find_state(model)
    batch = Batch.of(inputs, state.loaded.signature.inputs if state else ())
    if batch is None or not isinstance(inputs[0], Tensor) or inputs[0].dim() < 2:
        return None
    with suppress(RuntimeError):  # An empty tensor has no integers to draw from.
        batch = batch.made_up(count)
        return None if failure_on(model, batch.values) else batch
    return None


def _possible_axes(value: Any, declared: tuple[Axis, ...] | None, stored: int | None) -> list[int]:
    rank = _first_tensor(value).dim()
    if declared is None or len(declared) != rank:
        return [0][:rank]
    return batch_axes(declared, stored)[: 2 if stored else 1]


def _first_tensor(value: Any) -> Tensor:
    return next(iter(tensors_in(value)), _NO_TENSOR)
