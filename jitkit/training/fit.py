"""`fit`: fine-tune a model in place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from jitkit.adapt.usage import requiring_grad
from jitkit.core.atomic import owned
from jitkit.core.devices import device_of, explaining_memory, forked_random, made_current
from jitkit.core.isolation import state_kept
from jitkit.core.progress import Progress, Silent
from jitkit.core.state import metadata_of
from jitkit.data.loader import Loader
from jitkit.data.settings import DataSettings
from jitkit.data.sources import DataLike, Source, read_data, sources_of
from jitkit.modalities.options import Loss, Options
from jitkit.training import distributed
from jitkit.training.acceleration import accelerate
from jitkit.training.checkpoint import Checkpoint, differences, prepare_folder, read_checkpoint
from jitkit.training.endings import ended_at_chance, kept_start
from jitkit.training.history import History
from jitkit.training.job import Job, Request, prepare
from jitkit.training.loop import Callback, Loop
from jitkit.training.optimizers import OptimizerLike, make_optimizer
from jitkit.training.recipe import BATCH_SIZE, Recipe
from jitkit.training.step import Stepper
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import exclusive


def fit(
    model: nn.Module,
    data: DataLike,
    *,
    val: DataLike | None = None,
    loss: Loss = "auto",
    optimizer: OptimizerLike = "adam",
    callback: Callback | None = None,
    device: str | torch.device | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> History:
    """Train `model`, and leave it in eval mode with the weights of its best epoch.

    `data` comes from `load_data`, or is a DataLoader of (inputs..., targets). `loss` and `optimizer` are names, or
    your own; the optimizer may also be a function of the parameters. `callback` gets each `Epoch`, and ends the run
    by returning True. `settings` are the flags of `jitkit train`, such as `epochs=3, lr=1e-3, normalize="unit"`:
    see docs/reference.md.
    """
    if not isinstance(model, nn.Module):
        raise JitkitError(f"fit trains a module, not a {type(model).__name__}. Load the file with jitkit.load first.")
    own = None if isinstance(optimizer, str) else optimizer
    if own is not None:
        _check_own_optimizer(own, settings)
    settings |= {"optimizer": "adam" if own is not None else optimizer, "loss": loss}
    reading = DataSettings.taken_from(settings)
    data, val = (read_data(each, reading, metadata_of(model)) for each in (data, val))
    options, recipe = Options.taken_from(settings), Recipe.of(settings)
    sources = _sources(data, val, recipe)
    with distributed.joined(device or device_of(model)) as target:
        model.to(target)
        progress = (progress or Progress()) if distributed.this_shard().rank == 0 else Silent()
        folder = None if checkpoint_dir is None else Path(checkpoint_dir)
        request = Request(recipe, options, folder, progress, own is not None)
        if settings.get("val_fraction") and val is None and isinstance(sources.get("train"), Loader):
            progress.warn("val_fraction holds nothing out of a DataLoader. Give validation data as val.")
        with stored_run(request, resume) as stored:
            job = prepare(model, sources, request, stored)
            check_same_run(job, stored)
            history, task = run(job, stored, own, callback), job.binding.task
    if history.start != "solved head" and (message := kept_start(history, task)):
        progress.warn(message)
    if history.validation and (message := ended_at_chance(history, task, history.validation)):
        progress.warn(message)
    return history


@contextmanager
def stored_run(request: Request, resume: bool) -> Iterator[Checkpoint | None]:
    """The checkpoint to go on from. The folder is this run's alone, and an unfinished run is never overwritten."""
    folder = request.folder
    if folder is None:
        if resume:
            raise JitkitError("--resume needs the --checkpoint-dir of the run to go on with.")
        yield None
        return

    def read() -> Checkpoint | None:
        prepare_folder(folder)
        held.enter_context(owned(folder))
        stored = read_checkpoint(folder)
        if stored is not None and not resume and not stored.position.finished:
            raise JitkitError(f"{folder} holds an unfinished run. Go on with --resume, or name another folder.")
        return stored if resume else None

    with ExitStack() as held:
        stored: Checkpoint | None = distributed.from_first(read)
        if resume and stored is None:
            request.progress.warn(f"{folder} holds no checkpoint yet, so the run starts from the beginning.")
        yield stored


