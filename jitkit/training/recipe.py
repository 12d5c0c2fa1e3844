"""The settings of a run. This module imports no torch, so that the command line can list them."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from jitkit_converters.errors import JitkitError

OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
SCHEDULES = ("constant", "step", "cosine", "one-cycle")
AUGMENTATIONS = ("shift", "flip", "crop", "color", "rotate")
POOLS = ("cls", "mean")
BATCH_SIZE = 256
PRECISIONS = ("fp32", "bf16", "fp16")
_SPELLINGS = {
    "onecycle": "one-cycle",
    "one_cycle": "one-cycle",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
}


@dataclass(frozen=True)
class Recipe:
    """Each field is a keyword of `fit` and a flag of `jitkit train`; docs/reference.md explains them."""

    epochs: int = 5
    batch_size: int | None = None
    seed: int = 0
    val_fraction: float = 0.1
    patience: int | None = None

    optimizer: str = "adam"
    lr: float | None = None
    body_lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    schedule: str | None = None
    warmup: float | None = None
    step_size: int | None = None
    gamma: float = 0.1
    clip_norm: float | None = None
    clip_value: float | None = None
    accumulate: int = 1

    label_smoothing: float = 0.0
    class_weights: str | Sequence[float] | None = None
    augment: Sequence[str] | None = None

    new_head: bool = False
    add_classes: bool = False
    pool: str | None = None
    head_only: bool = False
    freeze: Sequence[str] = ()
    unfreeze: Sequence[str] = ()
    freeze_batchnorm: bool = False
    lora: int | None = None
    lora_target: Sequence[str] = ()

    precision: str = "fp32"
    compile: bool = False
    fast: bool = True
    cache_mb: int = 1024

    @staticmethod
    def of(settings: dict[str, Any]) -> Recipe:
        names = [field.name for field in fields(Recipe)]
        for name in settings.keys() - set(names):
            close = difflib.get_close_matches(name.replace("learning_rate", "lr"), names, 1)
            raise JitkitError(f"There is no setting called {name}." + (f" Did you mean {close[0]}?" if close else ""))
        # NumPy's and torch's scalars come from searches over settings.
        return Recipe(**{name: v.item() if getattr(v, "ndim", None) == 0 else v for name, v in settings.items()})

    def __post_init__(self) -> None:
        self._tidy()
        for name, choices in (("optimizer", OPTIMIZERS), ("schedule", (*SCHEDULES, None)), ("precision", PRECISIONS)):
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(filter(None, choices))}")
        self._require(
            "augment", set(self.augment or ()) <= set(AUGMENTATIONS), f"none, or of {', '.join(AUGMENTATIONS)}"
        )
        self._require("pool", self.pool in (*POOLS, None), " or ".join(POOLS))
        for name in ("epochs", "batch_size", "accumulate", "patience", "step_size", "lora"):
            value = getattr(self, name)
            self._require(name, value is None or (isinstance(value, int) and value >= 1), "a whole number from 1")
        for name in ("clip_norm", "clip_value", "gamma"):
            self._require(name, (value := getattr(self, name)) is None or 0 < value < math.inf, "above 0")
        for name in ("lr", "body_lr", "weight_decay", "warmup", "cache_mb", "seed"):
            self._require(name, (value := getattr(self, name)) is None or 0 <= value < math.inf, "0 or more")
        for name in ("val_fraction", "label_smoothing", "momentum"):
            self._require(name, (value := getattr(self, name)) is None or 0 <= value < 1, "at least 0 and below 1")
        self._require("warmup", (self.warmup or 0) < self.epochs, "fewer epochs than the run has")
        weights = self.class_weights
        sound = weights in (None, "balanced") or (isinstance(weights, tuple) and all(0 < w < math.inf for w in weights))
        self._require("class_weights", sound, '"balanced", or a number above 0 for each class')
        if self.head_only and (self.lora or self.body_lr):
            raise JitkitError("--head-only freezes the body, so it cannot go with --lora or --body-lr.")
        if self.lora_target and not self.lora:
            raise JitkitError("--lora-target goes with --lora RANK.")
        if self.step_size and self.schedule != "step":
            raise JitkitError("--step-size goes with --schedule step.")

    def _tidy(self) -> None:
        augment = self.augment.replace(" ", "").split(",") if isinstance(self.augment, str) else self.augment
        weights = self.class_weights
        tidy = {
            "augment": None if augment is None else tuple(dict.fromkeys(n for n in augment if n not in ("", "none"))),
            "new_head": bool(self.new_head or self.add_classes or self.pool),
            **{name: _globs(getattr(self, name)) for name in ("freeze", "unfreeze", "lora_target")},
            "class_weights": weights if weights is None or isinstance(weights, str) else tuple(map(float, weights)),
            "optimizer": self.optimizer.lower(),
            "schedule": _SPELLINGS.get(self.schedule or "", self.schedule),
            "precision": _SPELLINGS.get(self.precision, self.precision),
        }
        for name, value in tidy.items():
            object.__setattr__(self, name, value)

    def _require(self, name: str, sound: bool, what: str) -> None:
        if not sound:
            raise JitkitError(f"--{name.replace('_', '-')} must be {what}, not {getattr(self, name)!r}.")


def _globs(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())
