"""Getting a run ready. Whatever is wrong with the model, the data or the settings shows here, before any training."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from jitkit.adapt.head import NewHead
from jitkit.core.devices import device_of, emulates
from jitkit.core.isolation import state_kept
from jitkit.core.progress import Progress
from jitkit.core.state import metadata_of, remember_inputs, set_metadata
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.options import Options
from jitkit.probing.untrained import is_untrained
from jitkit.tasks.batches import Batches
from jitkit.tasks.binding import Binding, bind
from jitkit.training import distributed
from jitkit.training.checkpoint import Checkpoint, digest
from jitkit.training.defaults import LEAP, Picker
from jitkit.training.history import Start
from jitkit.training.network import Network
from jitkit.training.recipe import BATCH_SIZE, Recipe
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import exclusive

STRATIFIED = "stratified folds"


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
    start: Start = "model"
    leap: Mapping[str, Tensor] = field(default_factory=dict)
    """The values that some tensors take before the first step."""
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


@exclusive()
def prepare(model: nn.Module, given: Mapping[str, Source], request: Request, stored: Checkpoint | None = None) -> Job:
    """`given` has the data by the name of its split. A run that resumes `stored` keeps the choices made for that."""
    if "train" not in given:
        raise JitkitError("The data has no training split.")
    recipe, progress, shard = request.recipe, request.progress, distributed.this_shard()
    weights = digest(model.state_dict()) if request.folder else None
    options = request.options.resuming(stored.identity) if stored else request.options
    head = NewHead(recipe.seed, recipe.pool, recipe.add_classes) if recipe.new_head else None
    untrained = recipe.lr is None and is_untrained(model)
    binding, aligned = bind(model, list(given.values()), options, progress, new_head=head)
    stratified = has_current_splits(stored)
    sources = _with_validation(dict(zip(given, aligned, strict=True)), recipe, stratified)
    task = binding.task.for_training(sources["train"], recipe.label_smoothing, recipe.class_weights)
    plain = replace(binding, task=task)
    _warn_about_start(model, plain, sources["train"], recipe, progress)
    with state_kept(model):
        picker = Picker(model, plain, sources["train"], recipe, request.own_optimizer, stored, progress, untrained)
        recipe, start = distributed.agreed(picker.before_the_rate())
        size = recipe.batch_size or BATCH_SIZE
        augmenting = Binding(binding.preprocessor.augmented(recipe.augment or ()), task)
        train = augmenting.batches(sources["train"], model, size, shard)
        val = plain.batches(sources["val"], model, size, shard) if "val" in sources else None
        network = Network(model, task, recipe, train.probe(), progress)
        recipe = distributed.agreed(picker.with_rate(recipe, network))
        leap = picker.leap()
    set_metadata(model, replace(binding.metadata(), attached_head=metadata_of(model).attached_head))
    remember_inputs(model, train.probe())
    recipe = replace(recipe, batch_size=train.size or request.recipe.batch_size)
    job = Job(network, binding, recipe, train, val, sources.get("test"), progress, start, leap)
    progress.parameters(network.rows())
    if weights is None:
        return job
    made = {"picked": picker.picked(recipe), "the start": start, LEAP: bool(leap), STRATIFIED: stratified}
    return replace(job, folder=request.folder, identity=_identity(job, weights) | made)


def has_current_splits(stored: Checkpoint | None) -> bool:
    """A run that began with a checkpoint of version 1 keeps its own: not stratified, and never tested on `val`."""
    return stored is None or bool(stored.identity.get(STRATIFIED))


def _with_validation(sources: dict[str, Source], recipe: Recipe, stratified: bool) -> dict[str, Source]:
    train = sources["train"]
    if "val" not in sources and recipe.val_fraction > 0 and isinstance(train, Split):
        if len(train) < 2:
            raise JitkitError(f"{train.source} has one sample, so none can be held out. Use --val-fraction 0.")
        sources["train"], sources["val"] = train.hold_out(recipe.val_fraction, recipe.seed, stratified)
    if recipe.patience and "val" not in sources:
        raise JitkitError("--patience needs validation data. Give some, or for files a --val-fraction above 0.")
    return sources


def _warn_about_start(model: nn.Module, binding: Binding, train: Source, recipe: Recipe, progress: Progress) -> None:
    if emulates(device_of(model), recipe.precision):
        progress.warn(f"This CPU has no {recipe.precision} instructions, so --precision only makes training slower.")
    judge = None if recipe.new_head else binding.task.judge(model, train)
    if judge and (message := binding.preprocessor.explain_chance(model, train, judge)):
        progress.warn(message)
    for message in binding.task.warnings(model, train):
        progress.warn(message)


def _identity(job: Job, weights: str) -> dict[str, Any]:
    data = {"the training data": job.train.fingerprint(), "the validation data": job.val and job.val.fingerprint()}
    ways = ("cache_mb", "compile", "fast")  # These change how a run is computed, not what.
    settings = {f"--{name.replace('_', '-')}": value for name, value in asdict(job.recipe).items() if name not in ways}
    choices = job.binding.preprocessor.choices() | job.binding.task.choices()
    return {"the model's weights": weights, **data, **choices, **settings}
