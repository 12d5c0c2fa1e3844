"""Running a file that is fixed at one batch size at any other.

A reader's repair of the stored shapes is a guess. It is used only after it has given the same outputs as the
unrepaired code does at the stored size. Otherwise that code is mapped over the batch, or run piece by piece.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from jitkit.core.difference import difference
from jitkit.core.intercept import StoredStatistics
from jitkit.probing.padding import with_padding
from jitkit_converters.batch import running_batch
from jitkit_converters.protocol import Finding, ValueSpec
from jitkit_converters.torch_compat import tree_leaves, tree_map

Forward = Callable[..., Any]
Method = Literal["free", "stored", "repaired", "mapped", "looped"]
"""The code runs unrepaired where it is "free" after all, and as "stored" where its first axis is no batch."""


@dataclass(frozen=True)
class Batch:
    """A call's arguments, with the batch axis of each; None marks one that all samples share."""

    values: tuple[Any, ...]
    axes: tuple[int | None, ...]
    size: Any
    """An int, or a symbol for one while the model is being exported."""

    @staticmethod
    def of(values: Sequence[Any], specs: Sequence[ValueSpec], stored: int) -> Batch | None:
        """None where no argument has a batch axis."""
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
            return tree_map(lambda leaf: change(leaf, axis) if _has_axis(leaf, axis) else leaf, value)

        return replace(self, values=tuple(map(each, self.values, self.axes)), size=size)

    def rows(self, start: int, count: int) -> Batch:
        """These samples; the last one is repeated where the batch runs out."""
        index = torch.arange(start, start + count).clamp(max=self.size - 1)
        return self.mapped(lambda tensor, axis: tensor.index_select(axis, index.to(tensor.device)), count)

    def made_up(self, size: int) -> Batch:
        """Samples like these that surely differ from each other, so that mixing them up would show."""
        generator = torch.Generator().manual_seed(0)
        return self.mapped(lambda tensor, axis: _random_like(tensor, axis, size, generator), size)


def run(method: Method, forward: Forward, batch: Batch, stored: int) -> Any:
    if method == "repaired":
        with running_batch(batch.size):
            return forward(*batch.values)
    with running_batch(None):
        if method in ("free", "stored"):
            return forward(*batch.values)
        # Statistics of one sample are not those of the batch, so the stored ones are the only sound choice.
        with StoredStatistics():
            return _mapped(forward, batch) if method == "mapped" else looped(forward, batch, stored)


def choose_method(forward: Forward, example: Batch, stored: int, tolerance: float) -> Method | None:
    """The fastest method that equals the stored code. `forward` must be in eval mode.

    None where that code fails on pieces of `example`: its first axis is no batch, or it is no valid input.
    """
    for probe in (example.made_up(stored + 2), example.rows(0, stored + 2)):
        with suppress(Exception):  # Stored code can raise anything, and may refuse made-up values.
            pieces = _pieces(forward, probe, stored)
            break
    else:
        return None
    if padded := with_padding(probe.values, lambda values: _pieces(forward, replace(probe, values=values), stored)):
        probe = replace(probe, values=padded)
        pieces = _pieces(forward, probe, stored)
    if stored > 1 and not _samples_are_independent(forward, probe, stored, tolerance):
        return "stored"
    for method in ("free", "repaired"):
        if _holds(method, forward, probe, pieces, stored, tolerance):
            return method
    try:
        if stored == 1 and difference(run("mapped", forward, probe, 1), _join(pieces, 1, probe.size)).within(tolerance):
            return "mapped"
    except Exception:  # vmap refuses control flow, and many operators, each with its own kind of error.
        pass
    return "looped"


def findings_for(method: Method, stored: int) -> list[Finding]:
    return [] if method == "free" else [_finding(method, stored)]


def _finding(method: Method, stored: int) -> Finding:
    fixed = f"The file is fixed at a batch of {stored}"
    if method == "stored":
        return Finding(
            "batch_fixed",
            f"The file may be fixed at a size of {stored} in its first axis, whose rows depend on each other. "
            "It runs exactly as stored: keep to that size.",
        )
    if method == "repaired":
        return Finding("batch_repaired", f"{fixed}. It now takes any batch size, checked against single samples.")
    how = "mapped over the batch" if method == "mapped" else "run once for each piece of a batch, which is slow"
    return Finding(
        "batch_mapped",
        f"{fixed} in a way that cannot be repaired, so it is {how}. Any batch size works; "
        "BatchNorm keeps its stored statistics in training.",
    )


def looped(forward: Forward, batch: Batch, stored: int) -> Any:
    return _join(_pieces(forward, batch, stored), stored, int(batch.size))


