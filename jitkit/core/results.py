"""What evaluating, training and predicting give back."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Metric:
    """How to read one entry of `metrics`."""

    name: str
    label: str
    format: str = ".4g"
    higher_is_better: bool = True
    counts_samples: bool = False
    """Whether it is a share of the samples, and so moves in steps."""

    def gain(self, value: float, other: float) -> float:
        """By how much `value` is better than `other`."""
        return value - other if self.higher_is_better else other - value

    def shown(self, value: float) -> str:
        return f"{self.label} {value:{self.format}}"


ACCURACY = Metric("accuracy", "accuracy", ".2%", counts_samples=True)


@dataclass(frozen=True)
class ClassResult:
    name: str
    samples: int
    precision: float | None
    """None for a class that was never predicted."""
    recall: float | None


@dataclass(frozen=True)
class Mistake:
    position: int
    """Where the sample is in its split."""
    label: int
    predicted: int
    score: float
    """The probability that the model gave to its wrong answer."""


@dataclass(frozen=True)
class Evaluation:
    accuracy: float | None
    """The share of right answers; with several labels for each sample, of right labels. None for other tasks."""
    loss: float
    samples: int
    runtime: str = "torch"
    device: str = "cpu"
    normalization: str | None = None
    mean_absolute_error: float | None = None
    top_k: int | None = None
    top_k_accuracy: float | None = None
    classes: tuple[ClassResult, ...] = field(default=(), repr=False)
    confusion: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False)
    """A row for each true class, a column for each predicted one; None beyond 1,024 classes."""
    mistakes: tuple[Mistake, ...] = field(default=(), repr=False)
    """The most confident wrong answers, worst first."""
    not_finite: int = 0
    """Samples whose outputs held NaN. They count as wrong."""
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    """The task's own; the first picks the best epoch."""
    legend: tuple[Metric, ...] = field(default=(), repr=False)
    details: Any = field(default=None, repr=False, compare=False)
    """What the task keeps for its part of the report."""

    def figures(self) -> dict[str, str]:
        """Each metric's label and value, as text."""
        shown = {metric.label: format(self.metrics[metric.name], metric.format) for metric in self.legend}
        if self.top_k_accuracy is not None and 1 < (self.top_k or 0) < len(self.classes):
            shown[f"top-{self.top_k} accuracy"] = f"{self.top_k_accuracy:.2%}"
        return shown | ({"loss": f"{self.loss:.4g}"} if self._has_loss else {})

    def headline(self) -> str:
        first = [metric.shown(self.metrics[metric.name]) for metric in self.legend[:1]]
        return ", ".join([*first, *[f"loss {self.loss:.4g}"] * self._has_loss])

    @property
    def _has_loss(self) -> bool:
        """A detector's final boxes have metrics, and no loss."""
        return not (math.isnan(self.loss) and self.legend and not self.not_finite)

    def as_json(self) -> dict[str, Any]:
        unlisted: dict[str, Any] = {"mistakes": (), "legend": (), "details": None}
        return {name: v for name, v in asdict(replace(self, **unlisted)).items() if name not in unlisted}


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
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    """On the validation data."""

    def __post_init__(self) -> None:
        if self.val_accuracy is not None and not self.metrics:  # As in a checkpoint of version 1.
            object.__setattr__(self, "metrics", {ACCURACY.name: self.val_accuracy})

    @staticmethod
    def of(number: int, loss: float, val: Evaluation | None, seconds: float, lr: float) -> Epoch:
        if val is None:
            return Epoch(number, loss, None, None, seconds, lr)
        return Epoch(number, loss, val.accuracy, val.loss, seconds, lr, val.metrics)

    @staticmethod
    def at_start(val: Evaluation) -> Epoch:
        """Epoch 0. It has no training loss, and the validation loss stands in."""
        return Epoch.of(0, val.loss, val, 0.0, 0.0)

    def gain(self, other: Epoch, monitor: Metric | None) -> float:
        if monitor is None or monitor.name not in self.metrics.keys() & other.metrics.keys():
            return 0.0
        gain = monitor.gain(self.metrics[monitor.name], other.metrics[monitor.name])
        return 0.0 if math.isnan(gain) else gain

    def beats(self, other: Epoch, monitor: Metric | None = ACCURACY) -> bool:
        """By `monitor`, then by validation loss. Without validation, the later epoch wins."""
        if self.val_loss is None or other.val_loss is None or not math.isfinite(other.val_loss):
            return True
        return (self.gain(other, monitor), other.val_loss - self.val_loss) > (0, 0)


@dataclass(frozen=True)
class Score:
    label: int
    name: str
    score: float
    """A probability; for a regression, the output itself."""


@dataclass(frozen=True)
class Prediction:
    """A task whose answer is no class adds its fields in a subclass."""

    input: str = ""
    """The sample's file, or its row."""
    label: int | None = None
    name: str | None = None
    score: float | None = None
    top: tuple[Score, ...] = ()
    """The best classes, best first; for a regression, all outputs in their order."""
    identifiers: dict[str, str] = field(default_factory=dict, hash=False, kw_only=True)
    """The cells that name a table's row, by column."""

    def cells(self) -> dict[str, str | float]:
        """The answer as a row of a table, by column."""
        suffixes = ["", *(f"_{rank}" for rank in range(2, len(self.top) + 1))]
        return {k + suffix: v for suffix, top in zip(suffixes, self.top, strict=False) for k, v in vars(top).items()}

    def shown(self) -> str:
        """The answer in a few words."""
        return ", ".join(f"{top.name} ({top.score:.3f})" for top in self.top)
