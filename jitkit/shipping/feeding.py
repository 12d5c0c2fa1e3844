"""The user's data, bound to the model that is shipped."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress, Silent
from jitkit.core.state import metadata_of
from jitkit.data.settings import recorded_reading
from jitkit.data.sources import DataLike, Source, sources_of
from jitkit.data.split import Split
from jitkit.inference.evaluation import accumulate
from jitkit.inference.samples import read_samples
from jitkit.modalities.options import Options
from jitkit.modalities.protocol import Inputs, Preprocessor
from jitkit.tasks.binding import bind, infer_preprocessor
from jitkit.tasks.protocol import Task
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves, tree_map_only

BATCH_SIZE = 32
"""For data that comes without batches."""
Reading = dict[str, Any]
"""The fields of the record that tell how outputs are read. jitkit stops guessing them once a file has a record."""


@dataclass(frozen=True)
class BoundData:
    preprocessor: Preprocessor
    train: Source
    test: Source
    reading: Reading
    task: Task | None = None
    """None where the outputs cannot be measured against labels."""

    def batches(self, source: Source, size: int, count: int) -> list[Inputs]:
        """Up to `count` samples from all over the source, on the CPU, in batches of exactly `size`."""
        if isinstance(source, Split):
            order = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))[:count]
            pieces = order.repeat(size)[: -(-len(order) // size) * size].split(size)
            return [self.preprocessor.inputs(source, piece, torch.device("cpu")) for piece in pieces]
        rows = (batch for inputs, _ in source.items() for batch in _in_pieces(inputs, size))
        return list(islice(rows, -(-count // size)))


def _in_pieces(inputs: Inputs, size: int) -> list[Inputs]:
    length = next((len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.dim()), 1)

    def rows(piece: Tensor) -> Any:
        return tree_map_only(Tensor, lambda x: x.cpu()[piece] if x.shape[:1] == (length,) else x.cpu(), inputs)

    return [rows(piece % length) for piece in torch.arange(-(-length // size) * size).split(size)]


def bind_data(model: nn.Module, data: DataLike, options: Options, progress: Progress) -> BoundData:
    """With a task where there are labels and the model predicts them."""
    if isinstance(data, str | os.PathLike):
        data = read_samples(data, progress, recorded=recorded_reading(metadata_of(model)))
    sources = list(sources_of(data, BATCH_SIZE).values())
    train, test, cause = sources[0], sources[-1], None
    if not isinstance(test, Split) or test.labels.numel() or len(test.columns) > 1:
        try:
            binding, [aligned] = bind(model, [test], options, progress, reference=train)
            with evaluating(model):  # Only a loss shows whether the targets fit the outputs.
                first = islice(binding.batches(aligned, model, 2).epoch(), 1)
                accumulate(partial(binding.task.forward, model), first, binding.task)
            # The data's class names need not be the model's.
            _, stated = bind_unlabelled(model, train, options, Silent(), calibrate=False)
            reading = _reading(binding.task, "task", "task_settings") | {"classes": stated.get("classes")}
            return BoundData(binding.preprocessor, train, aligned, reading, binding.task)
        except JitkitError as error:
            cause = error
    preprocessor, reading = bind_unlabelled(model, train, options, progress, calibrate=True)
    if cause is not None:
        progress.warn(f"No metrics are measured, because: {cause}")
    return BoundData(preprocessor, train, test, reading)


def bind_unlabelled(
    model: nn.Module, source: Source, options: Options, progress: Progress, *, calibrate: bool
) -> tuple[Preprocessor, Reading]:
    """A task may have its own way to feed a model, but a model need not have a task."""
    with suppress(JitkitError):
        binding, _ = bind(model, [source], options, progress, labelled=False, calibrate=calibrate)
        return binding.preprocessor, _reading(binding.task, "task", "task_settings", "classes")
    preprocessor = infer_preprocessor(model, source, options, progress)
    return preprocessor.calibrated(model, source, lambda: None, progress) if calibrate else preprocessor, {}


def _reading(task: Task, *names: str) -> Reading:
    return {name: value for name, value in task.config().items() if name in names}
