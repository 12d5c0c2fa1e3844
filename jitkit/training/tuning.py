"""The whole job, from file to file: load, fine-tune, save, and measure what was saved."""

from __future__ import annotations

import os
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from jitkit.core.devices import device_of
from jitkit.core.results import Evaluation
from jitkit.core.state import state_of
from jitkit.data.sources import Source, sources_of
from jitkit.data.split import Data
from jitkit.inference.evaluation import Measured, measure_source
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.saving import Saved, check_conversion, check_target, save
from jitkit.training import distributed
from jitkit.training.checkpoint import Checkpoint
from jitkit.training.endings import ended_at_chance, kept_start
from jitkit.training.fit import check_same_run, run, stored_run
from jitkit.training.history import DivergedError, History
from jitkit.training.job import Job, Request, has_current_splits, prepare
from jitkit.training.loop import Callback
from jitkit.training.recipe import BATCH_SIZE
from jitkit.training.replacing import for_the_result, is_own_result, noted_in_checkpoint, stored_start
from jitkit_converters.errors import JitkitError

_TEST_FRACTION = 0.1
_ON_VALIDATION = (
    "The data has no test split, so the result is that on the validation split (val), which also chose the epoch and "
    "may flatter it."
)


@dataclass(frozen=True)
class Tuned:
    saved: Saved
    history: History
    before: Evaluation
    after: Measured
    """The saved file, in its own runtime, on the test split."""
    diverged: str | None = None
    """Why the run stopped, if its loss stopped being finite."""
    notes: tuple[str, ...] = ()
    """What stayed a guess or went badly, the worst last."""
    split: str = "test"

    def as_json(self) -> dict[str, Any]:
        after, history = self.after.result, self.history
        shared = ("accuracy", "metrics", "loss", "mean_absolute_error", "samples", "runtime", "device")
        return {
            "output": str(self.saved.path),
            "initial_accuracy": self.before.accuracy,
            "initial_metrics": self.before.metrics,
            **{name: getattr(after, name) for name in shared},
            "best_epoch": history.best_epoch,
            "epochs": [asdict(epoch) for epoch in history.epochs],
            "normalize": after.normalization,
            **{name: getattr(history.recipe, name) for name in ("batch_size", "lr", "body_lr", "schedule", "augment")},
            "no_gradient": history.no_gradient,
            "start": history.start,
            "notes": self.notes,
            "verified_by": self.saved.runtime,
            **({"ok": False, "error": self.diverged} if self.diverged else {}),
        }


def tune(
    model: nn.Module, data: Data, output: Path, request: Request, resume: bool, callback: Callback | None = None
) -> Tuned | None:
    """None in every process but the first, which alone writes."""
    distributed.from_first(lambda: check_target(model, output))
    with stored_run(request, resume) as stored:
        if stored is not None and is_own_result(model, output, stored):
            return _finished(model, data, output, request, stored)
        return _tuned(model, data, output, request, stored, callback)


def _finished(model: nn.Module, data: Data, output: Path, request: Request, stored: Checkpoint) -> Tuned | None:
    """Measures the result of a run again, and changes nothing."""
    request, comparable = for_the_result(request, stored)
    sources, _ = _sources(data, request, stored)
    job = prepare(model, sources, request, comparable)
    check_same_run(job, comparable)
    if distributed.this_shard().rank:
        return None
    saved, position = Saved(output, state_of(model).format, None, None), stored.position
    history = History(tuple(position.epochs), position.best_epoch, None, job.recipe, start=stored.identity["the start"])
    after, note = _measure_saved(model, saved, job), f"The run had finished, and {output.name} is its result already."
    return Tuned(saved, history, stored_start(stored, after.result.legend), after, None, (note,))


