"""Numbering a data set's classes as a model does."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from jitkit.adapt.head import NewHead
from jitkit.data.labels import number_in
from jitkit.data.sources import Source
from jitkit.data.split import Split
from jitkit_converters.errors import JitkitError, listed

Classes = tuple[str, ...] | None


def class_count(splits: Sequence[Split]) -> int:
    """How many outputs this data needs."""
    if splits[0].labels.dim() > 1:
        return splits[0].labels.shape[1]
    return max(len(split.classes) if split.classes else int(split.labels.max()) + 1 for split in splits)


def numbers_of(split: Split) -> Tensor | None:
    """Class labels as the numbers that they spell, if they all do."""
    if not split.classes:
        return split.labels
    numbers = [number_in(name) for name in split.classes]
    return None if None in numbers else torch.tensor(numbers)[split.labels]


def joined_classes(source: Source, asked: NewHead, width: int, needed: int, model_name: str) -> tuple[str, ...]:
    """The model's `width` classes, then the data's others. Numbered data `needed` so many outputs."""
    if width == 1:
        raise JitkitError(f"{model_name} has one output, so no classes can be added to it. Use --new-head alone.")
    old = asked.old_classes if len(asked.old_classes or ()) == width else None
    names = list(old or map(str, range(width)))
    if not source.classes:
        return (*names, *map(str, range(width, needed)))
    known = replace(asked, old_classes=tuple(names)).kept_rows(source.classes)
    for new, row in known.items():
        names[row] = source.classes[new]
    return (*names, *(name for new, name in enumerate(source.classes) if new not in known))


def renumbered(split: Split, known: Classes, model_name: str) -> Split:
    """The split with the model's class numbers: by name where the model has `known` names."""
    if split.classes == known:
        return split
    if split.labels.dim() > 1:
        if known and split.classes and sorted(known) == sorted(split.classes):
            return replace(split, labels=split.labels[:, [split.classes.index(n) for n in known]], classes=known)
        return split
    if not known or not (split.classes or all(map(str.isdecimal, known))):
        return replace(split, classes=split.classes or known)
    present, places = split.labels.unique(return_inverse=True)
    names = [split.classes[label] if split.classes else str(label) for label in present.tolist()]
    numbers = {name: number for number, name in enumerate(known)}
    if unknown := [name for name in names if name not in numbers]:
        raise JitkitError(
            f"{split.source} has classes that {model_name} does not know: {listed(unknown)}. It knows "
            f"{listed(known)}. Rename them, or train with --new-head."
        )
    return replace(split, labels=torch.tensor([numbers[name] for name in names])[places], classes=known)


def check_labels(split: Split, width: int, model_name: str) -> None:
    """Refuse labels that `width` outputs cannot stand for. One output stands for two classes."""
    labels = split.labels
    if labels.dim() > 1:
        if labels.shape[1] != width:
            raise JitkitError(
                f"{split.source} has {labels.shape[1]} targets for each sample, but {model_name} has {width} "
                "outputs. Train with --new-head to resize its last layer."
            )
        return
    beyond = ((labels >= max(width, 2)) | (labels < 0)).nonzero()
    if len(beyond):
        index = int(beyond[0])
        label = int(labels[index])
        name = f" ({split.classes[label]})" if split.classes and 0 <= label < len(split.classes) else ""
        raise JitkitError(
            f"{split.source} has the label {label}{name} at {split.locate(index)}, but "
            f"{model_name} has only {width} output(s), for labels 0 to {max(width, 2) - 1}. "
            "Train with --new-head to resize its last layer to the data's classes."
        )