def check_same_run(job: Job, stored: Checkpoint | None) -> None:
    if stored is not None and (changed := differences(stored.identity, job.identity)):
        raise JitkitError(
            f"The checkpoint in {job.folder} is of another run: {'; '.join(changed)}. Resume with the model as it "
            "was loaded, the same data and the same settings, or name another folder."
        )


def run(job: Job, stored: Checkpoint | None, own_optimizer: Any = None, callback: Callback | None = None) -> History:
    network, recipe = job.network, job.recipe
    with (
        requiring_grad(network.model, network.trained.values()),
        _as_training(network.model, recipe.batch_size),
        state_kept(network.model, carried=isinstance(job.train.source, Loader)),
    ):
        paths = accelerate(network, job.train, job.val, recipe, channels_last=own_optimizer is None)
        try:
            network.use_channels_last()
            stepper = Stepper(network, job.train.task, _optimizer(job, own_optimizer), recipe)
            if paths.replayable and own_optimizer is None:
                stepper.replay_steps()
            return Loop(job, stepper, paths, callback).run(stored)
        finally:
            network.write_back()


@contextmanager
def _as_training(model: nn.Module, batch_size: int | None) -> Iterator[None]:
    """Gradients on, and a GPU's kernels repeatable. Afterwards the caller's random state and switches are back."""
    device, cudnn = device_of(model), torch.backends.cudnn
    # Not cudnn.flags, which reads the old TF32 switch, and so fails once one of the new ones has been set.
    before = cudnn.deterministic, cudnn.benchmark
    random = ExitStack()
    try:
        random.enter_context(forked_random(device))
        if device.type == "cuda":
            cudnn.deterministic, cudnn.benchmark = True, False
        with made_current(device), torch.enable_grad(), explaining_memory(batch_size):
            yield
    finally:
        if device.type == "cuda":
            cudnn.deterministic, cudnn.benchmark = before
        with exclusive():  # Another thread's step may be drawing from the generator.
            random.close()
        model.eval()
        model.zero_grad()


def _optimizer(job: Job, own: Any) -> Optimizer:
    recipe, tensors = job.recipe, job.network.optimized()
    if own is not None:
        made: Optimizer = own if isinstance(own, Optimizer) else own(list(tensors.values()))
        if isinstance(made, torch.optim.LBFGS):
            raise JitkitError("LBFGS runs the model several times in a step, which fit does not. Write a loop for it.")
        held = {id(parameter) for group in made.param_groups for parameter in group["params"]}
        if held.isdisjoint(map(id, tensors.values())):
            raise JitkitError("The optimizer holds none of the parameters to be trained. Make it from this model's.")
        return made
    rate = recipe.lr or 0.0
    in_body = {name for name in tensors if name.rsplit(".lora_")[0] not in job.network.head and recipe.body_lr}
    head = [tensor for name, tensor in tensors.items() if name not in in_body]
    body = [tensor for name, tensor in tensors.items() if name in in_body]
    return make_optimizer(recipe, [(head, rate), (body, recipe.body_lr or rate)])


def _check_own_optimizer(optimizer: Any, settings: dict[str, Any]) -> None:
    for name in ("lr", "body_lr", "momentum", "weight_decay"):
        if settings.get(name) is not None:
            raise JitkitError(f"{name} is set in your own optimizer, so it cannot be given to fit as well.")
    if isinstance(optimizer, Optimizer) and (settings.get("new_head") or settings.get("lora")):
        raise JitkitError(
            "new_head and lora make parameters that your optimizer does not hold. "
            "Pass a function instead: optimizer=lambda parameters: torch.optim.Adam(parameters)."
        )


def _sources(data: DataLike, val: DataLike | None, recipe: Recipe) -> dict[str, Source]:
    sources = sources_of(data, recipe.batch_size or BATCH_SIZE, shuffle=True)
    if val is not None:
        given = sources_of(val, recipe.batch_size or BATCH_SIZE)
        sources["val"] = next(given[name] for name in ("val", "test", "train") if name in given)
    if len(set(map(type, sources.values()))) > 1:
        raise JitkitError("The training and validation data must both come from load_data, or both be DataLoaders.")
    return {name: source for name, source in sources.items() if name != "val" or val is not None or recipe.val_fraction}
