"""A shipped file beside its source: metrics, sizes and latencies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitkit.core.results import Evaluation, Metric
from jitkit.core.state import state_of
from jitkit.inference.bench import size_of, time_in_turns
from jitkit.inference.evaluation import measure_source
from jitkit.inference.runtimes import Runtime
from jitkit.modalities.protocol import Inputs
from jitkit.probing.noise import draws_noise
from jitkit.runtime.sessions import SessionForward
from jitkit.shipping.feeding import BATCH_SIZE, BoundData
from jitkit.tasks.binding import Binding

_SECONDS = 0.5
_MOST_LOST = 0.02


@dataclass(frozen=True)
class Figures:
    bytes: int
    median_ms: float
    """For one sample."""
    evaluation: Evaluation | None


def without_noise(runtimes: Sequence[Runtime], inputs: Inputs) -> list[Any]:
    """Each file in its runtime. If the first draws random numbers on these inputs, all get the same ones."""
    if not draws_noise(runtimes[0].model, inputs):
        return [each.session for each in runtimes]
    return [SessionForward(state.path, state, hold_noise=True) for state in (state_of(each.model) for each in runtimes)]


def side_by_side(source: Runtime, shipped: Runtime, data: BoundData, own: BoundData) -> list[Figures]:
    """`own` is the data as the shipped file takes it."""
    sides = ((source, data), (shipped, own))
    latencies = time_in_turns([source, shipped], [bound.batches(bound.test, 1, 1)[0] for _, bound in sides], _SECONDS)
    return [
        Figures(size_of(state_of(runtime.model).path), latency.median_ms, _evaluation(runtime, bound))
        for (runtime, bound), latency in zip(sides, latencies, strict=True)
    ]


def _evaluation(runtime: Runtime, data: BoundData) -> Evaluation | None:
    if data.task is None:
        return None
    # Another format may spell the final softmax with other calls.
    task = data.task.rebound(runtime.model, data.preprocessor.probe(data.test, runtime.device))
    return measure_source(runtime, Binding(data.preprocessor, task), data.test, BATCH_SIZE).result


def loss_of(before: Evaluation, after: Evaluation) -> str | None:
    """In words, if the task's first metric has lost over two points; or over 2% of itself, where it is no share."""
    metric = next(iter(before.legend), Metric("loss", "loss", higher_is_better=False))
    old, new = ({"loss": each.loss, **each.metrics}[metric.name] for each in (before, after))
    is_share = metric.higher_is_better and 0 <= old <= 1
    lost = metric.gain(old, new) / (1 if is_share else abs(old) or 1)
    if lost <= _MOST_LOST + 1e-9:
        return None
    amount = f"{100 * lost:.1f} points" if is_share else f"{lost:.1%}"
    return f"The {metric.label} went from {old:{metric.format}} to {new:{metric.format}}, which is {amount} worse."
