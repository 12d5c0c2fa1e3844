"""The epochs of a run: steps, validation, the best state, and checkpoints."""

from __future__ import annotations

import hashlib
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice

import torch
from torch import Tensor

from jitkit.core.devices import device_of, seed_devices
from jitkit.core.isolation import evaluating
from jitkit.core.results import Epoch, Evaluation
from jitkit.inference.evaluation import accumulate
from jitkit.tasks.protocol import Batch
from jitkit.training import distributed
from jitkit.training.acceleration import Paths
from jitkit.training.checkpoint import Checkpoint, Position, differences, write_checkpoint
from jitkit.training.history import DivergedError, History
from jitkit.training.interrupts import Interrupt, Interrupted, deferred_interrupt
from jitkit.training.job import Job
from jitkit.training.optimizers import rate_factor
from jitkit.training.selection import is_best
from jitkit.training.step import Stepper
from jitkit_converters.errors import JitkitError
from jitkit_converters.torch_compat import exclusive

Callback = Callable[[Epoch], object]

_CHECKPOINT_SECONDS = 60
_GPU_STEPS_BETWEEN_LOOKS = 25
"""Looking at the loss makes the host wait for a GPU, so there it is done only now and then."""


class Loop:
    def __init__(self, job: Job, stepper: Stepper, paths: Paths, callback: Callback | None) -> None:
        self._job, self._stepper, self._paths, self._callback = job, stepper, paths, callback
        self._network, self._recipe = job.network, job.recipe
        self._device, self._shard = device_of(job.network), distributed.this_shard()
        self._position = Position()
        self._best = _copied(self._network.state())
        self._initial: Evaluation | None = None
        self._kept: Evaluation | None = None
        self._saved_at, self._unsaved = time.monotonic(), ""
        self._choices = {
            "fast paths": list(paths.choices),
            "device": self._device.type,
            "threads": torch.get_num_threads(),
            "processes": self._shard.count,
            "torch": str(torch.__version__),
        }

    def run(self, resumed: Checkpoint | None) -> History:
        """Leaves the model with the weights of the best epoch."""
        self._initial = self._validate()
        if resumed is not None:
            self._resume(resumed)
        else:
            _put(self._job.leap, self._network.state())
        try:
            with deferred_interrupt(self._job.folder is not None) as interrupt:
                while not self._position.finished:
                    self._train_epoch(interrupt)
                    self._close_epoch()
                    self._stop_if(self._anyone(bool(interrupt.number)), interrupt)
        except DivergedError:
            _put(self._best, self._network.state())
            raise
        else:
            _put(self._best, self._network.state())
        return self._history()

    def _train_epoch(self, interrupt: Interrupt) -> None:
        position, steps = self._position, self._job.steps_per_epoch
        number = len(position.epochs) + 1
        self._network.run = self._paths.train
        self._network.use_channels_last()
        self._network.model.train()
        started = time.perf_counter() - position.seconds
        unseen = torch.zeros(2, device=self._device)
        self._job.progress.step(number, position.step, steps)
        for batches in self._steps(number):
            factor = rate_factor(self._recipe, (number - 1) * steps + position.step, steps)
            with exclusive():
                seed_devices(_mixed(self._recipe.seed, number, position.step, self._shard.rank), self._device)
                loss, weight = self._stepper(batches, factor)
            unseen[0] += loss
            position.step += 1
            position.weight_sum += weight
            if self._device.type == "cpu" or position.step % _GPU_STEPS_BETWEEN_LOOKS == 0 or position.step == steps:
                unseen[1].fill_(bool(interrupt.number))
                loss_sum, interrupted = distributed.summed(unseen).tolist()
                unseen.zero_()
                position.loss_sum += loss_sum
                position.seconds = time.perf_counter() - started
                if not math.isfinite(loss_sum):
                    raise self._diverged(f"The loss became {loss_sum}")
                if interrupted or time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                    self._save()
                self._stop_if(bool(interrupted), interrupt)
            self._job.progress.step(number, position.step, steps)

    def _steps(self, number: int) -> Iterator[list[Batch]]:
        count = self._recipe.accumulate
        batches = self._job.train.in_parts(_mixed(self._recipe.seed, number), self._position.step * count)
        return iter(lambda: list(chain.from_iterable(islice(batches, count))), [])

    def _batches_so_far(self) -> Iterator[Batch]:
        done, steps = len(self._position.epochs), self._position.step
        for number, count in enumerate([*[None] * done, steps * self._recipe.accumulate], 1):
            yield from islice(self._job.train.epoch(_mixed(self._recipe.seed, number)), count)

    def _close_epoch(self) -> None:
        position, steps, started = self._position, self._job.steps_per_epoch, time.perf_counter()
        distributed.take_from_first(self._network.changing_buffers)
        result = self._validate()
        watched = (*self._network.optimized().values(), *self._network.changing_buffers)
        if not _are_finite(watched) or (result and not math.isfinite(result.loss)):
            raise self._diverged("The weights or the validation loss stopped being finite")
        number = len(position.epochs) + 1
        seconds = position.seconds + time.perf_counter() - started
        rate = self._stepper.rate * rate_factor(self._recipe, number * steps - 1, steps)
        epoch = Epoch.of(number, position.loss_sum / (position.weight_sum or 1), result, seconds, rate)
        best, anneals = position.best_epoch, self._recipe.schedule in ("one-cycle", "cosine")
        if is_best([*position.epochs, epoch], best, self._initial, self._job.train.task.monitor, anneals):
            best, self._kept = number, result
            _put(self._network.state(), self._best)
        done = number == self._recipe.epochs or number - best >= (self._recipe.patience or math.inf)
        self._position = Position([*position.epochs, epoch], best_epoch=best, finished=done)
        self._save()
        self._job.progress.epoch(epoch)
        self._network.write_back()
        if self._anyone(self._callback is not None and self._callback(epoch) is True):
            self._position.finished = True
            self._save()

    def _validate(self) -> Evaluation | None:
        if (val := self._job.val) is None:
            return None
        with exclusive(), evaluating(self._network.model):
            return distributed.result_of(accumulate(self._paths.val, val.epoch(), val.task), self._device)

    def _anyone(self, flag: bool) -> bool:
        return bool(distributed.summed(torch.tensor(int(flag), device=self._device)))

    def _stop_if(self, interrupted: bool, interrupt: Interrupt) -> None:
        if interrupted:
            saved = f"The run is saved in {self._job.folder}: go on with --resume."
            raise Interrupted(f"Interrupted. {self._unsaved or saved}", interrupt.number or signal.SIGINT)

    def _save(self) -> None:
        if self._job.folder is not None and self._shard.rank == 0:
            moments, values = self._stepper.state()
            tensors = {"weights": self._network.state(), "best": self._best, "optimizer": moments}
            checkpoint = Checkpoint(self._job.identity, self._choices, self._position, tensors, values)
            try:
                write_checkpoint(self._job.folder, checkpoint)
            except JitkitError as error:
                if not self._unsaved:
                    self._job.progress.warn(f"{error} The run goes on, and tries again at the next checkpoint.")
                self._unsaved = str(error)
            else:
                self._unsaved = ""
        self._saved_at = time.monotonic()

    def _resume(self, checkpoint: Checkpoint) -> None:
        self._position = checkpoint.position
        _put(checkpoint.tensors["weights"], self._network.state())
        _put(checkpoint.tensors["best"], self._best)
        self._stepper.restore(checkpoint.tensors["optimizer"], checkpoint.values)
        if self._paths.refill and not self._position.finished:
            with exclusive():
                self._paths.refill(self._batches_so_far())
        where = f"{len(self._position.epochs)} epoch(s) and {self._position.step} step(s)"
        self._job.progress.chose("start", f"after {where}", "from the checkpoint")
        if changed := differences(checkpoint.choices, self._choices):
            self._job.progress.warn(
                f"The last bits may differ from a run that was never stopped: {'; '.join(changed)}."
            )

    def _diverged(self, what: str) -> DivergedError:
        position, rate = self._position, self._stepper.rate
        kept = f"of epoch {position.best_epoch}" if position.best_epoch else "from before training"
        return DivergedError(
            f"{what} in epoch {len(position.epochs) + 1}, by step {position.step}, so the run has stopped and keeps "
            f"the weights {kept}. Try a lower rate (--lr {rate / 10:g}), --clip-norm 1 or --warmup 1, "
            "and check the scale of the inputs.",
            self._history(),
        )

    def _history(self) -> History:
        position = self._position
        early = position.finished and len(position.epochs) < self._recipe.epochs
        no_gradient = self._network.no_gradient
        run = tuple(position.epochs), position.best_epoch, self._initial, self._recipe
        return History(*run, no_gradient, early, self._job.start, self._kept if position.best_epoch else self._initial)


def _mixed(*numbers: int) -> int:
    """A seed that depends on all of these numbers, and is unrelated to that of their neighbours."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:7])


@torch.no_grad()
def _are_finite(tensors: Iterable[Tensor]) -> bool:
    """A sum is the cheapest test, but may overflow."""
    return all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors)


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


@torch.no_grad()
def _put(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        source = sources.get(name, target)
        if source.shape == target.shape:
            target.copy_(source)
        else:  # A stateful model may keep a buffer of its last batch's size.
            target.data = source.detach().to(target.device, copy=True)
