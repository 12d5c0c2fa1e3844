"""The whole job, from file to file: load, fine-tune, save, and measure what was saved."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from jitkit.core.devices import device_of
from jitkit.core.state import state_of
from jitkit.data.split import Data, Split
from jitkit.inference.evaluation import evaluate_batches
from jitkit.inference.runtimes import Runtime, open_runtime
from jitkit.probing.outputs import find_output
from jitkit.saving import Saved, check_conversion, check_target, save
from jitkit.tasks.batches import ImageBatches
from jitkit.tasks.binding import Task
from jitkit.tasks.metrics import Evaluation
from jitkit.training import distributed
from jitkit.training.fit import check_same_run, run, stored_run
from jitkit.training.history import DivergedError, History
from jitkit.training.job import Job, Request, prepare
from jitkit.training.loop import Callback
from jitkit.training.recipe import BATCH_SIZE
from jitkit_converters.errors import JitkitError

_TEST_FRACTION = 0.1


@dataclass(frozen=True)
class Tuned:
    saved: Saved
    history: History
    before: Evaluation
    after: Evaluation
    """Of the saved file, in its own runtime, on `test`."""
    test: Split
    diverged: str | None = None
    """Why the run stopped, if its loss stopped being finite."""


def tune(
    model: nn.Module, data: Data, output: Path, request: Request, resume: bool, callback: Callback | None = None
) -> Tuned | None:
    """None in every process but the first, which alone writes."""
    first = distributed.this_shard().rank == 0
    distributed.from_first(lambda: check_target(model, output))
    stored = stored_run(request, resume)
    job = prepare(model, _with_test_split(data, request), None, request)
    check_same_run(job, stored)
    distributed.from_first(lambda: check_conversion(model, output))
    before = _measure(Runtime(model, "torch", device_of(model)), job) if first else None
    if before is not None:
        request.progress.starting(before)
    try:
        history, diverged = run(job, stored, None, callback), None
    except DivergedError as error:
        if not error.history.best_epoch:
            raise
        history, diverged = error.history, str(error)
    if before is None or job.test is None:
        return None
    saved = _save_or_rescue(model, output, request.folder)
    return Tuned(saved, history, before, _measure_saved(model, saved, job), job.test, diverged)


def _with_test_split(data: Data, request: Request) -> Data:
    if data.test is not None or data.train is None:
        return data
    if len(data.train) < 3:
        raise JitkitError(
            f"{data.train.source} has only {len(data.train)} sample(s): too few to hold out a test split."
        )
    # Another seed than the validation fold's, so that the two draws are unrelated.
    train, test = data.train.hold_out(_TEST_FRACTION, request.recipe.seed + 1)
    request.progress.chose("test split", f"{len(test):,} samples held out of training", "the data has no test split")
    return replace(data, train=train, test=test)


def _measure(runtime: Runtime, job: Job, task: Task | None = None) -> Evaluation:
    task = task or job.task
    assert job.test is not None and task.preprocessing is not None
    # The loss is the plain one, as `evaluate` gives it.
    plain = replace(task, objective=replace(task.objective, smoothing=0.0, class_weights=None))
    batches = ImageBatches(job.test, task.preprocessing, job.recipe.batch_size or BATCH_SIZE, device_of(runtime.model))
    return evaluate_batches(runtime, plain, batches)


def _measure_saved(model: nn.Module, saved: Saved, job: Job) -> Evaluation:
    if not saved.runnable:
        return _measure(Runtime(model, "torch", device_of(model)), job)
    device = device_of(model)
    runtime = open_runtime(saved.path, "auto", device, job.progress, anywhere=True)
    assert job.task.preprocessing is not None
    # Another format may spell the final softmax with other calls.
    probe = (job.task.preprocessing.layout.blank(3, device_of(runtime.model)),)
    return _measure(runtime, job, replace(job.task, ending=find_output(runtime.model, probe, job.task.ending.output)))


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
