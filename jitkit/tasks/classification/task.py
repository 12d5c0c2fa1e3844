"""Classification: of one class among several, of one yes or no, or of several labels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from jitkit.core.isolation import evaluating
from jitkit.core.results import ACCURACY, Evaluation, Metric, Prediction, Score
from jitkit.core.sections import Section
from jitkit.core.state import name_of
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.protocol import Inputs, Judge, Trial
from jitkit.tasks.attaching import is_backbone
from jitkit.tasks.classes import renumbered
from jitkit.tasks.classification.metrics import ClassCounts, two_sided
from jitkit.tasks.classification.sections import class_sections
from jitkit.tasks.protocol import Context, Illustrate
from jitkit.tasks.scores import ScoreTask, has_class_labels, objective_of
from jitkit_converters.errors import JitkitError, listed

_SKEW = 5


class Classification(ScoreTask):
    legend = (ACCURACY, Metric("balanced_accuracy", "balanced accuracy", ".2%"), Metric("macro_f1", "macro F1", ".2%"))

    @classmethod
    def claims(cls, context: Context) -> bool:
        return objective_of(context).name in ("cross-entropy", "bce") or has_class_labels(context)

    @classmethod
    def infer(cls, context: Context) -> Self:
        if context.sources and not context.new_head and not cls.claims(context):
            raise JitkitError(f"The targets of {context.sources[0].source} are no classes. Use --task regression.")
        task = super().infer(context)
        if not context.sources and context.options.task == "auto" and not context.saved.loss and is_backbone(context):
            raise JitkitError(
                f"{name_of(context.model)} ends in {task.output.num_classes} features, not in class scores. Give it a "
                "head with train --new-head. --task regression prints the values; --task classification ranks them."
            )
        return task

    def config(self) -> dict[str, Any]:
        # Without a name, the record's loss tells the task.
        return super().config() | {"task": "classification" if self.objective.name == "mse" else None}

    def metric(self) -> ClassCounts:
        return ClassCounts(self)

    def decode(self, outputs: Any, geometry: Any) -> list[Prediction]:
        logits = two_sided(self.scores(outputs))
        order = logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
        chances = (logits.sigmoid() if self._is_multi_label else logits.softmax(1)).gather(1, order)
        rows = zip(order.tolist(), chances.tolist(), strict=True)
        tops = [tuple(map(Score, labels, map(self.name_of, labels), values)) for labels, values in rows]
        return [Prediction("", top[0].label, top[0].name, top[0].score, top) for top in tops]

    def judge(self, model: nn.Module, source: Source) -> Judge | None:
        if not isinstance(source, Split) or source.labels.dim() > 1 or self.output.rank != 2:
            return None
        labels = renumbered(source, self.classes, self.named_by).labels
        if labels.min() < 0 or labels.max() >= max(self.output.num_classes, 2):
            return None

        def trial(batches: Iterable[Inputs], positions: Tensor) -> Trial:
            with evaluating(model):
                logits = two_sided(torch.cat([self.output.logits(model, *inputs) for inputs in batches]).cpu())
            return _trial(logits, labels[positions])

        return trial

    def headroom(self, result: Evaluation) -> float:
        right = result.metrics.get("macro_f1" if self._is_multi_label else "accuracy", math.nan)
        # No sample of this size shows that a model is never wrong.
        return 1 - right * result.samples / (result.samples + 1) if right >= 0 else super().headroom(result)

    def at_chance(self, result: Evaluation) -> bool:
        count = 2 if self._is_multi_label else sum(item.samples > 0 for item in result.classes)
        if count < 2:
            return False
        chance, noise = 1 / count, math.sqrt((count - 1) / result.samples) / count
        margin = max(min(0.1 * (1 - chance), chance), min(2 * noise, 0.2))
        return result.metrics["balanced_accuracy"] <= chance + margin

    def is_skewed(self, train: Source) -> bool:
        counts = self._counts(train)
        return counts is not None and bool(counts.max() >= _SKEW * counts.min())

    def absent_classes(self, train: Source) -> list[int]:
        counts = self._counts(train)
        return [] if counts is None else (counts == 0).nonzero()[:, 0].tolist()

    def for_training(self, train: Source, smoothing: float, weights: str | Sequence[float] | None) -> Self:
        alike = isinstance(train, Split) and train.labels.dim() == 1 and len(train.labels.unique()) == 1
        if alike and len(self.classes or ()) < 2:
            raise JitkitError(
                f"All training samples of {train.source} are of one class, {self.name_of(int(train.labels[0]))}, so "
                "there is nothing to tell apart. Pass the folder that holds all classes, or name a table of labels "
                "with --labels FILE."
            )
        return super().for_training(train, smoothing, weights)

    def warnings(self, model: nn.Module, train: Source) -> Iterator[str]:
        if (counts := self._counts(train)) is None:
            return
        if absent := self.absent_classes(train):
            yield (
                f"The training data has {len(counts) - len(absent)} of the {len(counts)} classes of {name_of(model)}, "
                f"so it may forget {listed([self.name_of(label) for label in absent])}. Add samples of those to keep "
                "them, or use --new-head alone for a model of the data's classes."
            )
        most, least = int(counts.argmax()), int(counts.where(counts > 0, counts.max()).argmin())
        if counts[most] >= _SKEW * counts[least] and self.objective.class_weights is None:
            yield (
                f"The classes are skewed: {self.name_of(most)} has {int(counts[most]):,} training samples and "
                f"{self.name_of(least)} has {int(counts[least]):,}. Accuracy hides the rare ones, so read the balanced "
                "accuracy too; --class-weights balanced makes them count alike."
            )

    @property
    def _is_multi_label(self) -> bool:
        return self.objective.name == "bce" and self.output.num_classes > 1

    def _counts(self, train: Source) -> Tensor | None:
        if not isinstance(train, Split) or train.labels.dim() > 1 or train.labels.is_floating_point():
            return None
        return train.labels.bincount(minlength=max(self.output.num_classes, 2))

    def sections(self, result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> list[Section]:
        return list(class_sections(result, before, illustrate))


def _trial(logits: Tensor, labels: Tensor) -> Trial:
    """Above chance is well above what always naming the commonest class gets."""
    loss = float(functional.cross_entropy(logits, labels))
    if not math.isfinite(loss):
        return Trial(0.0, math.inf, False)
    accuracy = float((logits.argmax(1) == labels).float().mean())
    chance = max(float(labels.bincount().max()) / len(labels), 0.1)
    return Trial(
        accuracy, loss, accuracy > chance + 0.2 * (1 - chance) + math.sqrt(chance * (1 - chance) / len(labels))
    )
