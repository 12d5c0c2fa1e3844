"""Whether the user's batches hold targets, which only the model and the loss can tell."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from jitkit.core.progress import Progress
from jitkit.data.loader import LABEL_KEYS, Loader
from jitkit.modalities.arguments import Arguments
from jitkit.modalities.options import Loss
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class WithoutTargets:
    """A loss for batches that hold none, called as other losses are."""

    function: Callable[..., Any]
    arguments: int

    def __call__(self, outputs: Any, targets: Any) -> Any:
        return self.function(*(outputs, None)[: self.arguments])


def for_loss(loader: Loader, model: nn.Module, loss: Loss) -> tuple[Loader, Loss]:
    """The loader, told where its targets are, and the loss to call with those."""
    if callable(loss) and not _takes_targets(loss):
        return loader.with_targets_at(None), WithoutTargets(loss, 1)
    batch, arguments = loader.first_batch, Arguments.of(model)
    place = _place(batch, arguments)
    if place is not None:
        return loader.with_targets_at(place), loss
    if callable(loss) and getattr(loss, "__module__", "") not in (functional.__name__, nn.MSELoss.__module__):
        return loader.with_targets_at(None), WithoutTargets(loss, 2)
    held = f"the keys {list(batch)}" if isinstance(batch, Mapping) else "no more than the model's inputs"
    raise JitkitError(
        f'A batch has {held}. Each must be (inputs..., targets), or a dict with a "labels" entry. For batches '
        "without targets, give a loss of your own: loss=lambda outputs: ..."
    )


def for_prediction(loader: Loader, model: nn.Module, progress: Progress) -> Loader:
    """Batches may still hold the targets that they had in training."""
    batch, arguments = loader.first_batch, Arguments.of(model)
    place = _place(batch, arguments)
    if place == -1 and len(batch) <= arguments.most:
        place = None if isinstance(batch[-1], Tensor) and batch[-1].dim() > 1 else place
        what = "an input of the model" if place is None else "targets, and left out"
        progress.warn(f"The last entry of each batch is taken for {what}. Batches that are dicts leave no doubt.")
    if loader.shuffles:
        progress.warn("The DataLoader shuffles, so the predictions are not in the order of its samples.")
    return loader.with_targets_at(place)


def _place(batch: Any, arguments: Arguments) -> str | int | None:
    """What the model cannot do without is no target."""
    if isinstance(batch, Mapping):
        return next((key for key in LABEL_KEYS if key in batch and key not in arguments.required), None)
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return None
    packed = len(batch) == 2 and isinstance(batch[0], Mapping | tuple | list)
    return -1 if packed or len(batch) != len(arguments.required) else None


def _takes_targets(loss: Callable[..., Any]) -> bool:
    """A second parameter with a number as its default, such as a temperature, is not for targets."""
    try:
        given = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).bind_partial(None, None)
    except TypeError:
        return False
    except ValueError:  # Functions written in C have no signature.
        return True
    return not isinstance(given.signature.parameters[list(given.arguments)[-1]].default, int | float)
