"""What a long job tells its caller while it runs. The command line prints it; the library stays quiet."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from jitkit.core.results import Epoch, Evaluation


class Progress:
    def chose(self, what: str, value: object, reason: str) -> None:
        """jitkit picked something that the user left open."""

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def guessed(self, sentences: Sequence[str]) -> None:
        """What a result rests on that could only be guessed. This comes when the result is ready."""

    def parameters(self, rows: Sequence[tuple[str, tuple[int, ...], str]]) -> None:
        """The name, shape and treatment ("trained", "frozen" and so on) of each parameter."""

    def starting(self, result: Evaluation) -> None:
        """How the model does on the test split before training."""

    def step(self, epoch: int, done: int, total: int) -> None:
        """`done` of the `total` optimizer steps of this epoch are over."""

    def epoch(self, epoch: Epoch) -> None:
        """An epoch is over, and validated."""


class Silent(Progress):
    def warn(self, message: str) -> None:
        pass
