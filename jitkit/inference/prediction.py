"""`predict`: a model's answers for samples without labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitkit.core.devices import explaining_memory
from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress
from jitkit.core.results import Prediction
from jitkit.data.sources import unlabelled
from jitkit.inference.evaluation import forward_of
from jitkit.inference.runtimes import ModelLike, open_runtime
from jitkit.modalities.options import Channels, Options, ShapeLike
from jitkit.tasks.batches import SplitBatches
from jitkit.tasks.binding import bind
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_leaves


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
    **options: Any,
) -> list[Prediction]:
    """An answer for each sample of some files, folders, arrays, or a split. `options` are the other flags."""
    if batch_size < 1:
        raise JitkitError("The batch size must be at least 1.")
    options |= {"normalize": normalize, "mean": mean, "std": std, "input_shape": input_shape}
    asked, progress = Options(**options, output_index=output_index, top_k=top_k), progress or Progress()
    opened, split = open_runtime(model, runtime, device, progress), unlabelled(images)
    binding, _ = bind(opened.model, [split], asked, progress, labelled=False)
    batches, pieces = binding.batches(split, opened.model, batch_size), torch.arange(len(split)).split(batch_size)
    assert isinstance(batches, SplitBatches)
    predictions = []
    with evaluating(opened.model), explaining_memory(batch_size):
        forward = forward_of(opened, binding.task, len(pieces))
        for piece, prepared in zip(pieces, batches.prepared(pieces), strict=True):
            outputs, names = forward(*prepared.inputs), [split.locate(position) for position in piece.tolist()]
            _refuse_nan(outputs, names)
            answers = binding.task.decode(outputs, prepared.geometry)
            predictions += [replace(answer, input=name) for answer, name in zip(answers, names, strict=True)]
    return predictions


def _refuse_nan(outputs: Any, names: list[str]) -> None:
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (len(names),) and leaf.isnan().any():
            raise JitkitError(f"The model's output for {names[int(leaf.isnan().nonzero()[0, 0])]} is NaN.")
