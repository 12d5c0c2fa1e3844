"""Losses, and what each takes from a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitkit.core.transfer import sent
from jitkit.modalities.options import Loss
from jitkit.probing.outputs import OutputSpec
from jitkit.tasks.protocol import sample_count
from jitkit_converters.errors import JitkitError

_IGNORED = -100  # torch's mark for a position that has no label.
_ALIASES = {
    "ce": "cross-entropy",
    "cross-entropy": "cross-entropy",
    "bce": "bce",
    "binary-cross-entropy": "bce",
    "mse": "mse",
    "mean-squared-error": "mse",
}
_ON_LOGITS = (functional.cross_entropy, functional.binary_cross_entropy_with_logits)


@dataclass(frozen=True, eq=False)
class Objective:
    name: str
    """ "cross-entropy", "bce", "mse", or "custom" for `function`."""
    function: Callable[[Any, Any], Tensor] | None = None
    smoothing: float = 0.0
    class_weights: Tensor | None = None
    _sent: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def takes(self) -> Literal["logits", "scores", "outputs"]:
        if self.function is None:
            return "scores" if self.name == "mse" else "logits"
        on_logits = self.function in _ON_LOGITS or isinstance(self.function, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss)
        return "logits" if on_logits else "outputs"

    def __call__(self, result: Any, targets: Any) -> Tensor:
        """The mean loss of a batch."""
        if self.function is not None:
            squeezed = self.takes == "logits" and result.numel() == targets.numel()
            loss = self.function(result.reshape(targets.shape) if squeezed else result, targets)
            return loss.mean() if loss.dim() else loss
        weights = None if self.class_weights is None else self._weights_on(result.device).to(result.dtype)
        if self.name == "cross-entropy":
            logits, targets = as_class_rows(result, targets)
            loss = functional.cross_entropy(logits, targets, weights, label_smoothing=self.smoothing)
            # The mean over no labels at all is NaN, which no weight of 0 would remove.
            return loss if targets.is_floating_point() else loss.where((targets != _IGNORED).any(), 0)
        targets = as_values(result, targets)
        if self.name == "mse":
            return functional.mse_loss(result, targets)
        if weights is not None and result.shape[-1] == 1:
            weights = torch.lerp(weights[0], weights[1], targets)
        smoothed = targets * (1 - self.smoothing) + self.smoothing / 2 if self.smoothing else targets
        return functional.binary_cross_entropy_with_logits(result, smoothed, weights)

    def weight(self, targets: Any) -> Tensor | float:
        """What the mean divides by, up to a constant. Weighted by it, means of parts add up to that of the whole."""
        if self.name != "cross-entropy" or targets.is_floating_point():
            return float(sample_count(targets))
        labelled = targets.long() != _IGNORED
        if self.class_weights is None:
            return labelled.sum()
        return (self._weights_on(targets.device)[targets.clamp_min(0).long()] * labelled).sum()

    def _weights_on(self, device: torch.device) -> Tensor:
        assert self.class_weights is not None
        if device not in self._sent:
            self._sent[device] = sent(self.class_weights, device)
        return self._sent[device]

    def checked(self, output: OutputSpec, targets: Any) -> Any:
        """The targets of a DataLoader's batch as this loss takes them. Those that it would misread are refused."""
        if self.name not in ("cross-entropy", "bce") or output.rank != 2:
            return targets
        if self.name == "cross-entropy" and targets.shape[1:] == (output.num_classes,):
            if not are_distributions(targets, output):
                raise JitkitError(
                    'Cross-entropy needs rows of targets that sum to 1. Give loss="bce" for several labels, or '
                    'loss="mse" for other values.'
                )
            return targets if targets.is_floating_point() else targets.float()
        if targets.is_floating_point():
            return _chances(targets) if self.name == "bce" else targets
        labels, count = targets.long(), max(output.num_classes, 2)
        beyond = ((labels < 0) | (labels >= count)) & ((labels != _IGNORED) | (self.name == "bce"))
        if beyond.any():
            raise JitkitError(
                f"A batch has the label {int(labels[beyond][0])}, but the model has only {output.num_classes} "
                f"output(s), for labels 0 to {count - 1}. new_head=True resizes its last layer; "
                'loss="mse" is for a regression.'
            )
        return targets