def _tuned(
    model: nn.Module, data: Data, output: Path, request: Request, stored: Checkpoint | None, callback: Callback | None
) -> Tuned | None:
    first = distributed.this_shard().rank == 0
    sources, test_is_val = _sources(data, request, stored)
    job = prepare(model, sources, request, stored)
    check_same_run(job, stored)
    distributed.from_first(lambda: check_conversion(model, output))
    before = _measure(Runtime(model, "torch", device_of(model)), job).result if first else None
    if before is not None:
        request.progress.starting(before)
    try:
        history, diverged = run(job, stored, None, callback), None
    except DivergedError as error:
        if not error.history.epochs:
            raise
        history, diverged = error.history, str(error)
    if before is None:
        return None
    with noted_in_checkpoint(model, output, request.folder, before):
        saved = _save_or_rescue(model, output, request.folder)
    after, task = _measure_saved(model, saved, job), job.binding.task
    on_val = _ON_VALIDATION if test_is_val and job.val is not None else None
    endings = (kept_start(history, task), ended_at_chance(history, task, after.result))
    notes = tuple(filter(None, (on_val, *job.binding.preprocessor.guesses(), *endings)))
    return Tuned(saved, history, before, after, diverged, notes, "validation" if on_val else "test")


def _sources(data: Data, request: Request, stored: Checkpoint | None) -> tuple[dict[str, Source], bool]:
    """The splits, with one to test on; and whether that is the data's validation split."""
    current = has_current_splits(stored)
    if test_is_val := current and data.test is None and data.val is not None:
        data = replace(data, test=data.val)
    elif data.test is None and data.train is not None:
        if len(data.train) < 3:
            raise JitkitError(f"{data.train.source} has only {len(data.train)} sample(s): too few for a test split.")
        # Another seed than the validation fold's, so that the two draws are unrelated.
        train, test = data.train.hold_out(_TEST_FRACTION, request.recipe.seed + 1, stratified=current)
        request.progress.chose("test split", f"{len(test):,} samples held out of training", "the data has none")
        data = replace(data, train=train, test=test)
    return sources_of(data if request.recipe.val_fraction else replace(data, val=None), BATCH_SIZE), test_is_val


def _measure(runtime: Runtime, job: Job) -> Measured:
    assert job.test is not None
    return measure_source(runtime, job.binding, job.test, job.recipe.batch_size or BATCH_SIZE)


def _measure_saved(model: nn.Module, saved: Saved, job: Job) -> Measured:
    if not saved.runnable:
        return _measure(Runtime(model, "torch", device_of(model)), job)
    device = device_of(model)
    runtime = open_runtime(saved.path, "auto", device, job.progress, anywhere=True)
    # Another format may spell the final softmax with other calls.
    task = job.binding.task.rebound(runtime.model, job.binding.preprocessor.probe(job.test, device_of(runtime.model)))
    return _measure(runtime, replace(job, binding=replace(job.binding, task=task)))


def _save_or_rescue(model: nn.Module, output: Path, checkpoints: Path | None) -> Saved:
    try:
        return save(model, output)
    except (Exception, KeyboardInterrupt) as error:
        error.add_note(_rescue(model, output, checkpoints))
        raise


def _rescue(model: nn.Module, output: Path, checkpoints: Path | None) -> str:
    """Keep the trained weights in the first place that takes them, and say where."""
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    record = state_of(model).metadata.to_json()
    for folder in (checkpoints, output.parent, Path.cwd(), Path(tempfile.gettempdir()), Path.home()):
        if folder is None:
            continue
        name = None
        try:
            handle, name = tempfile.mkstemp(".safetensors", f"{output.stem[:64]}-rescued-", folder)
            os.close(handle)
            save_file(tensors, name, {"jitkit": record} if record else None)
        except (OSError, SafetensorError):
            if name is not None:
                Path(name).unlink(missing_ok=True)
            continue
        return (
            f"The trained weights are kept in {name}. Put them into the model with: "
            f"jitkit convert {state_of(model).path} {output} --weights {name}"
        )
    return "No folder had room for the trained weights either." + (" --resume has them." if checkpoints else "")
