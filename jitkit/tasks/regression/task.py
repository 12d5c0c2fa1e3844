"""Regression: real values for each sample."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitkit.core.results import Evaluation, Metric, Prediction, Score
from jitkit.core.sections import Section
from jitkit.data.split import Split
from jitkit.tasks.classes import numbers_of
from jitkit.tasks.objectives import as_values
from jitkit.tasks.protocol import Batch, Context, Illustrate, MetricAccumulator, widened
from jitkit.tasks.regression.sections import Answers, regression_sections
from jitkit.tasks.scores import ScoreTask, gives_values, objective_of
from jitkit_converters.errors import JitkitError, listed

_MOST_KEPT = 64
"""With more outputs, the answers are not kept for the report."""
_DISTANCES = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)


@dataclass(frozen=True)
class Values(Prediction):
    values: tuple[float, ...] = ()

    def cells(self) -> dict[str, str | float]:
        names = [f"value_{top.name}" for top in self.top] if len(self.top) > 1 else ["value"]
        return dict(zip(names, self.values, strict=True))

    def shown(self) -> str:
        return ", ".join(f"{value:.6g}" for value in self.values)


class Regression(ScoreTask):
    usual_loss = "mse"
    legend = (
        Metric("mae", "mean absolute error", higher_is_better=False),
        Metric("rmse", "root mean squared error", higher_is_better=False),
        Metric("r2", "R squared"),
    )

    @classmethod
    def claims(cls, context: Context) -> bool:
        objective = objective_of(context)
        distance = isinstance(objective.function, nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss)
        return objective.name == "mse" or distance or objective.function in _DISTANCES

    @classmethod
    def infer(cls, context: Context) -> Self:
        task, first = super().infer(context), next(iter(context.sources), None)
        if first is None and not context.saved.loss and gives_values(context):
            context.progress.chose("task", "regression", "the outputs are no probabilities; see --task")
        named = isinstance(first, Split) and first.labels.dim() == 1 and numbers_of(first) is not None
        return replace(task, classes=None) if named and task.output.num_classes == 1 else task

    def aligned(self, split: Split, model: nn.Module) -> Split:
        """Whole numbers were read as classes, which may have been numbered afresh."""
        if split.labels.dim() == 1 and self.output.num_classes == 1:
            if (numbers := numbers_of(split)) is not None:
                split = replace(split, labels=numbers.float()[:, None] if split.classes else numbers, classes=None)
            elif not split.holds_images and len(split.classes or ()) > 2:
                raise JitkitError(
                    f"The labels of {split.source} are names ({listed(split.classes or ())}), not values to predict. "
                    "Check --label-column, or train with --new-head to classify."
                )
        return super().aligned(split, model)

    def sections(self, result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> list[Section]:
        if result.details is None:
            return []
        names = [self.name_of(column) for column in range(result.details.true.shape[1])]
        return list(regression_sections(result.details, names, illustrate))

    def config(self) -> dict[str, Any]:
        # Without a name, the record's loss tells the task.
        return super().config() | {"task": None if self.objective.name == "mse" else "regression"}

    def head_size(self, context: Context) -> int:
        return 1 if context.sources[0].labels.dim() == 1 else super().head_size(context)

    def headroom(self, result: Evaluation) -> float:
        explained = result.metrics.get("r2", math.nan)
        return super().headroom(result) if math.isnan(explained) else 0.3 * math.sqrt(min(1 - explained, 1.0))

    def is_off_scale(self, result: Evaluation) -> bool:
        return result.metrics.get("r2", 0.0) < -0.5

    def at_chance(self, result: Evaluation) -> bool:
        return result.metrics.get("r2", 1.0) < 0.02

    def metric(self) -> MetricAccumulator:
        return _Errors(self)

    def decode(self, outputs: Any, geometry: Any) -> list[Values]:
        rows, labels = self.scores(outputs).flatten(1).tolist(), range(self.output.num_classes)
        tops = [tuple(map(Score, labels, map(self.name_of, labels), row)) for row in rows]
        return [Values("", 0, top[0].name, row[0], top, tuple(row)) for top, row in zip(tops, rows, strict=True)]


class _Errors(MetricAccumulator):
    task: ScoreTask

    def batch_sums(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        scores = widened(self.task.scores(outputs))
        if scores.numel() != batch.targets.numel() and self.task.objective.function:
            return {}  # The user's loss may broadcast; a metric must not.
        true = as_values(scores, batch.targets)
        if batch.counted and batch.positions is not None and scores.dim() == 2 and scores.shape[1] <= _MOST_KEPT:
            self.records.append((batch.positions, true.float().cpu(), scores.float().cpu()))
        errors, true = (scores - true).flatten(0, -2), true.flatten(0, -2)
        sums = {"absolute": errors.abs(), "squared": errors.square(), "true": true, "true squared": true.square()}
        counts = {"rows": len(true), "not_finite": scores.isnan().flatten(1).any(1).sum()}
        return {name: values.sum(0) for name, values in sums.items()} | counts

    def more_fields(self, sums: dict[str, Tensor]) -> dict[str, Any]:
        if not self.records:
            return {}
        positions, true, predicted = map(torch.cat, zip(*self.records, strict=True))
        order = positions.argsort()
        return {"details": Answers(positions[order], true[order], predicted[order])}

    def metrics(self, sums: dict[str, Tensor]) -> dict[str, float]:
        """Each is the mean over the outputs. R squared leaves out those whose targets are all equal."""
        if "rows" not in sums:
            return {}
        rows = sums["rows"]
        spread = sums["true squared"] - sums["true"].square() / rows
        varies = spread > sums["true squared"] * torch.finfo(spread.dtype).eps * 16
        return {
            "mae": float(sums["absolute"].mean() / rows),
            "rmse": float((sums["squared"].mean() / rows).sqrt()),
            "r2": float((1 - sums["squared"] / spread)[varies].mean()),
        }
