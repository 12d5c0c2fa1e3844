"""Segmentation: the class of each pixel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from PIL import Image
from torch import Tensor, nn

from jitkit.adapt.features import HeadSamples
from jitkit.adapt.head import Head, NewHead, find_head
from jitkit.core.isolation import evaluating
from jitkit.core.metadata import ModelMetadata
from jitkit.core.results import Evaluation, Metric, Score
from jitkit.core.sections import Section
from jitkit.core.state import name_of
from jitkit.data.masks import MASK, VOID, Masks
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit.modalities.image.geometry import Geometry
from jitkit.modalities.protocol import Inputs, Judge, Trial
from jitkit.tasks.classes import Classes, renumbered
from jitkit.tasks.objectives import choose_objective, class_weights
from jitkit.tasks.pixels import Maps, PixelTask, resized, unasked_map
from jitkit.tasks.protocol import Batch, Context, Drawn, Hints, Illustrate
from jitkit.tasks.segmentation.loss import PixelLoss
from jitkit.tasks.segmentation.metrics import PixelCounts, mask_of
from jitkit.tasks.segmentation.rows import pixel_samples
from jitkit.tasks.segmentation.sections import mask_sections
from jitkit_converters.errors import JitkitError, listed


@dataclass(frozen=True)
class Areas(Drawn):
    """`top` has the classes that cover most, and each score is a share of the image."""

    def shown(self) -> str:
        return ", ".join(f"{top.name} ({top.score:.1%})" for top in self.top if top.score)


@dataclass(frozen=True)
class Segmentation(PixelTask):
    column, layout, of_classes = MASK, "masks/ beside images/", True
    legend = (
        Metric("miou", "mean IoU", ".2%"),
        Metric("dice", "mean Dice", ".2%"),
        Metric("pixel_accuracy", "pixel accuracy", ".2%"),
    )

    classes: Classes = None
    named_by: str = "the model"
    objective: PixelLoss = PixelLoss()  # noqa: RUF009
    top_k: int = 5
    replacing: bool = False

    @classmethod
    def claims(cls, context: Context) -> bool:
        if context.sources:
            return cls.has_targets(context)
        found = unasked_map(context)
        return found is not None and (found.decides or found.kind == "softmax" or found.num_classes not in (1, 3))

    @classmethod
    def infer(cls, context: Context) -> Self:
        task, first, loss = cls.found_in(context), next(iter(context.sources), None), context.options.loss
        independent = "sigmoid" in task.output.kind or task.output.num_classes == 1
        if loss != "auto" and not callable(loss):
            name = choose_objective(loss, torch.zeros(1), task.output).name
            if name == "mse" or (name == "cross-entropy" and task.output.num_classes == 1 and not context.new_head):
                raise JitkitError(f"--loss {loss} does not suit masks and this model's outputs. Use auto or bce.")
            independent = name == "bce"
        classes, owner = context.saved.classes, name_of(context.model)
        if first is not None and not classes:
            classes, owner = first.classes, first.source
        if isinstance(first, Split) and not context.new_head:
            context.progress.chose("masks", _masks(first).whole.rule, f"classes {_listing(first)}")
        objective = PixelLoss(independent, dice=loss == "auto")
        named = replace(task, classes=classes, named_by=owner, top_k=context.options.top_k)
        return replace(named, objective=objective, replacing=context.new_head is not None)

    @property
    def hints(self) -> Hints:  # type: ignore[override]
        return Hints(self.batch_size, augment=("flip",), renews_statistics=True)

    @property
    def count(self) -> int:
        """Of classes. One channel stands for two."""
        return max(self.output.num_classes, 2)

    def name_of(self, label: int) -> str:
        return self.classes[label] if self.classes and label < len(self.classes) else str(label)

    def config(self) -> dict[str, Any]:
        return super().config() | {"task": "segmentation", "classes": self.classes}

    def choices(self) -> dict[str, Any]:
        loss = "custom" if self.function else str(self.objective)
        return {"the classes": self.classes, "--output-index": self.output.output, "--loss": loss}

    def forward(self, model: Callable[..., Any], *inputs: Any) -> Tensor:
        """[N, K, h, w]. Outside of training they follow from the file's own answer, as in any runtime."""
        return self.output.logits(model, *inputs).movedim(-1, 1) if self.training else self.recover(model(*inputs))

    def recover(self, returned: Any) -> Tensor:
        return self.output.recovered(returned).movedim(-1, 1)

    def aligned(self, split: Split, model: nn.Module) -> Split:
        masks = _masks(split)
        if not (present := sorted(masks.counts(split.rows))):
            raise JitkitError(f"The masks in {split.source} are all void, so no pixel has a class.")
        used = renumbered(replace(split, labels=torch.tensor(present)), self.classes, self.named_by)
        masks = masks.renumbered(dict(zip(present, used.labels.tolist(), strict=True)))
        if (highest := int(used.labels.max())) >= self.count:
            path = next(p for p in map(masks.locate, split.rows.tolist()) if highest in masks.whole.classes_in(p))
            raise JitkitError(
                f"{path} has the class {highest}, but {name_of(model)} has only {self.output.num_classes} output "
                f"channel(s), for classes 0 to {self.count - 1}. Train with --new-head to resize its last convolution."
            )
        return replace(split, columns={**split.columns, MASK: masks}, classes=used.classes)

    def checked(self, targets: Any) -> Tensor:
        masks = _given_masks(targets)
        if (beyond := (masks != VOID) & ((masks < 0) | (masks >= self.count))).any():
            raise JitkitError(
                f"A batch has the class {int(masks[beyond][0])}, but the model has classes 0 to {self.count - 1}. "
                "255 and -100 are void; new_head=True resizes the last convolution."
            )
        return masks

    def encode(self, targets: Any, geometry: Geometry) -> Maps:
        if isinstance(targets, Tensor):
            return Maps(targets, targets)
        carried = geometry.maps_to_input([mask[None] for mask in targets], nearest=True, fill=VOID)
        return Maps(carried[:, 0].long(), targets, geometry)

    def loss(self, outputs: Tensor, targets: Maps) -> Tensor:
        return (self.function or self.objective)(resized(outputs, targets.carried.shape[1:]), targets.carried).mean()

    def for_training(self, train: Source, smoothing: float, weights: str | Sequence[float] | None) -> Self:
        if self.function:
            return super().for_training(train, smoothing, weights)
        if len(counts := self._counts(train)) == 1:
            raise JitkitError(
                f"All labelled pixels of {train.source} are of one class, {self.name_of(*counts)}, so there is nothing "
                "to tell apart. Check the masks."
            )
        if isinstance(weights, str) and counts:
            weights = [counts.total() / len(counts) / counts[k] if counts[k] else 1.0 for k in range(self.count)]
        tensor = class_weights(weights, None, self.count) if weights else None
        return replace(self, objective=replace(self.objective, smoothing=smoothing, class_weights=tensor))

    def head_size(self, context: Context) -> int:
        def needed(source: Source) -> int:
            if isinstance(source, Split):
                return len(source.classes or ()) or max(_masks(source).counts(source.rows), default=0) + 1
            return max(int(_given_masks(targets).max()) + 1 for _, targets in source.items())

        count = max(2, *map(needed, context.sources))
        return 1 if count == 2 and self.output.num_classes == 1 else count

    def replace_head(self, context: Context, asked: NewHead) -> ModelMetadata:
        if asked.pool:
            raise JitkitError("--pool makes one answer for each image, and masks need one for each pixel.")
        return self.resize_head(context, asked, self.output)

    def solvable_head(self, model: nn.Module, probe: Inputs) -> Head | None:
        return find_head(model, probe, self.output)

    def head_samples(self, model: nn.Module, weight: Tensor, batches: Iterable[Batch], most: int) -> HeadSamples | None:
        return pixel_samples(model, self.output, weight, batches)

    def metric(self) -> PixelCounts:
        return PixelCounts(self, [self.name_of(label) for label in range(self.count)])

    def decode(self, outputs: Tensor, geometry: Geometry | None) -> list[Areas]:
        answers = []
        for index, logits in enumerate(outputs):
            counts = mask_of(logits, geometry, index).flatten().bincount(minlength=self.count)
            shares, labels = (counts / counts.sum()).sort(descending=True, stable=True)
            pairs = zip(labels[: self.top_k].tolist(), shares.tolist(), strict=False)
            top = tuple(Score(label, self.name_of(label), share) for label, share in pairs)
            answers.append(Areas("", top[0].label, top[0].name, top[0].score, top))
        return answers

    def picture(self, prediction: Any, image: Any, outputs: Tensor, geometry: Geometry, index: int) -> Image.Image:
        mask = mask_of(outputs[index], geometry, index).cpu().numpy()
        return Image.fromarray(mask.astype("uint8" if self.count <= 256 else "uint16"))

    def judge(self, model: nn.Module, source: Source) -> Judge | None:
        if self.replacing or not isinstance(source, Split) or (images := self.images) is None:
            return None
        try:
            split = self.aligned(source, model)
        except JitkitError:
            return None

        def trial(batches: Iterable[Inputs], positions: Tensor) -> Trial:
            metric, pieces = self.metric(), (piece for (batch,) in batches for piece in batch.split(1))
            with evaluating(model):
                for x, position in zip(pieces, positions.split(1), strict=True):
                    geometry = Geometry(split.images.sizes(split.rows[position]).to(x.device), self.size, images.resize)
                    targets = self.encode([mask.to(x.device) for mask in self.targets(split, position)], geometry)
                    metric.add(self.forward(model, x), Batch((x,), targets, None))
            result = metric.result()
            sound = math.isfinite(result.loss + result.metrics["miou"])
            return Trial(result.metrics["miou"], result.loss, not self.at_chance(result)) if sound else _FAILED

        return trial

    def headroom(self, result: Evaluation) -> float:
        right = result.metrics["pixel_accuracy"] + result.metrics["miou"]
        return max(1 - right / 2, 0.02) if right >= 0 else super().headroom(result)

    def at_chance(self, result: Evaluation) -> bool:
        """Naming the commonest class everywhere gets its share as its IoU, and 0 for the others."""
        present = [item for item in result.classes if item.samples]
        if len(present) < 2:
            return False
        overlap = sum(cast(Any, item).iou for item in present)
        return bool(overlap <= 1.1 * max(item.samples for item in present) / sum(item.samples for item in present))

    def caveats(self, result: Evaluation) -> Iterator[str]:
        if self.at_chance(result):
            most, total = max(result.classes, key=lambda item: item.samples), sum(c.samples for c in result.classes)
            yield (
                f"The model does no better than one that takes every pixel for class {most.name}, which would have a "
                f"pixel accuracy of {most.samples / total:.0%}. Read the mean IoU, and each class's."
            )

    def absent_classes(self, train: Source) -> list[int]:
        counts = self._counts(train)
        return [label for label in range(self.count) if counts and not counts[label]]

    def warnings(self, model: nn.Module, train: Source) -> Iterator[str]:
        if absent := self.absent_classes(train):
            yield (
                f"The training masks have {self.count - len(absent)} of the {self.count} classes of {name_of(model)}, "
                f"so it learns never to predict {listed([self.name_of(label) for label in absent])}."
            )

    def _counts(self, train: Source) -> Counter[int]:
        return _masks(train).counts(train.rows) if isinstance(train, Split) else Counter()

    def sections(self, result: Evaluation, before: Evaluation | None, illustrate: Illustrate | None) -> list[Section]:
        return list(mask_sections(result, before, illustrate))


_FAILED = Trial(0.0, math.inf, False)


def _masks(split: Split) -> Masks:
    return cast(Masks, split.columns[MASK])


def _listing(split: Split) -> str:
    names = split.classes or tuple(map(str, sorted(_masks(split).counts(split.rows))))
    return listed([f"{n}: {name}" for n, name in enumerate(names)] if split.classes else names, 12)


def _given_masks(targets: Any) -> Tensor:
    """Of a DataLoader's batch."""
    masks = targets.squeeze(1) if isinstance(targets, Tensor) and targets.dim() == 4 else targets
    if not isinstance(masks, Tensor) or masks.dim() != 3 or (masks != masks.long()).any():
        raise JitkitError("For segmentation, a batch's targets are whole class numbers of shape [N, height, width].")
    return masks.long().masked_fill(masks.long() == 255, VOID)
