"""What the name of a file, folder or array says: its split, whether it holds images or labels, and its data set."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

SPLITS = {
    **dict.fromkeys(("train", "training", "trainset", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "tst", "t10k"), "test"),
}
# In order of precedence: "image_labels" holds labels, and "label_names" holds class names.
_ROLES = {
    "classes": {"classes", "names", "classnames", "categories"},
    "labels": {"labels", "label", "lbls", "lbl", "y", "ys", "target", "targets"},
    "images": {"images", "image", "imgs", "img", "x", "xs", "pixels", "inputs", "features", "data"},
}
_FORMAT_WORD = re.compile(r"idx\d?|[us]?byte|short|int|float|double|gz|gzip|xz|bz2|np[yz]|[ct]sv|txt|raw|bin|set")


@dataclass(frozen=True)
class Name:
    split: str | None
    role: str | None
    dataset: tuple[str, ...]
    """The other words, which tell data sets in one folder apart."""


@dataclass(frozen=True)
class Entry:
    """A file, or an array in one."""

    name: Name
    path: Path
    kind: str | None = None
    member: str | None = None

    @property
    def source(self) -> str:
        return str(self.path) if self.member is None else f"{self.path} [{self.member}]"


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def pattern_of(column: str) -> str:
    """Alike for pixel1 and Pixel784."""
    return re.sub(r"\d+", "0", column).casefold()


def names_a_label(column: str) -> bool:
    words = words_of(column)
    return words == ["y"] or not {"label", "labels", "class", "target", "digit", "category"}.isdisjoint(words)


def parse_name(*pieces: str) -> Name:
    """From the folders, the file and the array, in that order; the innermost piece that tells counts."""
    split = role = None
    other: list[str] = []
    for words in map(words_of, pieces):
        split = next((SPLITS[word] for word in reversed(words) if word in SPLITS), split)
        role = next((name for name, known in _ROLES.items() if known.intersection(words)), role)
        other += [word for word in words if not _is_keyword(word)]
    return Name(split, role, tuple(dict.fromkeys(other)))


@lru_cache(maxsize=1 << 12)
def split_of(*steps: str) -> str | None:
    """By the innermost of these folders or files that tells one, also as test1 and instances_train2017.json do."""
    spellings = (each for step in reversed(steps) for each in (re.sub(r"\d+", " ", step), step))
    return next(filter(None, (parse_name(each).split for each in spellings)), None)


def _is_keyword(word: str) -> bool:
    return word in SPLITS or any(word in known for known in _ROLES.values()) or bool(_FORMAT_WORD.fullmatch(word))


def one_dataset(found: Sequence[Entry], wanted: str | None, where: object) -> dict[tuple[str, str | None], Entry]:
    """One entry for each split and role. Of copies, such as a file and its .gz, the first is taken."""
    if wanted is not None:
        found = _matching(found, wanted, where)
    if any(entry.name.split == "train" for entry in found):
        if unused := [entry.source for entry in found if not entry.name.split and entry.name.role != "classes"]:
            _log.warning(f"Left out, as the name tells no split (train, val or test): {listed(unused)}.")
        found = [entry for entry in found if entry.name.split or entry.name.role == "classes"]
    chosen: dict[tuple[str, str | None], Entry] = {}
    for entry in found:
        rival = chosen.setdefault((entry.name.split or "train", entry.name.role), entry)
        if rival.name.dataset != entry.name.dataset and entry.name.role != "classes":
            raise JitkitError(
                f"{where} holds several data sets: {_datasets(found)}. Choose with --dataset NAME, or pass one file."
            )
        if _significant_words(rival.source) != _significant_words(entry.source):
            _log.warning(f"Left out {entry.source}, as {rival.source} takes its place. To use it, rename one of them.")
    return chosen


def _significant_words(source: str) -> set[str]:
    """The words in which copies of a file agree."""
    return {word for word in words_of(source) if not _FORMAT_WORD.fullmatch(word)}


def _matching(found: Sequence[Entry], wanted: str, where: object) -> list[Entry]:
    words = set(parse_name(wanted).dataset)
    exact = [entry for entry in found if words == set(entry.name.dataset)]
    if matching := exact or [entry for entry in found if words <= set(entry.name.dataset)]:
        return matching
    raise JitkitError(f"{where} holds no data set {wanted!r}. Choose from {_datasets(found)}.")


def _datasets(found: Sequence[Entry]) -> str:
    return listed(sorted({repr("-".join(entry.name.dataset)) for entry in found}), most=12)
