"""Running a file that is fixed at one batch size at any other.

A reader's repair of the stored shapes is a guess. It is used only after it has given the same outputs as the
unrepaired code does at the stored size. Otherwise that code is mapped over the batch, or run piece by piece.
Where the file's own runtime accepts the batch, its answer stands, unless there is evidence against it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitkit.core.difference import difference
from jitkit.core.intercept import StoredStatistics
from jitkit.core.state import BatchMethod
from jitkit.core.tolerances import REPEATED_RUN
from jitkit.probing.batch import Batch, output_axis
from jitkit.probing.independence import sample_dependence
from jitkit.probing.running import tensors_in
from jitkit.probing.values import with_padding
from jitkit_converters.batch import running_batch
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Finding
from jitkit_converters.torch_compat import tree_leaves, tree_map

Forward = Callable[..., Any]


def run(method: BatchMethod, forward: Forward, batch: Batch, stored: int) -> Any:
    if method == "repaired":
        with running_batch(batch.size):
            return forward(*batch.values)
    with running_batch(None):
        if method in ("free", "stored"):
            return forward(*batch.values)
        # Statistics of one sample are not those of the batch, so the stored ones are the only sound choice.
        with StoredStatistics():
            return _mapped(forward, batch) if method == "mapped" else looped(forward, batch, stored)


def answer_stands(forward: Forward, batch: Batch, stored: int, traced: bool) -> bool:
    """Whether the stored code takes `batch`, and nothing shows that its first axis holds samples that it mistreats.

    It is shown by code that ignores all rows but the first, or by a file that is known to be `traced` at the
    `stored` size; and either way only if the outputs have an axis for those rows. Both together need no such axis.
    """
    try:
        forward(*batch.values)
    except Exception:  # Stored code can raise anything.
        return False
    for make in (batch.made_up, partial(batch.rows, 0)):
        with suppress(Exception):  # It may refuse made-up values, and a single row where that is no sample.
            probe = make(batch.size + 3)
            first = forward(*probe.rows(0, stored).values)
            has_axis = [output_axis(output.shape, stored) is not None for output in tensors_in(first)]
            if not traced and not all(has_axis):
                return True
            alone = [first, *(forward(*probe.rows(start, stored).values) for start in (1, 2, 3))]
            if _is_ragged(alone):
                return True
            if traced and any(has_axis):
                return False
            together = (forward(*probe.rows(start, batch.size).values) for start in range(4))
            ignores = all(difference(*pair).within(REPEATED_RUN) for pair in zip(together, alone, strict=True))
            return not ignores or all(difference(each, first).within(REPEATED_RUN) for each in alone)
    return True


def choose_for_state(
    forward: Forward, batch: Batch, stored: int, tolerance: float, *, may_be_free: bool
) -> BatchMethod | None:
    """Each call of `forward` starts from the same state. None where a piece does not give a piece's outputs."""
    probe = batch.made_up(stored + 2)
    pieces = _pieces(forward, probe, stored)
    if may_be_free and _holds("free", forward, probe, pieces, stored, tolerance):
        with suppress(Exception):  # The state may have room for the probe, and none for this batch.
            forward(*batch.values)
            return "free"
    # Against the state of an earlier, larger batch, one row is broadcast.
    outputs = tensors_in(pieces[0])
    return "looped" if any(x.dim() < 2 or output_axis(x.shape, stored) is not None for x in outputs) else None


def choose_method(forward: Forward, example: Batch, stored: int, tolerance: float) -> BatchMethod | None:
    """The fastest method that equals the stored code. `forward` must be in eval mode.

    None where that code fails on pieces of `example`: its first axis is no batch, or it is no valid input.
    """
    for probe in (example.made_up(stored + 2), example.rows(0, stored + 2)):
        with suppress(Exception):  # Stored code can raise anything, and may refuse made-up values.
            pieces = _pieces(forward, probe, stored)
            break
    else:
        return None
    # A detector that finds nothing in the probe shows nothing of how it takes a batch.
    if _is_ragged(pieces) or (stored == 1 and not any(map(Tensor.numel, tensors_in(pieces)))):
        return "looped" if stored == 1 else "stored"
    if padded := with_padding(probe.values, lambda values: _pieces(forward, replace(probe, values=values), stored)):
        probe = replace(probe, values=padded)
        pieces = _pieces(forward, probe, stored)
    with running_batch(None):
        # In a trace of a recurrent net, the first axis may be time.
        if stored > 1 and sample_dependence(forward, probe, stored) > tolerance:
            return "stored"
    for method in ("free", "repaired"):
        if _holds(method, forward, probe, pieces, stored, tolerance):
            return method
    try:
        if stored == 1 and difference(run("mapped", forward, probe, 1), join(pieces, 1, probe.size)).within(tolerance):
            return "mapped"
    except Exception:  # vmap refuses control flow, and many operators, each with its own kind of error.
        pass
    return "looped"


def finding_for(method: BatchMethod, stored: int) -> Finding:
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
    return join(_pieces(forward, batch, stored), stored, int(batch.size))


def _pieces(forward: Forward, batch: Batch, stored: int) -> list[Any]:
    with running_batch(None):
        return [forward(*batch.rows(start, stored).values) for start in range(0, int(batch.size), stored)]


def join(pieces: list[Any], stored: int, size: int) -> Any:
    if _is_ragged(pieces):
        raise JitkitError(
            f"The file is fixed at a batch of {stored}, and the shapes of its outputs differ from sample to sample, "
            f"so they cannot be joined. Run it with a batch size of {stored}."
        )

    def joined(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0] if all(part == parts[0] for part in parts) else list(parts)
        axis = output_axis(parts[0].shape, stored)
        if axis is None:
            return torch.stack(parts) if len(parts) > 1 else parts[0]
        return torch.cat(parts, axis).narrow(axis, 0, size)

    return tree_map(joined, *pieces)


def _is_ragged(pieces: list[Any]) -> bool:
    shapes = [[getattr(leaf, "shape", None) for leaf in tree_leaves(piece)] for piece in pieces]
    return any(each != shapes[0] for each in shapes)


def _mapped(forward: Forward, batch: Batch) -> Any:
    def joined(stacked: Tensor) -> Tensor:
        axis = output_axis(stacked.shape[1:], 1)
        return stacked if axis is None else stacked.movedim(0, axis).squeeze(axis + 1)

    if isinstance(batch.size, int) and batch.size == 1:
        return forward(*batch.values)
    singles = batch.mapped(lambda tensor, axis: tensor.unsqueeze(axis + 1), batch.size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*performance drop.*")
        return tree_map(joined, torch.vmap(forward, batch.axes, randomness="different")(*singles.values))


def _holds(
    method: BatchMethod, forward: Forward, probe: Batch, pieces: list[Any], stored: int, tolerance: float
) -> bool:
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
    ways = [join(list(parts), stored, size)]
    if isinstance(parts[0], Tensor):
        axes = [axis for axis, length in enumerate(parts[0].shape) if length == stored]
        ways += [torch.cat(parts, axis).narrow(axis, 0, size) for axis in axes[1:]]
        if not axes and all(torch.equal(part, parts[0]) for part in parts):
            ways.append(parts[0])
    return ways
