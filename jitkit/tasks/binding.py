"""How data meets a model: the preprocessing, the scores, the classes and the loss."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from jitkit.core.devices import device_of
from jitkit.core.progress import Progress
from jitkit.core.state import find_state, metadata_of, name_of
from jitkit.data.reading import load_data
from jitkit.data.split import Data, Split
from jitkit.modalities.image.layout import Layout, Preprocessing, choose_layout
from jitkit.modalities.image.normalization import Channels, Normalization, asked_normalization
from jitkit.modalities.image.presets import Sample, guess_normalization
from jitkit.probing.inputs import GivenShapes
from jitkit.probing.outputs import OutputSpec, find_output
from jitkit.tasks.batches import LoaderBatches, Shard
from jitkit.tasks.classes import Classes, check_labels, class_count, renumbered
from jitkit.tasks.objectives import Loss, Objective, are_distributions, choose_objective
from jitkit_converters.errors import JitkitError

DataLike = Data | Split | str | os.PathLike[str] | Iterable[Any] | Dataset[Any]
ShapeLike = str | Sequence[int] | GivenShapes


@dataclass(frozen=True)
class PreprocessOptions:
    """What a user may say about how to feed a model."""

    normalize: str | Normalization = "auto"
    mean: Channels = None
    std: Channels = None
    input_shape: ShapeLike = None
    """Batch first: (1, 3, 224, 224) or "1,3,224,224"."""
    output_index: int | None = None
    """Which of several outputs holds the scores."""

    @property
    def shapes(self) -> Any:
        given: Any = self.input_shape
        return [given] if given and (isinstance(given, str) or isinstance(given[-1], int)) else given or None


@dataclass(frozen=True)
class Task:
    ending: OutputSpec
    objective: Objective
    preprocessing: Preprocessing | None = None
    """None for batches from a DataLoader, which go to the model as they are."""
    classes: Classes = None


def image_ending(
    model: nn.Module, layout: Layout, feeding: PreprocessOptions, classes: int, progress: Progress
) -> OutputSpec:
    asked = metadata_of(model).output if feeding.output_index is None else feeding.output_index
    inputs = (layout.blank(3, device_of(model)),)
    ending = find_output(model, inputs, asked, classes)
    if ending.rank != 2:
        raise JitkitError(
            f"{name_of(model)} is no classifier: it returns {ending.rank - 1} axes for each image, not a row of "
            "scores. In Python, jitkit.fit takes a DataLoader and a loss of your own."
        )
    if asked is None and ending.outputs > 1:
        progress.chose("output", ending.output, f"of {ending.outputs}, counted from 0; --output-index picks another")
    return ending


def choose_preprocessing(
    model: nn.Module, layout: Layout, ending: OutputSpec, feeding: PreprocessOptions, sample: Sample, progress: Progress
) -> Preprocessing:
    normalization = asked_normalization(feeding.normalize, feeding.mean, feeding.std)
    if normalization is None:
        normalization, reason = metadata_of(model).normalization, "the file's record"
        if normalization is None:
            normalization, reason = guess_normalization(model, layout, ending, sample)
        progress.chose("normalisation", normalization, reason)
    return Preprocessing(layout, normalization)


def image_task(
    model: nn.Module, splits: list[Split], feeding: PreprocessOptions, loss: Loss, progress: Progress
) -> tuple[Task, list[Split]]:
    """The task, and the splits with the model's class numbers. Presets are tried on the first split."""
    for split in splits:
        if not len(split):
            raise JitkitError(f"{split.source} has an empty split.")
    record = metadata_of(model)
    layout = choose_layout(model, splits[0].images.shape, feeding.shapes, progress)
    ending = image_ending(model, layout, feeding, class_count(splits), progress)
    # Validation data that was loaded by itself may lack a class, and so number the others differently.
    known, owner = (record.classes, name_of(model)) if record.classes else (splits[0].classes, splits[0].source)
    splits = [renumbered(split, known, owner) for split in splits]
    if loss == "auto" and record.loss in ("bce", "mse"):
        loss = record.loss
    objective = choose_objective(loss, splits[0].labels, ending)
    regression = objective.name in ("mse", "custom") and ending.num_classes == 1 and splits[0].labels.dim() == 1
    for split in () if regression else splits:
        check_labels(split, ending.num_classes, name_of(model))
    sample = Sample.of(splits[0], layout, labelled=not regression)
    preprocessing = choose_preprocessing(model, layout, ending, feeding, sample, progress)
    return Task(ending, objective, preprocessing, splits[0].classes), splits


def loader_task(model: nn.Module, batches: LoaderBatches, feeding: PreprocessOptions, loss: Loss) -> Task:
    """From here on, `batches` checks its targets against the task's loss."""
    if feeding.normalize != "auto" or feeding.mean is not None or feeding.std is not None:
        raise JitkitError("Batches from a DataLoader go to the model as they are. Normalise them in the loader.")
    first, record = next(batches.epoch()), metadata_of(model)
    try:
        ending = find_output(
            model, first.inputs, record.output if feeding.output_index is None else feeding.output_index
        )
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        shapes = [list(value.shape) if isinstance(value, Tensor) else value for value in first.inputs]
        raise JitkitError(f"{name_of(model)} fails on the first batch, with inputs {shapes}: {error}") from error
    independent = "sigmoid" in ending.kind or record.loss in ("bce", "mse")
    if loss == "auto" and not independent and are_distributions(first.whole, ending):
        loss = "cross-entropy"
    objective = choose_objective(loss, first.whole, ending)
    batches.checked = partial(objective.checked, ending)
    return Task(ending, objective, classes=record.classes)


def as_data(data: DataLike) -> Data | Iterable[Any] | Dataset[Any]:
    if isinstance(data, str | os.PathLike):
        return load_data(data)
    if data is None:
        raise JitkitError("The data is None: the data set has no such split.")
    return Data(train=data) if isinstance(data, Split) else data


def loader_batches(
    model: nn.Module, data: Any, batch_size: int, shuffle: bool = False, shard: Shard | None = None
) -> LoaderBatches:
    """From a DataLoader, a list of batches, a Dataset, or a tuple of tensors or arrays (inputs..., targets)."""
    if isinstance(data, tuple) and data and all(isinstance(part, Tensor | np.ndarray) for part in data):
        if len({part.shape[:1] for part in data}) > 1:
            shapes = ", ".join(str(list(part.shape)) for part in data)
            raise JitkitError(f"The inputs and targets must have a row for each sample, but their shapes are {shapes}.")
        data = TensorDataset(*map(torch.as_tensor, data))
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size, shuffle=shuffle and not isinstance(data, IterableDataset))
    if not isinstance(data, Iterable) or isinstance(data, Tensor):
        raise JitkitError(f"A {type(data).__name__} is not data. Use jitkit.load_data, or give a DataLoader.")
    state = find_state(model)
    return LoaderBatches(data, state.loaded.signature.inputs if state else (), device_of(model), shard)
