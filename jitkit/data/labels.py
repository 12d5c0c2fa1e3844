"""Labels as files store them become class numbers or targets, alike across splits."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from jitkit.data.images import unify_pixel_max
from jitkit.data.settings import DataSettings
from jitkit.data.split import IMAGE, Column, Header, Images, Split
from jitkit_converters.errors import JitkitError

_MAX_CLASS_NUMBER = 2**31 - 1
_FEW_LABELS = 10
_STRAY_SHARE = 0.2
"""Labels of another kind than the rest are taken for mistakes up to this share."""
_MISSING = {"", "nan", "#n/a", "n/a", "<na>"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclass(frozen=True, eq=False)
class RawSplit:
    """One split as it is stored: numbers, names or rows of numbers for labels."""

    source: str
    images: Images | Mapping[str, Column]
    """Or any other columns, by name."""
    labels: np.ndarray
    classes: tuple[str, ...] | None = None
    label_source: str | None = None
    header: Header | None = None

    @property
    def first(self) -> Column:
        return self.images if isinstance(self.images, Images) else next(iter(self.images.values()))

    def locate(self, index: int) -> str:
        return f"{self.label_source}, label {index}" if self.label_source else self.first.locate(index)


def number_in(text: str) -> float | None:
    """The number that `text` spells, with a decimal point or comma."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def encode_labels(parts: Mapping[str, RawSplit], settings: DataSettings) -> dict[str, Split]:
    checked = [_one_label_each(part) for part in parts.values()]
    if len({part.labels.shape[1:] for part in checked}) > 1:
        shapes = ", ".join(f"{part.source} has {list(part.labels.shape)}" for part in checked)
        raise JitkitError(f"The splits store their labels in different shapes: {shapes}. Store them alike.")
    labels, classes = _Labels(checked).encode(settings.labels_as)
    pieces = torch.from_numpy(labels).split([len(part.labels) for part in checked])
    images = unify_pixel_max({name: part.images for name, part in parts.items() if isinstance(part.images, Images)})
    columns: Any = {name: {IMAGE: images[name]} if name in images else part.images for name, part in parts.items()}
    return {
        name: Split(part.source, None, piece, torch.arange(len(piece)), classes, columns[name], part.header)
        for name, part, piece in zip(parts, checked, pieces, strict=True)
    }


def _one_label_each(part: RawSplit) -> RawSplit:
    labels, source = part.labels, part.label_source or part.source
    noun = "image" if isinstance(part.images, Images) else "sample"
    if labels.ndim not in (1, 2) or 0 in labels.shape[1:] or labels.dtype.kind not in "buifUSO":
        raise JitkitError(
            f"{source} has {labels.dtype} labels of shape {list(labels.shape)}. "
            f"Store one number, name or row of numbers for each {noun}."
        )
    if labels.shape == (1, len(part.first)):  # As MATLAB stores a vector.
        labels = labels.T
    if len(labels) != len(part.first):
        raise JitkitError(
            f"{part.source} has {len(part.first):,} {noun}s, but {source} has {len(labels):,} labels. "
            "Check that they belong together and are complete."
        )
    return replace(part, labels=labels[:, 0] if labels.shape[1:] == (1,) else labels)


def text_of(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)
    # Under a C locale, the bytes of a folder's name come as surrogates.
    text = re.sub("[\udc80-\udcff]+", lambda raw: os.fsencode(raw[0]).decode(errors="surrogateescape"), text)
    return unicodedata.normalize("NFC", text).strip("\0").strip()


def plain_spelling(name: str) -> str:
    """Alike for Cat and cat. Single letters stay as they are: a and A are different classes in handwriting."""
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
    return plain if len(plain) > 1 else name


