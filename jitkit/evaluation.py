"""`evaluate`: how well a model, or a model file in its own runtime, does on labelled data."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jitkit.data.batches import Batches, ImageBatches
from jitkit.data.normalization import Channels
from jitkit.data.split import Data, Split
from jitkit.devices import device_of, explaining_memory, resolve_device
from jitkit.graph.programs import Programs
from jitkit.isolation import evaluating
from jitkit.metrics import Evaluation, Tally, measure
from jitkit.model import load
from jitkit.objectives import Loss
from jitkit.progress import Progress
from jitkit.state import ModelState, find_state, name_of, record_of, state_of
from jitkit.task import DataLike, Feeding, ShapeLike, Task, as_data, image_task, loader_batches, loader_task
from jitkit_converters.errors import JitkitError

ModelLike = nn.Module | str | os.PathLike[str]


@dataclass(frozen=True)
class Runtime:
    """A model, and what runs it."""

    model: nn.Module
    name: str
    device: torch.device
    session: Callable[..., Any] | None = None

    def forward(self, task: Task, batches: int) -> Callable[..., Any]:
        """From inputs to what the task's loss takes, for a pass over this many batches in eval mode."""
        objective, ending, session = task.objective, task.ending, self.session
        if session is None:
            plain = partial(objective.run, ending, self.model)
            return Programs(self.model, plain).evaluation(batches) if task.preprocessing else plain
        finish = {"logits": ending.recovered, "scores": ending.scores, "outputs": lambda x: x}[objective.takes]
        return lambda *inputs: finish(session(*inputs))


def open_runtime(
    model: ModelLike, runtime: str, device: str | torch.device | None, progress: Progress, anywhere: bool = False
) -> Runtime:
    """With "auto", an ONNX file runs in onnxruntime, and anything else, loaded models included, in torch.

    With `anywhere`, onnxruntime may use the CPU where it cannot use the named device.
    """
    if runtime not in ("auto", "torch", "onnxruntime"):
        raise JitkitError(f"There is no runtime called {runtime}. Use auto, torch or onnxruntime.")
    if isinstance(model, nn.Module):
        if device is not None and resolve_device(device) != device_of(model):
            model = copy.deepcopy(model).to(resolve_device(device))  # The caller's model stays where it is.
        return _as_it_stands(model) if runtime == "onnxruntime" else Runtime(model, "torch", device_of(model))
    target = resolve_device(device or "cpu")
    loaded = load(model)
    if runtime == "onnxruntime" or (runtime == "auto" and state_of(loaded).format == "onnx"):
        try:
            opened = _in_onnxruntime(loaded, Path(model), target)
        except JitkitError as error:
            if runtime == "onnxruntime":
                raise
            progress.warn(f"Running in torch, because {error}")
        else:
            if opened.device != target and device != "auto" and not anywhere:
                raise JitkitError(f"onnxruntime cannot use {target} here. Use --runtime torch, or --device cpu.")
            return opened
    return Runtime(loaded.to(target), "torch", target)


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
    feeding, source = Feeding(normalize, mean, std, input_shape, output_index), as_data(data)
    batches: Batches
    if isinstance(source, Data):
        split = measured_split(source)
        # Presets are tried on training data where there is some, so that the measured split does not choose them.
        open_question = (normalize, mean, std, record_of(opened.model).normalization) == ("auto", None, None, None)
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
        tally = measure(runtime.forward(task, len(batches)), batches.epoch(), Tally(task.objective, task.ending, top_k))
    normalization = str(task.preprocessing.normalization) if task.preprocessing else None
    return replace(
        tally.result(task.classes), runtime=runtime.name, device=str(runtime.device), normalization=normalization
    )


def _in_onnxruntime(model: nn.Module, path: Path, device: torch.device) -> Runtime:
    from jitkit.runtimes import onnxruntime_forward

    session = onnxruntime_forward(path, _onnx_state(model), device)
    return Runtime(model, "onnxruntime", session.device, session)


def _as_it_stands(model: nn.Module) -> Runtime:
    """A loaded model in onnxruntime, with the weights that it has now and not those of its file."""
    state = _onnx_state(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        state.loaded.origin.write(model, Path(folder, "model.onnx"), None)
        return _in_onnxruntime(model, Path(folder, "model.onnx"), device_of(model))


def _onnx_state(model: nn.Module) -> ModelState:
    state = find_state(model)
    if state is None or state.format != "onnx":
        raise JitkitError(f"onnxruntime runs ONNX files, and {name_of(model)} is none. Use --runtime torch.")
    return state