def _pieces(forward: Forward, batch: Batch, stored: int) -> list[Any]:
    with running_batch(None):
        return [forward(*batch.rows(start, stored).values) for start in range(0, int(batch.size), stored)]


def _join(pieces: list[Any], stored: int, size: int) -> Any:
    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0] if all(part == parts[0] for part in parts) else list(parts)
        axis = _output_axis(parts[0].shape, stored)
        if axis is None:
            return torch.stack(parts) if len(parts) > 1 else parts[0]
        return torch.cat(parts, axis).narrow(axis, 0, size)

    return tree_map(join, *pieces)


def _mapped(forward: Forward, batch: Batch) -> Any:
    def join(stacked: Tensor) -> Tensor:
        axis = _output_axis(stacked.shape[1:], 1)
        return stacked if axis is None else stacked.movedim(0, axis).squeeze(axis + 1)

    if isinstance(batch.size, int) and batch.size == 1:
        return forward(*batch.values)
    singles = batch.mapped(lambda tensor, axis: tensor.unsqueeze(axis + 1), batch.size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*performance drop.*")
        return tree_map(join, torch.vmap(forward, batch.axes, randomness="different")(*singles.values))


def _holds(method: Method, forward: Forward, probe: Batch, pieces: list[Any], stored: int, tolerance: float) -> bool:
    # Two sizes, because a wrong guess can pass at one that happens to equal another axis.
    for size in (probe.size, probe.size - 1):
        try:
            outputs = tree_leaves(run(method, forward, probe.rows(0, size), stored))
        except Exception:  # Stored code can raise anything.
            return False
        needed = pieces[: -(-size // stored)]
        columns = list(zip(*map(tree_leaves, needed), strict=True))
        if len(outputs) != len(columns):
            return False
        for output, parts in zip(outputs, columns, strict=True):
            if not any(difference(output, way).within(tolerance) for way in _ways_to_join(parts, stored, size)):
                return False
    return True


def _ways_to_join(parts: tuple[Any, ...], stored: int, size: int) -> list[Any]:
    ways = [_join(list(parts), stored, size)]
    if isinstance(parts[0], Tensor):
        axes = [axis for axis, length in enumerate(parts[0].shape) if length == stored]
        ways += [torch.cat(parts, axis).narrow(axis, 0, size) for axis in axes[1:]]
        if not axes and all(torch.equal(part, parts[0]) for part in parts):
            ways.append(parts[0])
    return ways


def _samples_are_independent(forward: Forward, probe: Batch, stored: int, tolerance: float) -> bool:
    """Whether the first axis is a batch at all: in a trace of a recurrent net it may be time."""
    before, after = (tree_leaves(_pieces(forward, probe.rows(start, stored), stored)[0]) for start in (0, 1))
    for first, second in zip(before, after, strict=True):
        if isinstance(first, Tensor):
            axis = _output_axis(first.shape, stored)
            if axis is not None:
                first, second = first.narrow(axis, 1, stored - 1), second.narrow(axis, 0, stored - 1)
            if not difference(first, second).within(tolerance):
                return False
    return True


def _output_axis(shape: Sequence[int], stored: int) -> int | None:
    if shape and shape[0] == stored:
        return 0
    # Recurrent states are [layers, batch, features].
    return 1 if len(shape) > 1 and shape[1] == stored and (stored > 1 or len(shape) > 2) else None


def _possible_axes(value: Any, declared: tuple[Any, ...] | None, stored: int) -> list[int]:
    tensor = _first_tensor(value)
    if tensor.dim() == 0:
        return []
    if declared is None or len(declared) != tensor.dim():
        return [0]
    return [axis for axis, size in enumerate(declared[:2]) if size == stored or (axis == 0 and type(size) is not int)]


def _first_tensor(value: Any) -> Tensor:
    return next((leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)), _NO_TENSOR)


_NO_TENSOR = torch.zeros(())


def _has_axis(value: Any, axis: int) -> bool:
    return isinstance(value, Tensor) and value.dim() > axis


def _random_like(tensor: Tensor, axis: int, size: int, generator: torch.Generator) -> Tensor:
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    if tensor.is_floating_point() or tensor.is_complex():
        # Levels far apart and of both signs, so that a branch or a maximum over the whole batch shows too.
        levels = torch.tensor([1, -8, 0.25, 3])[torch.arange(size) % 4].reshape(size, *[1] * (tensor.dim() - axis - 1))
        return (torch.rand(shape, generator=generator) * levels).to(tensor)
    # Only the caller's own integers are known to be valid, as indices for instance.
    valid = tensor.detach().flatten().cpu()
    return valid[torch.randint(len(valid), shape, generator=generator)].to(tensor.device)
