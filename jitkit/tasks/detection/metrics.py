"""COCO's mean average precision, and what the report keeps of a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitkit.core.results import ClassResult
from jitkit.data.boxes import CROWD, LABEL
from jitkit.tasks.detection.boxes import CLASS, CONFIDENT, SCORE, iou

_WORST = 12


class Outcome(NamedTuple):
    """Of one image, in its own pixels."""

    position: int
    truth: Tensor
    found: Tensor


class Matches(NamedTuple):
    """Of the confident detections, at an IoU of 0.5."""

    right: Tensor
    wrong: Tensor
    missed: Tensor
    """The class of each such box."""


@dataclass(frozen=True)
class Details:
    precisions: np.ndarray
    """[classes, 2]: the average precision over IoUs from 0.5 to 0.95, and at 0.5. NaN for a class without boxes."""
    worst: Sequence[tuple[Outcome, Matches]]

    def metrics(self) -> dict[str, float]:
        present = self.precisions[~np.isnan(self.precisions[:, 0])]
        return dict(zip(("map", "map50"), present.mean(0).tolist() if len(present) else [math.nan] * 2, strict=True))


def summary(outcomes: Sequence[Outcome], names: Sequence[str]) -> tuple[Details, tuple[ClassResult, ...]]:
    outcomes = sorted(outcomes, key=lambda each: each.position)
    matches = [_matches(each) for each in outcomes]
    counts = (torch.cat(parts).bincount(minlength=len(names)).tolist() for parts in zip(*matches, strict=True))
    classes = tuple(
        ClassResult(name, right + missed, _share(right, wrong), _share(right, missed))
        for name, right, wrong, missed in zip(names, *counts, strict=False)
    )
    faults = [len(each.wrong) + len(each.missed) for each in matches]
    order = sorted(range(len(faults)), key=lambda i: (-faults[i] / (faults[i] + len(matches[i].right) + 1), i))
    worst = [(outcomes[i], matches[i]) for i in order[:_WORST] if faults[i]]
    return Details(average_precisions(outcomes, len(names)), worst), classes


def average_precisions(outcomes: Sequence[Outcome], count: int) -> np.ndarray:
    from faster_coco_eval import COCO, COCOeval_faster

    def data_set(part: str, last: str) -> Any:
        rows = [(image, row) for image, each in enumerate(outcomes) for row in getattr(each, part).tolist()]
        boxes = [
            {"id": number, "image_id": image, "category_id": int(label), "iscrowd": 0, last: value}
            | {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y)}
            for number, (image, (x, y, right, bottom, label, value)) in enumerate(rows, 1)
        ]
        images, classes = ([{"id": number} for number in range(size)] for size in (len(outcomes), count))
        return COCO({"images": images, "categories": classes, "annotations": boxes})

    evaluator = COCOeval_faster(data_set("truth", "iscrowd"), data_set("found", "score"), "bbox")
    evaluator.params.areaRng, evaluator.params.areaRngLbl, evaluator.params.maxDets = [[0, 1e20]], ["all"], [100]
    evaluator.evaluate()
    evaluator.accumulate()
    by_overlap = np.asarray(evaluator.eval["precision"])[..., 0, 0].mean(1)
    return np.where(by_overlap[0] < 0, np.nan, [by_overlap.mean(0), by_overlap[0]]).T


def _matches(outcome: Outcome) -> Matches:
    truth, found = outcome.truth, outcome.found[outcome.found[:, SCORE] >= CONFIDENT]
    overlaps = (iou(found[:, None, :4], truth[None, :, :4]) * (found[:, CLASS, None] == truth[:, LABEL])).numpy()
    free, right = (truth[:, CROWD] == 0).numpy(), np.zeros(len(found), bool)
    for index, row in enumerate(overlaps if len(truth) else ()):
        if (row * free).max() >= 0.5:
            right[index], free[(row * free).argmax()] = True, False
    wrong = ~right & ~(overlaps[:, (truth[:, CROWD] > 0).numpy()] > 0).any(1)
    labels = (found[:, CLASS], right), (found[:, CLASS], wrong), (truth[:, LABEL], free)
    return Matches(*(each[torch.from_numpy(chosen)].long() for each, chosen in labels))


def _share(part: int, rest: int) -> float | None:
    return part / (part + rest) if part + rest else None
