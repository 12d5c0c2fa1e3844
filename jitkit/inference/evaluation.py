"""`evaluate`: how well a model, or a model file in its own runtime, does on labelled data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from jitkit.core.devices import device_of, explaining_memory
from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress
from jitkit.core.state import metadata_of
from jitkit.data.split import Data, Split
from jitkit.inference.runtimes import ModelLike, Runtime, open_runtime
from jitkit.modalities.image.normalization import Channels
from jitkit.speed.graph_cache import GraphCache
from jitkit.tasks.batches import Batches, ImageBatches
from jitkit.tasks.binding import (
    DataLike,
    PreprocessOptions,
    ShapeLike,
    Task,
    as_data,
    image_task,
    loader_batches,
    loader_task,
)
from jitkit.tasks.metrics import Evaluation, MetricAccumulator, measure
from jitkit.tasks.objectives import Loss
from jitkit_converters.errors import JitkitError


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
) -> Evaluation:
    """Measure a model, or the file at a path, with no gradients and no state changed.

    `data` is a split, a data set (its test split is used, or else the only one there is), a path to either, or a
    DataLoader of (inputs..., targets).
    """
    if batch_size < 1 or top_k < 1:
        raise JitkitError("The batch size and top_k must be at least 1.")
    progress = progress or Progress()
    opened = open_runtime(model, runtime, device, progress)
    feeding, source = PreprocessOptions(normalize, mean, std, input_shape, output_index), as_data(data)
    batches: Batches
    if isinstance(source, Data):
        split = measured_split(source)
        # Presets are tried on training data where there is some, so that the measured split does not choose them.
        open_question = (normalize, mean, std, metadata_of(opened.model).normalization) == ("auto", None, None, None)
        others = [source.train] if open_question and source.train and source.train is not split else []
        task, splits = image_task(opened.model, [*others, split], feeding, loss, progress)
        assert task.preprocessing is not None
        batches = ImageBatches(splits[-1], task.preprocessing, batch_size, device_of(opened.model))
    else:
        batches = loader_batches(opened.model, source, batch_size)
        task = loader_task(opened.model, batches, feeding, loss)
    result = evaluate_batches(opened, task, batches, top_k)
    if result.not_finite:
        progress.warn(f"The model's outputs hold NaN for {result.not_finite} samples, which count as wrong.")
    return result


def measured_split(data: Data) -> Split:
    return next(split for split in (data.test, data.val, data.train) if split is not None)


def evaluate_batches(runtime: Runtime, task: Task, batches: Batches, top_k: int = 5) -> Evaluation:
    with evaluating(runtime.model), explaining_memory(getattr(batches, "size", None)):
        tally = measure(
            forward_of(runtime, task, len(batches)),
            batches.epoch(),
            MetricAccumulator(task.objective, task.ending, top_k),
        )
    normalization = str(task.preprocessing.normalization) if task.preprocessing else None
    return replace(
        tally.result(task.classes), runtime=runtime.name, device=str(runtime.device), normalization=normalization
    )


def forward_of(runtime: Runtime, task: Task, batches: int) -> Callable[..., Any]:
    """From inputs to what the task's loss takes, for a pass over this many batches in eval mode."""
    objective, ending, session = task.objective, task.ending, runtime.session
    if session is None:
        plain = partial(objective.run, ending, runtime.model)
        return GraphCache(runtime.model, plain).evaluation(batches) if task.preprocessing else plain
    finish = {"logits": ending.recovered, "scores": ending.scores, "outputs": lambda x: x}[objective.takes]
    return lambda *inputs: finish(session(*inputs))
