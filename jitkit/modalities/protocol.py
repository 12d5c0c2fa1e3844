"""`Preprocessor`: from stored samples to a model's arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn

from jitkit.core.metadata import ModelMetadata
from jitkit.core.progress import Progress
from jitkit.core.transfer import sent
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.options import PreprocessOptions
from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import ImageSteps

Inputs = tuple[Any, ...]
Draws = Callable[[int], Tensor]
"""Gives that many random numbers in 0..1 for each sample: the same ones however processes share the batch."""


@dataclass(frozen=True)
class Prepared:
    inputs: Inputs
    geometry: Any = None
    """Where the samples lie in the inputs, for targets and predictions that have to follow."""


@dataclass(frozen=True)
class Trial:
    """How a model does on some samples."""

    score: float
    """From 0 to 1."""
    loss: float
    above_chance: bool


Judge = Callable[[Iterable[Inputs], Tensor], Trial]
"""Runs the model on these batches, which together hold the samples at these positions of a split."""


class Preprocessor(ABC):
    uniform = True
    """Whether all samples have one shape, so that batches of one size can share a graph or a cache."""
    augment: Sequence[str] = ()

    @classmethod
    @abstractmethod
    def claims(cls, model: nn.Module, source: Source, options: PreprocessOptions) -> bool:
        """Whether the data is of this kind, where neither the user nor the file's record says."""

    @classmethod
    @abstractmethod
    def infer(
        cls, model: nn.Module, source: Any, options: PreprocessOptions, saved: ModelMetadata, progress: Progress
    ) -> Self:
        """From the user's options, else the file's record, else what the model and the data show."""

    @abstractmethod
    def load(self, split: Split, positions: Tensor) -> Any:
        """These samples, as tensors on the CPU with a row for each. Worker threads call this."""

    @abstractmethod
    def __call__(self, raw: Any, draws: Draws | None = None) -> Prepared:
        """From what `load` gave, on the model's device. `draws` is given in training alone."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The fields of `ModelMetadata` from which `infer` makes this preprocessor again."""

    def choices(self) -> dict[str, Any]:
        """What shapes an input, by its flag. Reports show these, and a resumed run must share them."""
        return {}

    def check(self, split: Split) -> None:
        """Refuse, before any work, the samples that could not be fed."""
        return

    def identifiers(self, split: Split) -> Mapping[str, Sequence[str]]:
        """The columns that name the samples, which `predict` repeats."""
        return {}

    def guesses(self) -> list[str]:
        """A sentence on each thing that stayed a guess, with the flag that settles it."""
        return []

    def instructions(self) -> str:
        """Exactly how to feed the saved file, in whole sentences. Empty where the user made the inputs."""
        return ""

    def embedded(self) -> tuple[ImageSteps, Preprocessor]:
        """The steps with which a file does all this itself, and what feeds such a file and gives its record."""
        raise JitkitError("--embed-preprocessing is for models that take images, and for data from jitkit.load_data.")

    def groups(self, model: nn.Module, split: Split, progress: Progress) -> Iterator[tuple[Self, Tensor]]:
        """For `predict`: the positions of samples that are fed alike, each as it would be if it came alone."""
        yield self, torch.arange(len(split))

    def parts(self, split: Split, positions: Tensor) -> list[Tensor]:
        """A batch in parts that run faster apart, as short and long texts do. The rule is fixed, for resuming."""
        return [positions]

    def inputs(self, split: Split, positions: Tensor, device: torch.device) -> Inputs:
        return self(sent(self.load(split, positions), device)).inputs

    def geometry(self, split: Split, positions: Tensor, device: torch.device) -> Any:
        """`Prepared.geometry` without augmentation, for samples that are not loaded."""
        return None

    def probe(self, source: Any, device: torch.device) -> Inputs:
        """A small batch, for looking into the model."""
        return self.inputs(source, torch.arange(3) % len(source), device)

    def preview(self, split: Split, position: int) -> Image | str:
        """A sample as the report shows it."""
        return split.locate(position)

    def calibrated(self, model: nn.Module, split: Any, judge: Callable[[], Judge | None], progress: Progress) -> Self:
        """Settles, by trying, what `infer` had to leave open."""
        return self

    def explain_chance(self, model: nn.Module, split: Any, judge: Judge) -> str | None:
        """If the model does no better than chance: a warning, with the cause where one can be found."""
        return None

    def usual_augmentations(self, split: Any) -> tuple[str, ...]:
        """Those that often help on such data."""
        return ()

    def augmented(self, names: Sequence[str]) -> Self:
        if names:
            raise JitkitError(
                "augment works on images from jitkit.load_data alone. With a DataLoader, augment in the loader."
            )
        return self
