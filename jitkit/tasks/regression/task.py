"""Regression: real values for each sample."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitkit.core.results import Evaluation, Metric, Prediction, Score
from jitkit.tasks.objectives import as_values
from jitkit.tasks.protocol import Batch, Context, MetricAccumulator, widened
from jitkit.tasks.scores import ScoreTask, objective_of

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

    def config(self) -> dict[str, Any]:
        # Without a name, the record's loss tells the task.
        return super().config() | {"task": None if self.objective.name == "mse" else "regression"}

    def head_size(self, context: Context) -> int:
        return 1 if context.sources[0].labels.dim() == 1 else super().head_size(context)

    def headroom(self, result: Evaluation) -> float:
        explained = result.metrics.get("r2", math.nan)
        return super().headroom(result) if math.isnan(explained) else 0.3 * math.sqrt(min(1 - explained, 1.0))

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
        errors, true = (scores - true).flatten(0, -2), true.flatten(0, -2)
        sums = {"absolute": errors.abs(), "squared": errors.square(), "true": true, "true squared": true.square()}
        counts = {"rows": len(true), "not_finite": scores.isnan().flatten(1).any(1).sum()}
        return {name: values.sum(0) for name, values in sums.items()} | counts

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
