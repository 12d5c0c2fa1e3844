"""What a run gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from jitkit.training.recipe import Recipe
from jitkit_converters.errors import JitkitError

if TYPE_CHECKING:
    from jitkit.tasks.metrics import Evaluation


@dataclass(frozen=True)
class Epoch:
    epoch: int
    """Counted from 1."""
    loss: float
    val_accuracy: float | None
    val_loss: float | None
    seconds: float
    lr: float
    """The rate of the epoch's last step."""

    def beats(self, other: Epoch) -> bool:
        """By validation accuracy, then by validation loss. Without validation, the later epoch wins."""
        if self.val_loss is None or other.val_loss is None:
            return True
        return (self.val_accuracy or 0, -self.val_loss) > (other.val_accuracy or 0, -other.val_loss)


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

    @property
    def best(self) -> Epoch | None:
        return self.epochs[self.best_epoch - 1] if self.best_epoch else None


class DivergedError(JitkitError):
    """The loss stopped being finite. The model holds the best weights from before that."""

    def __init__(self, message: str, history: History) -> None:
        super().__init__(message)
        self.history = history
