"""The names of a detector's classes: those that it has, and how the data's classes map to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from torch import nn

from jitkit.adapt.head import NewHead
from jitkit.core.progress import Progress
from jitkit.core.state import name_of
from jitkit.data.boxes import BOXES, Boxes
from jitkit.data.split import Split
from jitkit.modalities.configuration import class_lists
from jitkit.tasks.detection.detectors import Detector
from jitkit_converters.errors import JitkitError, listed

BACKGROUND = "background"
Names = tuple[str, ...]


def boxes_of(split: Split) -> Boxes:
    return cast(Boxes, split.columns[BOXES])


def data_classes(splits: Sequence[Split]) -> Names:
    """Numbers, for data without names."""
    return splits[0].classes or tuple(map(str, range(1 + max(_highest(split) for split in splits))))


def with_background(names: Sequence[str], detector: Detector) -> Names:
    if detector.background is None:
        return tuple(names)
    return (*names, BACKGROUND) if detector.background else (BACKGROUND, *names)


def without_background(names: Sequence[str], detector: Detector) -> Names:
    return tuple(name for label, name in enumerate(names) if label != detector.background)


def stated_classes(model: nn.Module, detector: Detector) -> tuple[str, Names] | None:
    """Where they are from, and a name for each column."""
    for source, names in class_lists(model):
        for each in (names, with_background(names, detector)):
            if len(each) == detector.width:
                return source, each
    return None


def assumed_classes(model: nn.Module, detector: Detector, splits: Sequence[Split], progress: Progress) -> Names:
    """For a model without names: the data's, in their order."""
    names, ids = data_classes(splits), boxes_of(splits[0]).ids
    columns = [label for label in range(detector.width) if label != detector.background]
    if len(names) > len(columns):
        raise JitkitError(
            f"{splits[0].source} has {len(names)} classes, but {name_of(model)} has only {len(columns)}. Train with "
            "--new-head to resize its last layers to the data's classes."
        )
    if len(names) < len(columns) and detector.background == 0 and ids and set(ids) <= set(columns):
        columns = list(ids)  # Models with 91 columns number COCO's 80 classes as its files do.
    if len(names) < detector.width - (detector.background is not None) and splits[0].classes:
        progress.warn(
            f"{name_of(model)} has {detector.width} classes without names, so the data's ({listed(names)}) are taken "
            f"to be its numbers {listed(columns[: len(names)])}. If they are not, train with --new-head, or put the "
            "model's names in a labels.txt beside it."
        )
    named = dict(zip(columns, names, strict=False)) if splits[0].classes else {}
    return tuple(named.get(label, numbered) for label, numbered in enumerate(numbered_classes(detector)))


def numbered_classes(detector: Detector) -> Names:
    return tuple(BACKGROUND if label == detector.background else str(label) for label in range(detector.width))


def columns_of(names: Sequence[str], known: Names | None, detector: Detector) -> dict[int, int]:
    """The model's column for each of `names` that it knows."""
    objects = tuple("" if label == detector.background else name for label, name in enumerate(known or ()))
    return NewHead(old_classes=objects).kept_rows(names)


def renumbered(split: Split, known: Names, detector: Detector, model_name: str) -> Split:
    """With the model's columns as labels."""
    if split.classes is known:
        return split
    names, boxes = data_classes([split]), boxes_of(split)
    in_order = dict(enumerate(label for label in range(detector.width) if label != detector.background))
    columns = columns_of(names, known, detector) if split.classes else in_order
    if unknown := [names[label] for label in boxes.labels(split.rows).unique().tolist() if label not in columns]:
        raise JitkitError(
            f"{split.source} has classes that {model_name} does not know: {listed(unknown)}. It knows "
            f"{listed(without_background(known, detector))}. Rename them, or train with --new-head."
        )
    numbers = [columns.get(label, -1) for label in range(len(names))]
    return replace(split, columns={**split.columns, BOXES: boxes.renumbered(numbers)}, classes=known)


def _highest(split: Split) -> int:
    return max((int(rows[:, 4].max()) for rows in boxes_of(split).each if len(rows)), default=0)
