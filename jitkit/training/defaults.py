"""What jitkit picks where the user gives no rate. docs/fine-tuning.md has the rules and what they rest on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from jitkit.adapt.usage import batch_norms
from jitkit.core.devices import device_of, explaining_memory, forked_random, seed_devices
from jitkit.core.isolation import evaluating
from jitkit.core.progress import Progress
from jitkit.core.results import Evaluation
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.inference.evaluation import accumulate
from jitkit.speed.products import fast_products, has_large_products
from jitkit.tasks.batches import Batches
from jitkit.tasks.binding import Binding
from jitkit.tasks.protocol import sample_count
from jitkit.training import distributed
from jitkit.training.checkpoint import Checkpoint
from jitkit.training.history import Start
from jitkit.training.network import Network
from jitkit.training.rate import Outset, measured_rates
from jitkit.training.recipe import BATCH_SIZE, Recipe
from jitkit.training.solving import solve_head

LEAP = "first step solves the head"
_PICKED = ("lr", "body_lr", "schedule", "batch_size", "augment", "freeze_batchnorm")
_SMALLEST_BATCH = 16
_ACTIVATION_BYTES = 2 << 30
_FEW_SAMPLES = 2048
_STARTS_WELL = 0.25
_STATISTICS_BATCHES = 48
_TRIAL_BATCH = 32
_TRIAL_SAMPLES = 256


@dataclass
class Picker:
    model: nn.Module
    binding: Binding
    """With the training loss, and without augmentation."""
    train: Source
    asked: Recipe
    own_optimizer: bool
    stored: Checkpoint | None
    progress: Progress
    untrained: bool
    _start: Start = field(default="model", init=False)
    _before_leap: dict[str, Tensor] = field(default_factory=dict, init=False)

    @property
    def automatic(self) -> bool:
        return self.asked.lr is None and not self.own_optimizer

    def before_the_rate(self) -> tuple[Recipe, Start]:
        """Solves a new head, in place, and settles all else that the rate depends on."""
        recipe = self.asked
        self._start = "random head" if recipe.new_head else "model"
        solves = self.stored.identity.get("the start") == "solved head" if self.stored else self.automatic
        if recipe.new_head and solves and not (self.binding.task.hints.renews_statistics and self._trains_batchnorm):
            self._start = "solved head" if self._solve() else self._start
        elif self.stored.identity.get(LEAP) if self.stored else self._needs_a_leap():
            self._before_leap = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
            self._solve()
        if pinned := self._pinned():
            recipe = replace(recipe, **pinned)
        else:
            recipe = replace(recipe, batch_size=recipe.batch_size or self._batch_size())
            if self.automatic:
                recipe = replace(recipe, augment=self._augmentations(), freeze_batchnorm=self._holds_batchnorm())
        return replace(recipe, augment=recipe.augment or ()), self._start

    def with_rate(self, recipe: Recipe, network: Network) -> Recipe:
        if recipe.lr is not None or self.own_optimizer:
            return replace(recipe, schedule=recipe.schedule or "constant")
        task, hints = self.binding.task, self.binding.task.hints
        if hints.rates and recipe.optimizer.startswith("adam") and not self.untrained:
            lr, body_lr = hints.rates if recipe.new_head else (hints.rates[1], None)
            reason = "the usual one for this task"
            if body_lr is not None:
                network.head = network.head or task.head(self.model, self._trial.probe())
        else:
            samples = len(self.train) if isinstance(self.train, Split) else 0
            start = Outset(
                task.headroom(self._before),
                samples,
                self.untrained,
                "solved head" if self._before_leap else self._start,
            )
            with explaining_memory(recipe.batch_size):
                lr, body_lr, reason = measured_rates(network, self._trial, recipe, start)
        self.progress.chose("learning rate", f"{lr:g}", reason)
        if recipe.body_lr is None and body_lr is not None and not recipe.head_only:
            self.progress.chose("body's rate", f"{body_lr:g}", "lower than that of a head that starts at random")
            recipe = replace(recipe, body_lr=body_lr)
        if recipe.schedule is None:
            self.progress.chose("schedule", "one-cycle", "up to that rate in a quarter of the run, then down to zero")
        return replace(recipe, lr=lr, schedule=recipe.schedule or "one-cycle")

    def picked(self, recipe: Recipe) -> list[str]:
        return [name for name in _PICKED if getattr(recipe, name) != getattr(self.asked, name)]

    def _pinned(self) -> dict[str, Any]:
        """What was picked for the run that is resumed. Version 1 of the checkpoint does not list that."""
        if self.stored is None or not self.automatic:
            return {}
        identity = self.stored.identity
        names = [name for name in identity.get("picked", _PICKED) if name in _PICKED]
        left_open = [name for name in names if getattr(self.asked, name) is getattr(Recipe, name)]
        return {name: identity.get(f"--{name.replace('_', '-')}") for name in left_open}

    @cached_property
    def _trial(self) -> Batches:
        """The same in every process."""
        size = min(self.asked.batch_size or self._fitting_size, self._usual_size, _TRIAL_BATCH)
        return self.binding.batches(self.train, self.model, size)

    @cached_property
    def _before(self) -> Evaluation:
        """How the start does on training samples that it has not been fitted to."""
        task, trial = self.binding.task, self._trial
        number = min(_TRIAL_SAMPLES // (trial.size or _TRIAL_BATCH), max(len(trial) // 2, 2), 8)
        with evaluating(self.model), explaining_memory(self.asked.batch_size or trial.size):
            some = islice(trial.epoch(self.asked.seed), number)
            return accumulate(lambda *inputs: task.forward(self.model, *inputs), some, task).result()

    def leap(self) -> dict[str, Tensor]:
        """What solving the model's own head changed. The model gets its weights back, since those are epoch 0."""
        tensors = self.model.state_dict()
        moved = {name: tensors[name].clone() for name, old in self._before_leap.items() if not old.equal(tensors[name])}
        for name in moved:
            tensors[name].copy_(self._before_leap[name])
        return moved

    def _needs_a_leap(self) -> bool:
        free = not (self.asked.new_head or self.asked.lora or self.asked.freeze)
        return self.automatic and free and self.binding.task.is_off_scale(self._before)

    @cached_property
    def _trains_batchnorm(self) -> bool:
        held = self.asked.head_only or self.asked.freeze_batchnorm
        return not held and bool(batch_norms(self.model, self._trial.probe()))

    def _solve(self) -> bool:
        absent = self.binding.task.absent_classes(self.train) if self.asked.add_classes else []
        onednn = self.asked.fast and has_large_products(self.model)
        with explaining_memory(self.asked.batch_size or self._trial.size), fast_products(onednn):
            if self.untrained and self._trains_batchnorm:
                self._gather_statistics()
            held_out = solve_head(self.model, self._trial, absent, self.asked.seed)
        if held_out is not None:
            distributed.take_from_first(self.model.state_dict().values())
            self._before = held_out
            self.progress.chose("start", "a solved head", f"cross-validated: {held_out.headline()}")
        return held_out is not None

    @torch.no_grad()
    def _gather_statistics(self) -> None:
        """Those of an untrained BatchNorm say nothing of the features that the head will get in training."""
        mode, batches = self.model.training, (b for seed in count() for b in self._trial.epoch(seed))
        with forked_random(device_of(self.model)):
            seed_devices(self.asked.seed, device_of(self.model))
            self.model.train()
            for batch in islice(batches, _STATISTICS_BATCHES):
                if sample_count(batch.inputs) > 1:
                    self.model(*batch.inputs)
            self.model.train(mode)

    @property
    def _usual_size(self) -> int:
        """No rate makes up for a run of a few steps, so small data gets small batches."""
        size = self.binding.task.hints.batch_size or BATCH_SIZE
        while isinstance(self.train, Split) and size > _SMALLEST_BATCH and len(self.train) < 32 * size:
            size //= 2
        return size

    @cached_property
    def _fitting_size(self) -> int:
        """The largest power of two whose activations stay within a fixed budget, so on any machine the same."""
        if not isinstance(self.train, Split):
            return BATCH_SIZE
        probe, saved = self.binding.batches(self.train, self.model, 1).probe(), dict[int, int]()

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with evaluating(self.model), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            self.binding.task.forward(self.model, *probe)
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        needed = sum(size for address, size in saved.items() if address not in weights) / sample_count(probe)
        return 1 << max(int(_ACTIVATION_BYTES / max(needed, 1)).bit_length() - 1, 1)

    def _batch_size(self) -> int | None:
        if not isinstance(self.train, Split):
            return None
        if not self.automatic and not self.binding.task.hints.batch_size:
            return BATCH_SIZE
        size = min(self._usual_size, self._fitting_size)
        if size < self._usual_size:
            self.progress.chose("batch size", size, f"more would take over {_ACTIVATION_BYTES >> 30} GB in a step")
        elif size == self.binding.task.hints.batch_size:
            self.progress.chose("batch size", size, "the usual one for this task")
        elif size != BATCH_SIZE:
            self.progress.chose(
                "batch size", size, f"{BATCH_SIZE} would make too few steps of {len(self.train):,} samples"
            )
        return size

    def _augmentations(self) -> tuple[str, ...]:
        if self.asked.augment is not None or self.asked.head_only:
            return tuple(self.asked.augment or ())
        usual, hinted = self.binding.preprocessor.usual_augmentations(self.train), self.binding.task.hints.augment
        names = usual if hinted is None or not usual else hinted
        if names:
            self.progress.chose("augmentation", ",".join(names), "the images are photos; --augment none turns it off")
        return names

    def _holds_batchnorm(self) -> bool:
        reason = None
        if self._start == "solved head" and isinstance(self.train, Split) and len(self.train) < _FEW_SAMPLES:
            reason = "the head was solved for its statistics, and the data is too small for better ones"
        elif self.binding.task.is_skewed(self.train) and self.binding.task.headroom(self._before) < _STARTS_WELL:
            # Statistics from a few classes would spoil it for the others, and validation would not show that.
            reason = "the model starts well, and the classes are skewed"
        if self.asked.freeze_batchnorm or self.asked.head_only or self.untrained or reason is None:
            return self.asked.freeze_batchnorm
        if holds := self._trains_batchnorm:
            self.progress.chose("batch normalisation", "frozen", reason)
        return holds
