"""Getting a run ready. Whatever is wrong with the model, the data or the settings shows here, before any training."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from jitkit.core.devices import device_of, explaining_memory
from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress
from jitkit.core.state import find_state
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.inference.evaluation import accumulate
from jitkit.modalities.options import Options
from jitkit.tasks.batches import Batches
from jitkit.tasks.binding import Binding, bind
from jitkit.training import distributed
from jitkit.training.checkpoint import digest
from jitkit.training.network import Network
from jitkit.training.optimizers import default_batch_size, default_rate
from jitkit.training.recipe import BATCH_SIZE, Recipe
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class Job:
    network: Network
    binding: Binding
    """As `evaluate` would make it: without augmentation, label smoothing or class weights."""
    recipe: Recipe
    train: Batches
    val: Batches | None
    test: Source | None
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
    options: Options = field(default_factory=Options)
    folder: Path | None = None
    progress: Progress = field(default_factory=Progress)
    own_optimizer: bool = False


def prepare(model: nn.Module, given: Mapping[str, Source], request: Request) -> Job:
    """`given` has the data by the name of its split."""
    if "train" not in given:
        raise JitkitError("The data has no training split.")
    recipe, progress, shard = request.recipe, request.progress, distributed.this_shard()
    weights = digest(model.state_dict()) if request.folder else None
    head_seed = recipe.seed if recipe.new_head else None
    binding, aligned = bind(model, list(given.values()), request.options, progress, head_seed=head_seed)
    sources = _with_validation(dict(zip(given, aligned, strict=True)), recipe)
    task = binding.task.for_training(sources["train"], recipe.label_smoothing, recipe.class_weights)
    if not recipe.new_head:
        _warn_about_start(model, binding, sources["train"], progress)
    size, augmenting = _batch_size(request, sources["train"]), binding.preprocessor.augmented(recipe.augment)
    train = Binding(augmenting, task).batches(sources["train"], model, size, shard)
    val = replace(binding, task=task).batches(sources["val"], model, size, shard) if "val" in sources else None
    network = Network(model, task, recipe, train.probe(), progress)
    if state := find_state(model):
        state.metadata = binding.metadata()
    recipe = replace(recipe, batch_size=train.size or recipe.batch_size)
    job = Job(network, binding, recipe, train, val, sources.get("test"), progress)
    job = replace(job, recipe=_with_rate(job, request.own_optimizer))
    progress.parameters(network.rows())
    return replace(job, folder=request.folder, identity=_identity(job, weights)) if weights else job


def _with_validation(sources: dict[str, Source], recipe: Recipe) -> dict[str, Source]:
    train = sources["train"]
    if "val" not in sources and recipe.val_fraction > 0 and isinstance(train, Split):
        if len(train) < 2:
            raise JitkitError(f"{train.source} has one sample, so none can be held out. Use --val-fraction 0.")
        sources["train"], sources["val"] = train.hold_out(recipe.val_fraction, recipe.seed)
    if recipe.patience and "val" not in sources:
        raise JitkitError("--patience needs validation data. Give some, or for files a --val-fraction above 0.")
    return sources


def _warn_about_start(model: nn.Module, binding: Binding, train: Source, progress: Progress) -> None:
    judge = binding.task.judge(model, train)
    if judge and (message := binding.preprocessor.explain_chance(model, train, judge)):
        progress.warn(message)
    for message in binding.task.warnings(model, train):
        progress.warn(message)


def _batch_size(request: Request, train: Source) -> int:
    recipe = request.recipe
    if recipe.batch_size or recipe.lr is not None or request.own_optimizer or not isinstance(train, Split):
        return recipe.batch_size or BATCH_SIZE
    size = default_batch_size(len(train))
    if size != BATCH_SIZE:
        request.progress.chose("batch size", size, f"{BATCH_SIZE} would make too few steps of {len(train):,} samples")
    return size


def _identity(job: Job, weights: str) -> dict[str, Any]:
    data = {"the training data": job.train.fingerprint(), "the validation data": job.val and job.val.fingerprint()}
    ways = ("cache_mb", "compile", "fast")  # These change how a run is computed, not what.
    settings = {f"--{name.replace('_', '-')}": value for name, value in asdict(job.recipe).items() if name not in ways}
    choices = job.binding.preprocessor.choices() | job.binding.task.choices()
    return {"the model's weights": weights, **data, **choices, **settings}


def _with_rate(job: Job, own_optimizer: bool) -> Recipe:
    recipe = job.recipe
    if recipe.lr is not None or own_optimizer:
        return replace(recipe, schedule=recipe.schedule or "constant")
    changing = {name for name, _, treatment in job.network.rows() if treatment in ("trained", "LoRA")}
    weights = [parameter for name, parameter in job.network.model.named_parameters() if name in changing]
    with evaluating(job.network.model), explaining_memory(recipe.batch_size):
        some = islice(job.train.epoch(recipe.seed), min(math.ceil(128 / (recipe.batch_size or 32)), 8))
        start = distributed.result_of(accumulate(job.network.plain, some, job.train.task), device_of(job.network))
    rate, reason = default_rate(recipe, weights, recipe.epochs * job.steps_per_epoch, start)
    job.progress.chose("learning rate", f"{rate:g}", reason)
    if recipe.schedule is None:
        job.progress.chose("schedule", "one-cycle", "up to that rate in a quarter of the run, then down to zero")
    return replace(recipe, lr=rate, schedule=recipe.schedule or "one-cycle")
