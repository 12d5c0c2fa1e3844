"""Getting a run ready. Whatever is wrong with the model, the data or the settings shows here, before any training."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.adapt.head import replace_head
from jitkit.core.devices import device_of, explaining_memory
from jitkit.core.isolation import evaluating
from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress, Silent
from jitkit.core.state import find_state, name_of
from jitkit.data.split import Data, Split
from jitkit.modalities.image.layout import choose_layout
from jitkit.modalities.image.presets import Sample, near_chance_warning
from jitkit.tasks.batches import Batches, ImageBatches
from jitkit.tasks.binding import (
    PreprocessOptions,
    Task,
    choose_preprocessing,
    image_ending,
    image_task,
    loader_batches,
    loader_task,
)
from jitkit.tasks.classes import class_count
from jitkit.tasks.metrics import MetricAccumulator, measure
from jitkit.tasks.objectives import Loss, class_weights
from jitkit.training.checkpoint import digest
from jitkit.training.distributed import summed_by_name, this_shard
from jitkit.training.network import Network
from jitkit.training.optimizers import default_batch_size, default_rate
from jitkit.training.recipe import BATCH_SIZE, Recipe
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import tree_map_only


@dataclass(frozen=True)
class Job:
    network: Network
    task: Task
    recipe: Recipe
    train: Batches
    val: Batches | None
    test: Split | None
    """With the model's class numbers. Training never looks at it."""
    progress: Progress
    folder: Path | None = None
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.recipe.accumulate)


@dataclass(frozen=True)
class Request:
    """What a user asks for, apart from the model and the data."""

    recipe: Recipe
    feeding: PreprocessOptions = field(default_factory=PreprocessOptions)
    loss: Loss = "auto"
    folder: Path | None = None
    progress: Progress = field(default_factory=Progress)
    own_optimizer: bool = False


def prepare(model: nn.Module, data: Any, val: Any, request: Request) -> Job:
    """`data` and `val` are a `Data` and a `Split`, or else whatever `loader_batches` takes."""
    weights = digest(model.state_dict()) if request.folder else None
    job = _image_job(model, data, val, request) if isinstance(data, Data) else _loader_job(model, data, val, request)
    if job.recipe.patience and job.val is None:
        raise JitkitError("--patience needs validation data. Give some, or for images a --val-fraction above 0.")
    job = replace(job, recipe=_with_rate(job, request.own_optimizer))
    job.progress.parameters(job.network.rows())
    if request.folder is None:
        return job
    preprocessing = job.task.preprocessing
    identity = {
        "the model's weights": weights,
        "the training data": job.train.fingerprint(),
        "the validation data": job.val and job.val.fingerprint(),
        "the classes": job.task.classes,
        "--normalize": preprocessing and str(preprocessing.normalization),
        "--input-shape": preprocessing and preprocessing.layout.sample,
        "--output-index": job.task.ending.output,
        "--loss": job.task.objective.name,
    }
    settings = {f"--{name.replace('_', '-')}": value for name, value in asdict(job.recipe).items()}
    ways = ("--cache-mb", "--compile", "--fast")  # These change how a run is computed, not what.
    return replace(job, folder=request.folder, identity=identity | {k: v for k, v in settings.items() if k not in ways})


def _image_job(model: nn.Module, data: Data, val: Split | None, request: Request) -> Job:
    recipe, progress, feeding = request.recipe, request.progress, request.feeding
    if data.train is None:
        raise JitkitError("The data has no training split.")
    given = {"train": data.train, "val": val or (data.val if recipe.val_fraction else None), "test": data.test}
    splits = {name: split for name, split in given.items() if split is not None}
    if recipe.new_head:
        feeding = _new_head_for_images(model, list(splits.values()), request)
    task, numbered = image_task(model, list(splits.values()), feeding, request.loss, progress)
    splits = dict(zip(splits, numbered, strict=True))
    if "val" not in splits and recipe.val_fraction > 0:
        if len(splits["train"]) < 2:
            raise JitkitError(f"{data.train.source} has one sample, so none can be held out. Use --val-fraction 0.")
        splits["train"], splits["val"] = splits["train"].hold_out(recipe.val_fraction, recipe.seed)
    preprocessing, device, shard = task.preprocessing, device_of(model), this_shard()
    assert preprocessing is not None
    task = _with_loss_options(task, recipe, splits["train"].labels)
    if not recipe.new_head and task.objective.name != "mse":
        _warn_about_start(model, task, splits["train"], progress)
    size = _batch_size(request, len(splits["train"]))
    train = ImageBatches(splits["train"], preprocessing, size, device, shard, recipe.augment)
    held = ImageBatches(splits["val"], preprocessing, size, device, shard) if "val" in splits else None
    probe = (train.inputs(torch.arange(4) % len(train.split)),)
    network = Network(model, task, recipe, probe)
    network.examine(probe, progress)
    state = find_state(model)
    if state is not None:
        output = task.ending.output if task.ending.outputs > 1 else None
        loss = None if task.objective.function else task.objective.name
        state.metadata = ModelMetadata(
            preprocessing.normalization, preprocessing.layout.sample, task.classes, loss, output
        )
    return Job(network, task, replace(recipe, batch_size=size), train, held, splits.get("test"), progress)


def _batch_size(request: Request, samples: int) -> int:
    recipe = request.recipe
    if recipe.batch_size is not None or recipe.lr is not None or request.own_optimizer:
        return recipe.batch_size or BATCH_SIZE
    size = default_batch_size(samples)
    if size != BATCH_SIZE:
        request.progress.chose("batch size", size, f"{BATCH_SIZE} would make too few steps of {samples:,} samples")
    return size


