"""Counting a classifier's right and wrong answers, batch by batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jitkit.core.results import ClassResult, Mistake
from jitkit.tasks.objectives import as_class_rows, as_values
from jitkit.tasks.protocol import Batch, MetricAccumulator
from jitkit.tasks.scores import ScoreTask

_CONFUSION_LIMIT = 1024
_MISTAKES = 24


def two_sided(logits: Tensor) -> Tensor:
    """One logit stands for two classes."""
    return torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


class ClassCounts(MetricAccumulator):
    task: ScoreTask
    _worst: Tensor | None = None

    def batch_sums(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        scores = self.task.scores(outputs)
        return {"not_finite": scores.isnan().flatten(1).any(1).sum()} | self._counts(scores, batch)

    def metrics(self, sums: dict[str, Tensor]) -> dict[str, float]:
        if "true" not in sums:
            return {}
        true, said, hits, answers = (sums[name].double() for name in ("true", "said", "hits", "answers"))
        recalls = hits / true
        if "rows" in sums:  # Each of several labels is a question of its own, with two classes.
            rejections = (sums["rows"] - true - said + hits) / (sums["rows"] - true)
            recalls = torch.stack([recalls, rejections]).nanmean(0)
        return {
            "accuracy": float(sums["right"] / answers),
            "balanced_accuracy": float(recalls.nanmean()),
            "macro_f1": float((2 * hits / (true + said)).nanmean()),
        }

    def more_fields(self, sums: dict[str, Tensor]) -> dict[str, Any]:
        if "true" not in sums:
            return {}
        rows = enumerate(zip(*(sums[name].tolist() for name in ("true", "said", "hits")), strict=True))
        classes = tuple(
            ClassResult(self.task.name_of(label), true, hits / said if said else None, hits / true if true else None)
            for label, (true, said, hits) in rows
        )
        fields: dict[str, Any] = {"classes": classes, "mistakes": tuple(self._mistakes())}
        if "pairs" in sums:
            fields["confusion"] = tuple(map(tuple, sums["pairs"].reshape(len(classes), -1).tolist()))
        if "top" in sums:
            fields |= {"top_k": self.task.top_k, "top_k_accuracy": float(sums["top"].double() / sums["answers"])}
        return fields

    def _counts(self, scores: Tensor, batch: Batch) -> dict[str, Any]:
        targets, exclusive = batch.targets, self.task.objective.name == "cross-entropy"
        one_for_each_row = targets.numel() == scores.shape[:-1].numel() or exclusive
        if self.task.objective.function and not one_for_each_row:
            return {}  # Only the user's loss knows what these targets are.
        if not targets.is_floating_point() and one_for_each_row and scores.shape[-1] > 1:
            return self._class_sums(*as_class_rows(scores, targets), batch.positions)
        if exclusive:
            logits, soft = as_class_rows(scores, targets)
            return self._class_sums(logits, soft.argmax(1), batch.positions)
        true = (as_values(scores, targets) > 0.5).flatten(0, -2)
        if scores.shape[-1] == 1:
            return self._class_sums(two_sided(scores).flatten(0, -2), true.flatten().long(), batch.positions)
        said = (scores > 0).flatten(0, -2)
        sums = {"right": ((said == true) & ~scores.isnan().flatten(0, -2)).sum(), "answers": true.numel()}
        return sums | {"rows": len(true), "true": true.sum(0), "said": said.sum(0), "hits": (said & true).sum(0)}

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
        if self.task.top_k <= width:
            among = (logits.topk(self.task.top_k).indices == labels[:, None]).any(1) if self.task.top_k > 1 else right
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