def are_distributions(targets: Any, output: OutputSpec) -> bool:
    """Whether each row of targets shares out 1 among the classes, as one-hot and mixed labels do."""
    if (
        not isinstance(targets, Tensor)
        or output.rank != 2
        or output.num_classes == 1
        or targets.shape[1:] != (output.num_classes,)
    ):
        return False
    return bool((targets >= 0).all() and ((targets.sum(1) - 1).abs() < 1e-2).all())


def choose_objective(loss: Loss, targets: Any, output: OutputSpec) -> Objective:
    """With "auto": the loss that these targets and the model's outputs call for."""
    width = output.num_classes
    if not isinstance(loss, str):
        return Objective("custom", loss)
    if not isinstance(targets, Tensor):
        raise JitkitError(f"The targets are a {type(targets).__name__}, not a tensor. Give a loss function for them.")
    if loss != "auto":
        name = _ALIASES.get(loss.lower().replace("_", "-"))
        if name is None:
            raise JitkitError(f"There is no loss called {loss}. Use auto, cross-entropy, bce or mse.")
    elif targets.is_floating_point() or (output.rank == 2 and targets.shape[1:] == (width,)):
        name = "bce" if bool(((targets == 0) | (targets == 1)).all()) else "mse"
    else:
        name = "bce" if width == 1 else "cross-entropy"
    if name == "bce" and targets.is_floating_point():
        _chances(targets)
    return Objective(name)


def _chances(targets: Tensor) -> Tensor:
    if not ((targets >= 0) & (targets <= 1)).all():
        raise JitkitError("Binary cross-entropy needs targets between 0 and 1. Use --loss mse for other values.")
    return targets


def class_weights(asked: str | Sequence[float], labels: Tensor | None, width: int) -> Tensor:
    """The given weights, or for "balanced" those that make each class count alike."""
    count = max(width, 2)
    if isinstance(asked, str):
        if labels is None or labels.dim() > 1:
            raise JitkitError(
                "Balanced class weights need data from load_data, with one label each. Give the weights as numbers."
            )
        sizes = labels.bincount(minlength=count)
        return torch.where(sizes > 0, len(labels) / (sizes * (sizes > 0).sum()), 1.0)
    if len(asked) != count:
        raise JitkitError(f"{len(asked)} class weights were given, but the model has {count} classes.")
    return torch.tensor(asked, dtype=torch.float32)


def as_class_rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Logits as [M, K] with a target for each row, also where there is one for each token or pixel."""
    if targets.is_floating_point() and targets.shape == logits.shape:
        return logits.flatten(0, -2), targets.flatten(0, -2).to(logits.dtype)
    if logits.dim() > 2 and targets.shape != logits.shape[:-1]:
        logits = logits.movedim(1, -1)
    if targets.numel() != logits.shape[:-1].numel() or targets.is_floating_point():
        raise _mismatch(logits, targets)
    return logits.flatten(0, -2), targets.flatten().long()


def as_values(result: Tensor, targets: Tensor) -> Tensor:
    """A target for each element of `result`; class numbers become one-hot rows. Nothing is broadcast."""
    if not targets.is_floating_point() and result.shape[-1] > 1 and targets.numel() == result.shape[:-1].numel():
        targets = functional.one_hot(targets.long(), result.shape[-1])
    if [size for size in targets.shape if size != 1] != [size for size in result.shape if size != 1]:
        raise _mismatch(result, targets)
    return targets.reshape(result.shape).to(result.dtype)


def _mismatch(result: Tensor, targets: Tensor) -> JitkitError:
    return JitkitError(
        f"Targets of shape {list(targets.shape)} ({targets.dtype}) do not fit the model's output of shape "
        f"{list(result.shape)} under this loss. Choose another loss, or use --new-head."
    )
