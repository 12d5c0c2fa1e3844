"""`Detector`: how one kind of model gives its boxes. The plain kind returns its candidates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from jitkit.core.difference import difference
from jitkit.core.intercept import StoredStatistics
from jitkit.core.isolation import evaluating
from jitkit.modalities.image.resize import Size
from jitkit.probing.running import tensors_in
from jitkit.tasks.detection.layouts import LAYOUTS, BoxLayout, Decoder
from jitkit.tasks.detection.loss import POSITIVES

Forward = Callable[..., Any]


class Selected(NamedTuple):
    """The outputs of a model that picks its boxes itself."""

    found: list[Tensor]
    """Each image's detections, [M, 6], in the input's pixels."""
    candidates: Tensor | None = None
    loss: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Detector:
    decoder: Decoder
    width: int
    """The number of class columns, with that of the background."""
    channels_last: bool = False
    held_in_eval: Sequence[nn.Module] = ()
    """In training, for code that then returns its raw maps."""
    positives = POSITIVES
    takes_targets = False

    @property
    def background(self) -> int | None:
        return None if self.decoder.background is None else self.decoder.background % self.width

    @property
    def layout(self) -> BoxLayout:
        return LAYOUTS[self.decoder.layout]

    def settings(self) -> dict[str, Any]:
        """For the file's record."""
        return asdict(self.decoder)

    def forward(self, model: Forward, images: Tensor, truth: Tensor | None = None) -> Tensor | Selected:
        return self.candidates(model, images)

    def in_session(self, session: Forward, images: Tensor) -> Tensor | Selected:
        return self.candidates(session, images)

    def candidates(self, model: Forward, images: Tensor) -> Tensor:
        with in_mode(self.held_in_eval, False):
            return self.decoder(self.tensors(model, images), self.size_of(images))

    def tensors(self, model: Forward, images: Tensor) -> Sequence[Tensor]:
        """What the decoder takes."""
        return tensors_in(model(images))

    def for_training(self, model: nn.Module, images: Tensor) -> Self:
        with evaluating(model):
            expected = self.tensors(model, images[:1])
            with in_mode(list(model.modules()), True), StoredStatistics():
                try:
                    alike = difference(self.tensors(model, images[:1]), expected).within(1e-3)
                except Exception:  # Stored code can raise anything, and may want targets in training.
                    alike = False
        return self if alike else replace(self, held_in_eval=without_norms(model))

    def size_of(self, images: Tensor) -> Size:
        height, width = images.shape[1:3] if self.channels_last else images.shape[-2:]
        return height, width

    def __str__(self) -> str:
        return str(self.decoder)


def run_damped(model: nn.Module, image: Tensor, watch: AbstractContextManager[Any] | None = None) -> Any:
    """With next to nothing of its weights, so that a detector's boxes are its priors."""
    weights = {name: 1e-3 * p.detach() for name, p in model.named_parameters() if p.requires_grad and p.dim() > 1}
    with evaluating(model), watch or nullcontext():
        return functional_call(model, weights, (image,))


def without_norms(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if not isinstance(getattr(part, "running_mean", None), torch.Tensor)]


@contextmanager
def in_mode(modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Each by itself, without its children."""
    before = [part.training for part in modules]
    try:
        for part in modules:
            part.training = training
        yield
    finally:
        for part, mode in zip(modules, before, strict=True):
            part.training = mode
