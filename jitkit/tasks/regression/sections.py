"""What a regression shows: predictions against the truth, each output's errors, and the worst samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from jitkit.core.sections import Gallery, Scatter, Section, Table
from jitkit.tasks.protocol import Illustrate

_MOST_PLOTS = 4
_MOST_POINTS = 1000
_MOST_SAMPLES = 12


@dataclass(frozen=True)
class Answers:
    """A row for each sample, in the order of the split."""

    positions: Tensor
    true: Tensor
    predicted: Tensor


def regression_sections(answers: Answers, names: Sequence[str], illustrate: Illustrate | None) -> Iterator[Section]:
    true, predicted = answers.true, answers.predicted
    errors = (predicted - true).abs()
    if names[1:]:
        r2 = 1 - errors.square().mean(0) / true.var(0, correction=0)
        figures = zip(names, errors.mean(0).tolist(), errors.square().mean(0).sqrt().tolist(), r2.tolist(), strict=True)
        rows = [(name, *(f"{value:.4g}" for value in values)) for name, *values in figures]
        yield Table("Outputs", ("Output", "Mean absolute error", "Root mean squared error", "R squared"), rows)
    if illustrate is None:
        return
    shown = errors.isfinite().all(1).nonzero()[:: -(-len(true) // _MOST_POINTS), 0]
    for column, name in enumerate(names[:_MOST_PLOTS] if len(shown) else ()):
        points = list(zip(true[shown, column].tolist(), predicted[shown, column].tolist(), strict=True))
        yield Scatter("Predicted against true" + f": {name}" * (len(names) > 1), points)
    worst = errors.mean(1).argsort(descending=True)[:_MOST_SAMPLES].tolist()
    captions = {row: f"{_spelled(true[row])}, predicted {_spelled(predicted[row])}" for row in worst}
    yield Gallery("Largest errors", [illustrate(int(answers.positions[row]), text) for row, text in captions.items()])


def _spelled(values: Tensor) -> str:
    return " / ".join(f"{value:.4g}" for value in values[:_MOST_PLOTS].tolist())