def _new_head_for_images(model: nn.Module, splits: list[Split], request: Request) -> PreprocessOptions:
    """The old head still helps to choose the normalisation, so that is settled first."""
    feeding, progress = request.feeding, request.progress
    layout = choose_layout(model, splits[0].images.shape, feeding.shapes, Silent())
    width = class_count(splits)
    ending = image_ending(model, layout, feeding, 0, progress)
    sample = Sample.of(splits[0], layout, labelled=width <= ending.num_classes)
    normalization = choose_preprocessing(model, layout, ending, feeding, sample, progress).normalization
    if splits[0].labels.dim() == 1:
        width = 1 if width <= 2 and (request.loss == "bce" or ending.num_classes == 1) else max(width, 2)
    replace_head(model, (layout.blank(3, device_of(model)),), ending, width, request.recipe.seed)
    progress.chose("new head", f"{width} output(s)", f"in place of {ending.num_classes}")
    return replace(feeding, normalize=normalization, mean=None, std=None, output_index=ending.output)


def _loader_job(model: nn.Module, data: Any, val: Any, request: Request) -> Job:
    recipe, shard = request.recipe, this_shard()
    if recipe.augment:
        raise JitkitError("augment works on images from jitkit.load_data. With a DataLoader, augment in the loader.")
    train = loader_batches(model, data, recipe.batch_size or BATCH_SIZE, True, shard)
    held = None if val is None else loader_batches(model, val, recipe.batch_size or BATCH_SIZE, False, shard)
    first = next(train.epoch())
    if recipe.new_head:
        ending = loader_task(model, train, request.feeding, lambda outputs, targets: outputs).ending
        targets = (batch.whole for batches in (train, held) if batches for batch in batches.epoch())
        width = max(_needed_outputs(whole, ending.rank) for whole in targets)
        width = 1 if width == 2 and first.whole.dim() == 1 and request.loss == "bce" else width
        replace_head(model, first.inputs, ending, width, recipe.seed)
    task = _with_loss_options(loader_task(model, train, request.feeding, request.loss), recipe, None)
    if held is not None:
        held.checked = train.checked
    probe = tuple(tree_map_only(Tensor, Tensor.detach, first.inputs))
    network = Network(model, task, recipe, probe)
    network.examine(probe, request.progress)
    return Job(network, task, recipe, train, held, None, request.progress)


def _needed_outputs(targets: Any, rank: int) -> int:
    if not isinstance(targets, Tensor):
        raise JitkitError(
            f"new_head takes its size from the targets, which are a {type(targets).__name__}, not a tensor."
        )
    if targets.is_floating_point() or (targets.dim() == rank and targets.shape[-1] > 1):
        return targets.shape[-1] if targets.dim() > 1 else 1
    return max(int(targets.max()) + 1, 2)


def _with_loss_options(task: Task, recipe: Recipe, labels: Tensor | None) -> Task:
    if (recipe.label_smoothing or recipe.class_weights) and task.objective.name in ("mse", "custom"):
        raise JitkitError("--label-smoothing and --class-weights go with the cross-entropy and bce losses only.")
    weights = class_weights(recipe.class_weights, labels, task.ending.num_classes) if recipe.class_weights else None
    return replace(task, objective=replace(task.objective, smoothing=recipe.label_smoothing, class_weights=weights))


def _warn_about_start(model: nn.Module, task: Task, train: Split, progress: Progress) -> None:
    assert task.preprocessing is not None
    if train.labels.dim() == 1 and int(train.labels.max()) < max(task.ending.num_classes, 2):
        sample = Sample.of(train, task.preprocessing.layout)
        if message := near_chance_warning(model, task.preprocessing, task.ending, sample):
            progress.warn(message)
    if train.classes and len(train.classes) < task.ending.num_classes:
        progress.warn(
            f"The data has {len(train.classes)} classes and {name_of(model)} has {task.ending.num_classes} outputs. "
            "--new-head would resize its last layer."
        )


def _with_rate(job: Job, own_optimizer: bool) -> Recipe:
    recipe = job.recipe
    if recipe.lr is not None or own_optimizer:
        return replace(recipe, schedule=recipe.schedule or "constant")
    changing = {name for name, _, treatment in job.network.rows() if treatment in ("trained", "LoRA")}
    weights = [parameter for name, parameter in job.network.model.named_parameters() if name in changing]
    rate, reason = default_rate(recipe, weights, recipe.epochs * job.steps_per_epoch, _first_accuracy(job))
    job.progress.chose("learning rate", f"{rate:g}", reason)
    if recipe.schedule is None:
        job.progress.chose("schedule", "one-cycle", "up to that rate in a quarter of the run, then down to zero")
    return replace(recipe, lr=rate, schedule=recipe.schedule or "one-cycle")


def _first_accuracy(job: Job) -> float | None:
    """On a few shuffled batches of the training data."""
    count = min(math.ceil(128 / (job.recipe.batch_size or 32)), 8)
    with evaluating(job.network.model), explaining_memory(job.recipe.batch_size):
        tally = MetricAccumulator(job.task.objective, job.task.ending)
        measure(job.network.plain, islice(job.train.epoch(job.recipe.seed), count), tally)
    tally.sums = summed_by_name(tally.sums, device_of(job.network))
    return tally.result().accuracy
