"""A job's progress on the terminal."""

from __future__ import annotations

import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from jitkit.cli import output
from jitkit.core.progress import Progress

if TYPE_CHECKING:
    from jitkit.tasks.metrics import Evaluation
    from jitkit.training.history import Epoch

_ROWS = 24
_BAR = 30
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 15
"""Where standard error is a file, the bar is written as a line this often."""


class Console(Progress):
    def __init__(self) -> None:
        self.choices: dict[str, str] = {}
        self._live = sys.stderr.isatty()
        self._start = (0, 0, 0.0)
        self._drawn_at = 0.0

    def chose(self, what: str, value: object, reason: str) -> None:
        if self.choices.get(what) != str(value):
            self.choices[what] = str(value)
            output.note(f"{what.capitalize()}: {value} ({reason})")

    def warn(self, message: str) -> None:
        self._clear()
        output.warn(message)

    def parameters(self, rows: Sequence[tuple[str, tuple[int, ...], str]]) -> None:
        shown = [(name, " x ".join(map(str, shape)) or "1", treatment) for name, shape, treatment in rows]
        if len(shown) > _ROWS:
            shown[_ROWS // 2 : -_ROWS // 2] = [(f"... {len(shown) - _ROWS} more", "", "")]
        output.note(output.table(("Parameter", "Shape", ""), shown))
        counts = Counter[str]()
        for _, shape, treatment in rows:
            counts[treatment] += math.prod(shape)
        parts = ", ".join(f"{count:,} {treatment}" for treatment, count in counts.items())
        output.note(f"{counts.total():,} parameters in {len(rows)} tensors: {parts}")

    def starting(self, result: Evaluation) -> None:
        output.note(f"Before training: {headline(result)} on {result.samples:,} test samples, on {result.device}")

    def step(self, epoch: int, done: int, total: int) -> None:
        now = time.monotonic()
        if epoch != self._start[0]:
            self._start, self._drawn_at = (epoch, done, now), now
        if now - self._drawn_at < (_REDRAW_SECONDS if self._live else _LOG_SECONDS) or done == self._start[1]:
            return
        self._drawn_at = now
        left = (now - self._start[2]) / (done - self._start[1]) * (total - done)
        bar = ("#" * (_BAR * done // total)).ljust(_BAR, "-")
        self._clear()
        click.echo(f"Epoch {epoch} [{bar}] {done}/{total}, {left:.0f} s left", err=True, nl=not self._live)

    def epoch(self, epoch: Epoch) -> None:
        self._clear()
        parts = [f"loss {epoch.loss:.4f}"]
        if epoch.val_accuracy is not None:
            parts.append(f"validation accuracy {epoch.val_accuracy:.2%}")
        elif epoch.val_loss is not None:
            parts.append(f"validation loss {epoch.val_loss:.4f}")
        output.note(f"Epoch {epoch.epoch}: {', '.join(parts)}, {epoch.seconds:.1f} s")

    def _clear(self) -> None:
        if self._live:
            click.echo("\r" + " " * (_BAR + 48) + "\r", err=True, nl=False)


def headline(result: Evaluation) -> str:
    if result.accuracy is not None:
        return f"accuracy {result.accuracy:.2%}, loss {result.loss:.4f}"
    return f"loss {result.loss:.4g}, mean absolute error {result.mean_absolute_error:.4g}"
