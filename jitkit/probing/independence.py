"""Whether a sample's outputs are its own, whatever else is in its batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitkit.core.difference import difference
from jitkit.probing.batch import Batch, output_axis
from jitkit_converters.torch_compat import tree_leaves


def sample_dependence(forward: Callable[..., Any], batch: Batch, fixed_size: int | None = None) -> float:
    """How far the outputs move, as a share of the largest, when samples lose their neighbours.

    Each sample runs alone; where `forward` takes only a `fixed_size`, all move up by one place instead.
    """

    def outputs(start: int, count: int) -> list[Any]:
        return tree_leaves(forward(*batch.rows(start, count).values))

    if fixed_size is not None:
        # A maximum over the rows may survive the shift, so the first also runs among copies of itself.
        copies = tree_leaves(forward(*batch.rows(0, 1).rows(0, fixed_size).values))
        triples = zip(outputs(0, fixed_size), outputs(1, fixed_size), copies, strict=True)
        gaps = [_gap_after_shift(*each, fixed_size) for each in triples if isinstance(each[0], Tensor)]
        return max(gaps, default=0.0)
    return _gap(
        forward(*batch.rows(0, batch.size).values), [forward(*batch.rows(i, 1).values) for i in range(batch.size)]
    )


def _gap(whole: Any, parts: list[Any]) -> float:
    if isinstance(whole, Tensor):
        return min((difference(whole, joined).relative for joined in _ways_to_join(parts)), default=torch.inf)
    if not isinstance(whole, list | tuple | dict):
        return 0.0
    if any(len(part) != len(whole) for part in parts):  # An entry for each sample.
        return difference(whole, parts).relative
    keys = whole if isinstance(whole, dict) else range(len(whole))
    return max((_gap(whole[key], [part[key] for part in parts]) for key in keys), default=0.0)


def _gap_after_shift(before: Tensor, after: Tensor, copies: Tensor, size: int) -> float:
    axis = output_axis(before.shape, size)
    if axis is None or not before.shape == after.shape == copies.shape:
        return difference([after, copies], [before, before]).relative
    return difference(torch.cat([copies.narrow(axis, 0, 1), after.narrow(axis, 0, size - 1)], axis), before).relative


def _ways_to_join(parts: list[Tensor]) -> list[Tensor]:
    first = parts[0]
    if any(part.shape != first.shape for part in parts):
        return [torch.cat(parts)] if all(part.shape[1:] == first.shape[1:] for part in parts) else []
    ways = [torch.stack(parts), *(torch.cat(parts, axis) for axis in range(first.dim()))]
    return [*ways, first] if all(torch.equal(part, first) for part in parts) else ways
