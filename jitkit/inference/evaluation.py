"""`evaluate`: how well a model, or a model file in its own runtime, does on labelled data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from jitkit.core.devices import explaining_memory
from jitkit.core.isolation import evaluating, state_kept
from jitkit.core.progress import Progress
from jitkit.core.results import Evaluation
from jitkit.core.sections import Figure, Section
from jitkit.core.state import metadata_of
from jitkit.data.settings import DataSettings
from jitkit.data.sources import DataLike, Source, read_data, sources_of
from jitkit.data.split import Split
from jitkit.inference.runtimes import ModelLike, Runtime, open_runtime
from jitkit.modalities.options import Channels, Loss, Options, ShapeLike
from jitkit.speed.graph_cache import GraphCache
from jitkit.tasks.binding import Binding, bind
from jitkit.tasks.protocol import Batch, MetricAccumulator, Task
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class Measured:
    """A result, with what a report needs to show it."""

    result: Evaluation
    binding: Binding
    source: Source

    def sections(self, before: Evaluation | None = None, *, illustrated: bool = False) -> list[Section]:
        return self.binding.task.sections(self.result, before, self._figure if illustrated else None)

    def _figure(self, position: int, caption: str) -> Figure:
        assert isinstance(self.source, Split)
        return Figure(self.binding.preprocessor.preview(self.source, position), caption, self.source.locate(position))


def evaluate(
    model: ModelLike,
    data: DataLike,
    *,
    batch_size: int = 256,
    normalize: str = "auto",
    mean: Channels = None,
    std: Channels = None,
    input_shape: ShapeLike = None,
    output_index: int | None = None,
    loss: Loss = "auto",
    top_k: int = 5,
    device: str | torch.device | None = None,
    runtime: str = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a model, or the file at a path, with no gradients and no state changed.

    `data` is a split, a data set (its test split is used, or else the only one there is), a path to either, or a
    DataLoader of (inputs..., targets). `options` are the other flags of `jitkit eval`.
    """
    options |= {"normalize": normalize, "mean": mean, "std": std, "input_shape": input_shape}
    reading = DataSettings.taken_from(options)
    asked, progress = Options(**options, output_index=output_index, loss=loss, top_k=top_k), progress or Progress()
    opened = open_runtime(model, runtime, device, progress)
    data = read_data(data, reading, metadata_of(opened.model))
    measured = measure_data(opened, data, asked, batch_size, progress)
    progress.guessed(measured.binding.preprocessor.guesses())
    return measured.result


def measure_data(runtime: Runtime, data: DataLike, options: Options, batch_size: int, progress: Progress) -> Measured:
    if batch_size < 1:
        raise JitkitError("The batch size must be at least 1.")
    sources = list(sources_of(data, batch_size).values())
    # What has to be tried is tried on training data where there is some, so that the measured split chooses nothing.
    binding, [source] = bind(runtime.model, sources[-1:], options, progress, reference=sources[0])
    measured = measure_source(runtime, binding, source, batch_size)
    if measured.result.not_finite:
        progress.warn(f"The model's outputs hold NaN for {measured.result.not_finite} samples, which count as wrong.")
    for caveat in binding.task.caveats(measured.result):
        progress.warn(caveat)
    return measured


def measure_source(runtime: Runtime, binding: Binding, source: Source, batch_size: int) -> Measured:
    batches = binding.batches(source, runtime.model, binding.task.hints.capped(batch_size))
    in_order = not isinstance(source, Split)
    with evaluating(runtime.model), state_kept(runtime.model, in_order), explaining_memory(batches.size):
        result = accumulate(forward_of(runtime, binding.task, len(batches)), batches.epoch(), binding.task).result()
    normalization = binding.preprocessor.choices().get("--normalize")
    result = replace(result, runtime=runtime.name, device=str(runtime.device), normalization=normalization)
    return Measured(result, binding, source)


@torch.no_grad()
def accumulate(forward: Callable[..., Any], batches: Iterable[Batch], task: Task) -> MetricAccumulator:
    metric = task.metric()
    for batch in batches:
        metric.add(forward(*batch.inputs), batch)
    return metric


def forward_of(runtime: Runtime, task: Task, batches: int) -> Callable[..., Any]:
    """From inputs to the task's outputs, for a pass over this many batches in eval mode."""
    if (session := runtime.session) is not None:
        return partial(task.in_session, session)
    return GraphCache(runtime.model, partial(task.forward, runtime.model)).evaluation(batches)
