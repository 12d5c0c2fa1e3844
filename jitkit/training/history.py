"""What a run gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from jitkit.core.results import Epoch, Evaluation
from jitkit.training.recipe import Recipe
from jitkit_converters.errors import JitkitError

Start = Literal["model", "solved head", "random head"]


@dataclass(frozen=True)
class History:
    epochs: tuple[Epoch, ...]
    best_epoch: int
    """The epoch whose weights the model has; 0 if it has those from before the run."""
    initial: Evaluation | None
    """On the validation data, before training."""
    recipe: Recipe
    """With the rate and the schedule that were used."""
    no_gradient: tuple[str, ...] = ()
    stopped_early: bool = False
    start: Start = "model"
    """What epoch 0 is."""
    validation: Evaluation | None = field(default=None, compare=False, repr=False)
    """Of the kept weights; None where a resumed run never measured those."""

    @property
    def best(self) -> Epoch | None:
        if self.best_epoch:
            return self.epochs[self.best_epoch - 1]
        return Epoch.at_start(self.initial) if self.initial else None

    @property
    def metrics(self) -> dict[str, float]:
        """Of the kept weights, on the validation data."""
        return self.best.metrics if self.best else {}

    @property
    def initial_metrics(self) -> dict[str, float]:
        return self.initial.metrics if self.initial else {}


class DivergedError(JitkitError):
    """The loss stopped being finite. The model holds the best weights from before that."""

    def __init__(self, message: str, history: History) -> None:
        super().__init__(message)
        self.history = history