class _Labels:
    """The labels of all splits in one array, so that each decision holds for all of them."""

    def __init__(self, parts: list[RawSplit]) -> None:
        self.parts = parts
        self.classes = next((part.classes for part in parts if part.classes), None)
        if all(part.labels.dtype.kind in "buif" for part in parts):
            self.stored = np.concatenate([part.labels for part in parts])
        else:
            self.stored = _each(text_of, np.concatenate([part.labels.astype(object) for part in parts]), object)

    def encode(self, kind: str) -> tuple[np.ndarray, tuple[str, ...] | None]:
        if kind == "names":
            return self.numbered_names()
        numbers = self.numbers()
        if kind == "auto":
            kind = self.kind_of(numbers)
        if kind == "names":
            labels, classes = self.numbered_names()
            self.refuse_respellings(labels, classes)
            return labels, classes
        self.refuse(np.isnan(numbers), "is not a number. Correct it, or pass --labels-as names.")
        self.refuse(np.abs(numbers) > np.finfo(np.float32).max, "is too large. Correct or remove it.")
        if kind == "values":
            targets = numbers.astype(np.float32).reshape(len(numbers), -1)
            return targets, self.classes if len(self.classes or ()) == targets.shape[1] else None
        return self.class_numbers(numbers), self.classes

    def numbers(self) -> np.ndarray:
        """NaN stands for a name."""
        if self.stored.dtype != object:
            self.refuse(~np.isfinite(self.stored), "is not a finite number. Correct or remove it.")
            return self.stored.astype(np.float64)
        self.refuse(_each(lambda text: text.lower() in _MISSING, self.stored, bool), "is missing. Fill it in.")
        return _each(number_in, self.stored, np.float64)

    def kind_of(self, numbers: np.ndarray) -> str:
        if numbers.ndim == 2:
            return "numbers" if not _not_one_hot(numbers).any() else "values"
        if np.isnan(numbers).mean() > _STRAY_SHARE or set(self.classes or ()) & set(self.stored[:100].tolist()):
            return "names"
        if not isinstance(self.parts[0].images, Images) and not np.isnan(numbers).any():
            distinct = np.unique(numbers)
            if len(distinct) > _FEW_LABELS and (
                (np.nan_to_num(distinct) % 1 > 0).sum() > 1 or distinct[0] < 0 or distinct[-1] > 2**24
            ):
                return "values"
            if distinct[0] < 0 and not (distinct % 1).any():
                return "names"  # As -1 and 1 are.
        return "values" if (np.nan_to_num(numbers) % 1 > 0).mean() > _STRAY_SHARE else "numbers"

    def class_numbers(self, numbers: np.ndarray) -> np.ndarray:
        if numbers.ndim == 2:
            self.refuse(_not_one_hot(numbers), "is not one-hot. Correct it, or pass --labels-as values.")
            numbers = numbers.argmax(1)
        self.refuse(
            (numbers < 0) | (numbers % 1 > 0) | (numbers > _MAX_CLASS_NUMBER),
            "is not a class number (0, 1, 2, ...). Correct it, or pass --labels-as names to number the classes "
            "afresh, or --labels-as values to predict the labels as quantities.",
        )
        if self.classes:
            self.refuse(numbers >= len(self.classes), f"has no name: there are {len(self.classes)} class names.")
        return numbers.astype(np.int64)

    def numbered_names(self) -> tuple[np.ndarray, tuple[str, ...]]:
        if self.stored.ndim == 2:
            raise JitkitError(f"{self.parts[0].source} has several labels for each sample, so they cannot be names.")
        names = [name if isinstance(name, str) else f"{name:.15g}" for name in self.stored.tolist()]
        self.refuse(np.array([not name for name in names]), "is missing. Fill it in.")
        classes = self.classes or tuple(sorted(set(names), key=_numbers_in_order))
        number = {name: index for index, name in enumerate(classes)}
        labels = np.array([number.get(name, -1) for name in names], np.int64)
        self.refuse(labels < 0, "is not among the class names. Correct it or add it.")
        return labels, classes

    def refuse_respellings(self, labels: np.ndarray, classes: tuple[str, ...]) -> None:
        commonest: dict[str, str] = {}
        for number in np.argsort(-np.bincount(labels), kind="stable"):
            name = classes[number]
            if not self.classes and (usual := commonest.setdefault(plain_spelling(name), name)) != name:
                self.refuse(
                    labels == number,
                    f"differs from {usual!r:.60} only in spelling. Spell them alike, or pass --labels-as names to "
                    "keep both classes.",
                )

    def refuse(self, wrong: np.ndarray, reason: str) -> None:
        if not wrong.any():
            return
        position = np.unravel_index(wrong.argmax(), wrong.shape)
        value, index = np.asarray(self.stored[position]).tolist(), int(position[0])
        for part in self.parts:
            if index < len(part.labels):
                raise JitkitError(f"{part.locate(index)}: the label {value!r:.60} {reason}")
            index -= len(part.labels)


def _each(function: Callable[..., object], values: np.ndarray, dtype: type) -> np.ndarray:
    known = lru_cache(maxsize=1 << 16, typed=True)(function)
    return np.array([known(value) for value in values.flat], dtype).reshape(values.shape)


def _not_one_hot(rows: np.ndarray) -> np.ndarray:
    return np.asarray(((rows == 1).sum(1) != 1) | ((rows != 0).sum(1) != 1))


def _numbers_in_order(name: str) -> tuple[bool, float, str]:
    number = number_in(name)
    return number is None, number or 0.0, name
