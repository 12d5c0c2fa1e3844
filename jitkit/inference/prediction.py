"""`predict`: classes and scores for images without labels."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from jitkit.core.devices import device_of, explaining_memory
from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress
from jitkit.core.state import metadata_of
from jitkit.data.reading import from_arrays, load_images
from jitkit.data.split import Images
from jitkit.inference.evaluation import forward_of
from jitkit.inference.runtimes import ModelLike, open_runtime
from jitkit.modalities.image.layout import choose_layout
from jitkit.modalities.image.normalization import Channels
from jitkit.modalities.image.presets import Sample
from jitkit.tasks.batches import prefetched
from jitkit.tasks.binding import PreprocessOptions, ShapeLike, Task, choose_preprocessing, image_ending
from jitkit.tasks.objectives import Objective
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class Score:
    label: int
    name: str
    score: float
    """A probability; for a regression, the output itself."""


@dataclass(frozen=True)
class Prediction:
    input: str
    """The image's file, or its row."""
    label: int
    name: str
    score: float
    top: tuple[Score, ...]
    """The best classes, best first; for a regression, all outputs in their order."""


def predict(
    model: ModelLike,
    images: Any,
    *,
    top_k: int = 3,
    batch_size: int = 256,
    normalize: str = "auto",
    mean: Channels = None,
    std: Channels = None,
    input_shape: ShapeLike = None,
    output_index: int | None = None,
    device: str | torch.device | None = None,
    runtime: str = "auto",
    progress: Progress | None = None,
) -> list[Prediction]:
    """Classify image files, folders, array files, an array of images, or a split."""
    if batch_size < 1 or top_k < 1:
        raise JitkitError("The batch size and top_k must be at least 1.")
    progress = progress or Progress()
    opened = open_runtime(model, runtime, device, progress)
    module, record = opened.model, metadata_of(opened.model)
    source, rows = _as_images(images)
    feeding = PreprocessOptions(normalize, mean, std, input_shape, output_index)
    layout = choose_layout(module, source.shape, feeding.shapes, progress)
    ending = image_ending(module, layout, feeding, 0, progress)
    sample = Sample(source.take(rows[:32], layout.image), source.white)
    preprocessing = choose_preprocessing(module, layout, ending, feeding, sample, progress)
    task = Task(
        ending, Objective(record.loss or ("bce" if ending.num_classes == 1 else "cross-entropy")), preprocessing
    )
    independent = task.objective.name == "bce" or (record.loss is None and "sigmoid" in ending.kind)
    pieces, predictions = rows.split(batch_size), []
    with evaluating(module), explaining_memory(batch_size):
        forward = forward_of(opened, task, len(pieces))
        fetched = prefetched(lambda number: source.take(pieces[number], layout.image), range(len(pieces)))
        for piece, pixels in zip(pieces, fetched, strict=True):
            result = forward(preprocessing(pixels.to(device_of(module)), source.white)).cpu()
            names = [source.name(row) for row in piece.tolist()]
            if result.isnan().any():
                raise JitkitError(f"The model's output for {names[int(result.isnan().any(1).nonzero()[0])]} is NaN.")
            values, labels = _ranked(result, task.objective.name == "mse", independent, top_k)
            predictions += [_prediction(*row, record.classes or ()) for row in zip(names, labels, values, strict=True)]
    return predictions


def _as_images(images: Any) -> tuple[Images, Tensor]:
    if isinstance(images, Image):
        images = np.array(images if images.mode in ("L", "RGB") else images.convert("RGB"))[None]
    elif isinstance(images, Tensor | np.ndarray) and _is_one_image(images.shape):
        images = images[None]
    listed = isinstance(images, Sequence) and any(isinstance(item, Tensor | np.ndarray) for item in images)
    if listed or isinstance(images, Tensor | np.ndarray):
        images = from_arrays(images, np.zeros(len(images), np.int64))
    elif isinstance(images, str | os.PathLike | Sequence):
        images = load_images([images] if isinstance(images, str | os.PathLike) else images)
    return (images.images, images.rows) if hasattr(images, "rows") else (images, torch.arange(len(images)))


def _is_one_image(shape: Sequence[int]) -> bool:
    """A square, or height x width x 3, which as a batch would be images three pixels wide."""
    return (len(shape) == 2 and shape[0] == shape[1]) or (len(shape) == 3 and shape[2] == 3 and min(shape[:2]) > 4)


def _ranked(result: Tensor, regression: bool, independent: bool, top_k: int) -> tuple[list[Any], list[Any]]:
    if regression:
        return result.tolist(), torch.arange(result.shape[1]).expand_as(result).tolist()
    if result.shape[1] == 1:
        result, independent = torch.cat([torch.zeros_like(result), result], 1), False
    order = result.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    return (result.sigmoid() if independent else result.softmax(1)).gather(1, order).tolist(), order.tolist()


def _prediction(source: str, labels: list[int], values: list[float], classes: tuple[str, ...]) -> Prediction:
    names = [classes[label] if label < len(classes) else str(label) for label in labels]
    top = tuple(map(Score, labels, names, values))
    return Prediction(source, top[0].label, top[0].name, top[0].score, top)
