"""A run's curves, with the ticks of their axes."""

import math
from dataclasses import dataclass

from jitkit.training.history import History

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    format: str = "g"

    @staticmethod
    def around(values: list[float], format: str = "g", least_step: float = 0.0) -> "Axis":
        """About five ticks at multiples of 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        rough = max((high - low) / 5 or abs(high) / 100 or 1, least_step)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first, last = math.floor(low / step), math.ceil(high / step)
        if format.endswith("%"):
            format = f".{max(-math.floor(math.log10(step) + 1e-9) - 2, 0)}%"
        return Axis([number * step for number in range(first - (first == last), last + 1)], format)

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def label(self, tick: float) -> str:
        return format(tick, self.format)


@dataclass(frozen=True)
class Chart:
    lines: dict[str, Points]
    x: Axis
    y: Axis


def charts_of(history: History) -> list[Chart]:
    epochs, start = history.epochs, history.initial
    losses: dict[str, list] = {
        "training loss": [(e.epoch, e.loss) for e in epochs],
        "validation loss": [(e.epoch, e.val_loss) for e in epochs],
    }
    charts = [_chart(losses, "g")]
    for metric in start.legend[:1] if start else ():
        values = [(0, start and start.metrics[metric.name]), *((e.epoch, e.metrics.get(metric.name)) for e in epochs)]
        charts.append(_chart({f"validation {metric.label}": values}, metric.format))
    return [chart for chart in charts if chart]


def _chart(given: dict[str, list], format: str) -> Chart | None:
    lines = {name: [(x, y) for x, y in points if y is not None and math.isfinite(y)] for name, points in given.items()}
    points = [point for line in lines.values() for point in line]
    if not points:
        return None
    x, y = Axis.around([x for x, _ in points], least_step=1), Axis.around([y for _, y in points], format)
    return Chart({name: line for name, line in lines.items() if line}, x, y)
