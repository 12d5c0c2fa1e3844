"""A job's progress on the terminal."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence

import rich.console
import rich.progress

from jitkit.cli import output
from jitkit.core.progress import Progress
from jitkit.core.results import Epoch, Evaluation, Metric

_ROWS = 24
_LOG_SECONDS = 15
"""Where standard error is a file, the bar is written as a line this often."""


class Console(Progress):
    def __init__(self) -> None:
        self.choices: dict[str, str] = {}
        self._monitor: Sequence[Metric] = ()
        self._bar = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=rich.console.Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._logged_at = 0.0

    def chose(self, what: str, value: object, reason: str) -> None:
        if self.choices.get(what) != str(value):
            self.choices[what] = str(value)
            output.note(f"{what.capitalize()}: {value} ({reason})")

    def warn(self, message: str) -> None:
        self.clear()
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
        self._monitor = result.legend[:1]
        output.note(f"Before training: {result.headline()} on {result.samples:,} test samples, on {result.device}")

    def step(self, epoch: int, done: int, total: int) -> None:
        bar, now = self._bar, time.monotonic()
        if not bar.tasks:
            bar.add_task(f"Epoch {epoch}", total=total, completed=done)
            self._logged_at = now
        bar.update(bar.task_ids[0], completed=done)
        if bar.console.is_terminal:
            bar.start()
        elif now - self._logged_at > _LOG_SECONDS:
            self._logged_at = now
            bar.console.print(bar.get_renderable())

    def epoch(self, epoch: Epoch) -> None:
        self.clear()
        parts = [metric.shown(epoch.metrics[metric.name]) for metric in self._monitor if metric.name in epoch.metrics]
        parts = parts or [f"loss {loss:.4g}" for loss in [epoch.val_loss] if loss is not None]
        validation = "".join(f", validation {part}" for part in parts)
        output.note(f"Epoch {epoch.epoch}: loss {epoch.loss:.4g}{validation}, {epoch.seconds:.1f} s")

    def clear(self) -> None:
        """Take the bar away, and give the cursor back."""
        self._bar.live.stop()
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
