"""Adding up how well a model does, batch by batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jitkit.probing.outputs import OutputSpec
from jitkit.tasks.batches import Batch, sample_count
from jitkit.tasks.objectives import Objective, as_class_rows, as_values

_CONFUSION_LIMIT = 1024
_MISTAKES = 24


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
    """The share of right answers; with several labels for each sample, of right labels. None for regression."""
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


class MetricAccumulator:
    """Sums that stay on the model's device until the end, and that several processes can add together."""

    def __init__(self, objective: Objective, ending: OutputSpec, top_k: int = 5) -> None:
        self._objective, self._ending, self._top_k = objective, ending, top_k
        self.sums: dict[str, Any] = defaultdict(int)
        self._worst: Tensor | None = None

    def add(self, result: Any, batch: Batch) -> None:
        targets, weight = batch.targets, self._objective.weight(batch.targets)
        sums = {"loss": self._objective(result, targets) * weight, "weight": weight, "samples": sample_count(targets)}
        scores = self._ending.scores(result) if self._objective.takes == "outputs" else result
        if isinstance(targets, Tensor):
            sums["not_finite"] = scores.isnan().flatten(1).any(1).sum()
            sums |= self._metric_sums(scores, targets, batch.positions)
        for name, value in sums.items():
            # A process whose share of a batch is a stand-in still needs every key, for the exchange.
            self.sums[name] = self.sums[name] + _wide(value) * batch.counted

    def result(self, names: tuple[str, ...] | None = None) -> Evaluation:
        sums = {name: torch.as_tensor(value).cpu() for name, value in self.sums.items()}

        def share(name: str) -> float | None:
            return float(sums[name].double() / sums["answers"]) if name in sums else None

        side = len(sums["true"]) if "true" in sums else 0
        return Evaluation(
            accuracy=share("right"),
            loss=float(sums["loss"] / sums["weight"]),
            samples=int(sums["samples"]),
            mean_absolute_error=share("error"),
            top_k=self._top_k if "top" in sums else None,
            top_k_accuracy=share("top"),
            classes=tuple(_class_results(sums, names or ())) if side else (),
            confusion=tuple(map(tuple, sums["pairs"].reshape(side, side).tolist())) if "pairs" in sums else None,
            mistakes=tuple(self._mistakes()),
            not_finite=int(sums.get("not_finite", 0)),
        )

    def _metric_sums(self, scores: Tensor, targets: Tensor, positions: Tensor | None) -> dict[str, Any]:
        name, width = self._objective.name, scores.shape[-1]
        one_for_each_row = targets.numel() == scores.shape[:-1].numel() or name == "cross-entropy"
        if not targets.is_floating_point() and one_for_each_row and width > 1:
            return self._class_sums(*as_class_rows(scores, targets), positions)
        if name == "cross-entropy":
            logits, soft = as_class_rows(scores, targets)
            return self._class_sums(logits, soft.argmax(1), positions)
        if name == "custom":
            return {}
        values = as_values(scores, targets)
        if name == "mse":
            return {"error": (scores - values).abs().sum(), "answers": values.numel()}
        if width == 1:
            logits = torch.cat([torch.zeros_like(scores), scores], -1).flatten(0, -2)
            return self._class_sums(logits, (values.flatten() > 0.5).long(), positions)
        said, true = (scores > 0).flatten(0, -2), (values > 0.5).flatten(0, -2)
        right = ((said == true) & ~scores.isnan().flatten(0, -2)).sum()
        hits = (said & true).sum(0)
        return {"right": right, "answers": true.numel(), "true": true.sum(0), "said": said.sum(0), "hits": hits}

    def _class_sums(self, logits: Tensor, labels: Tensor, positions: Tensor | None) -> dict[str, Any]:
        width, counted = logits.shape[1], labels >= 0
        labels, said = labels.clamp_min(0), logits.argmax(1)
        sound = counted & ~logits.isnan().any(1)
        right = (said == labels) & sound

        def counts(index: Tensor, mask: Tensor, size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int64, device=index.device).index_add_(0, index, mask.long())

        sums = {"right": right.sum(), "answers": counted.sum(), "hits": counts(labels, right, width)}
        sums |= {"true": counts(labels, counted, width), "said": counts(said, sound, width)}
        if width <= _CONFUSION_LIMIT:
            sums["pairs"] = counts(labels * width + said, sound, width * width)
        if self._top_k <= width:
            among = (logits.topk(self._top_k).indices == labels[:, None]).any(1) if self._top_k > 1 else right
            sums["top"] = (among & sound).sum()
        if positions is not None and logits.device.type != "mps":  # Positions need float64, which MPS lacks.
            self._keep_worst(logits, labels, said, sound & ~right, positions)
        return sums

    def _keep_worst(self, logits: Tensor, labels: Tensor, said: Tensor, wrong: Tensor, positions: Tensor) -> None:
        logs = logits.log_softmax(1)
        badness = torch.where(wrong, -logs.gather(1, labels[:, None])[:, 0], -1)
        columns = (badness, positions.to(logits.device, non_blocking=True), labels, said, logs.amax(1).exp())
        rows = torch.stack([column.double() for column in columns], 1)
        rows = rows if self._worst is None else torch.cat([self._worst, rows])
        self._worst = rows[rows[:, 0].topk(min(_MISTAKES, len(rows))).indices]

    def _mistakes(self) -> Iterable[Mistake]:
        rows = [] if self._worst is None else self._worst.tolist()
        return (Mistake(int(at), int(label), int(said), score) for bad, at, label, said, score in rows if bad >= 0)


@torch.no_grad()
def measure(forward: Callable[..., Any], batches: Iterable[Batch], tally: MetricAccumulator) -> MetricAccumulator:
    for batch in batches:
        tally.add(forward(*batch.inputs), batch)
    return tally


def _wide(value: Any) -> Any:
    exact = isinstance(value, Tensor) and value.is_floating_point() and value.device.type != "mps"
    return value.double() if exact else value


def _class_results(sums: dict[str, Tensor], names: tuple[str, ...]) -> Iterable[ClassResult]:
    columns = zip(sums["true"].tolist(), sums["said"].tolist(), sums["hits"].tolist(), strict=True)
    for number, (true, said, hits) in enumerate(columns):
        name = names[number] if number < len(names) else str(number)
        yield ClassResult(name, true, hits / said if said else None, hits / true if true else None)
