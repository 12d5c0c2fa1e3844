"""Lists of class names, as they lie beside masks, boxes and models."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from jitkit.data import folders
from jitkit.data.decoding import lines_of
from jitkit.data.labels import text_of
from jitkit.data.naming import SPLITS, words_of
from jitkit.data.settings import DataSettings
from jitkit_converters.errors import JitkitError, listed

Colour = tuple[int, ...]
"""Red, green and blue."""

_MASK_LIST = re.compile(r"(class(es)?|labels?)[ _-]?(names|map|dict|colou?rs)?\.(txt|csv|names)", re.IGNORECASE)
_RGB = re.compile(r'(?<![\w.])(\d{1,3})[\s,;"|]+(\d{1,3})[\s,;"|]+(\d{1,3})(?![\w.])(?![\s,;"|]+\d+\b(?![\w.]))')
_NUMBERED = re.compile(r'"?(\d{1,5})[\s,;:"|]+(\S.*)')
_PUNCTUATION = " \t|,;:\"'()[]"
_CHANNELS = ({"r", "red"}, {"g", "green"}, {"b", "blue"})
_NUMBER_TITLES = {"id", "index", "idx", "number", "value"}


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    names = tuple(names)
    if twice := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise JitkitError(f"Two classes have the same name: {listed(twice)} is listed twice. Give each its own.")
    return names


def in_order(by_number: Mapping[int, str]) -> list[str]:
    """A number that has no name is called by itself."""
    return [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]


def names_in(text: str) -> list[str]:
    """One on each line. Numbers before them go if they count from 0: "20 km/h" is a name."""
    lines = [text_of(line) for line in text.splitlines() if line.strip()]
    numbered = _numbered(lines)
    return in_order(numbered) if sorted(numbered) == list(range(len(lines))) else lines


def _numbered(lines: Sequence[str]) -> dict[int, str]:
    return {int(found[1]): found[2] for found in map(_NUMBERED.fullmatch, lines) if found}


class MaskClasses:
    """A name on each line, which may follow its number or go with a colour. A split's folder has it one level up."""

    def __init__(self, root: Path, settings: DataSettings) -> None:
        places = (root, *([root.resolve().parent] if root.resolve().name.lower() in SPLITS else []))
        files = (each / name for each in places for name in filter(_MASK_LIST.fullmatch, folders.walk(each, 0)[()]))
        self.path = next(files, None)
        lines = (text_of(line) for line in lines_of(self.path, settings.encoding)) if self.path else ()
        self._lines = [line for line in lines if line.strip(_PUNCTUATION) and not line.startswith("#")]
        if self.path and any(map(_is_header, self._lines)):
            self._lines = _by_titles(self.path, settings) or self._lines
        self.colours = dict(filter(None, map(_coloured, self._lines)))

    def by_colour(self) -> dict[Colour, str]:
        if self.colours and (unread := [line for line in self._lines[1:] if not _coloured(line)]):
            raise JitkitError(f"{self.path} has no colour in {unread[0]!r:.60}. Write it as in road,128,64,128.")
        numbers, names = _numbered(list(self.colours.values())), self.colours.values()
        return dict(zip(self.colours, numbers.values() if len(numbers) == len(names) else names, strict=True))

    def by_number(self, most: int) -> tuple[str, ...] | None:
        names = [found[1] for found in map(_coloured, self._lines) if found] or self._lines
        if len(numbered := _numbered(names)) >= max(len(names) - 1, 2):
            names = in_order({number: name for number, name in numbered.items() if number != 255})[:most]
        return distinct(name.strip(_PUNCTUATION) for name in names) or None


def _coloured(line: str) -> tuple[Colour, str] | None:
    line = re.sub(r"(?<=\d)\.0+\b", "", line)
    if not (found := _RGB.search(line)) or max(colour := tuple(map(int, found.groups()))) > 255:
        return None
    return colour, line[: found.start()].strip(_PUNCTUATION) or line[found.end() :].strip(_PUNCTUATION) or found[0]


def _is_header(line: str) -> bool:
    return all(titles.intersection(words_of(line)) for titles in _CHANNELS)


def _by_titles(path: Path, settings: DataSettings) -> list[str]:
    """A table whose header says which column is which, as lines of number, name, red, green and blue."""
    from jitkit.data.tables.csv_frames import csv_frame  # Arrow is slow to import.

    try:
        frame = csv_frame(path, DataSettings(encoding=settings.encoding, header=True), lambda name: False)
    except JitkitError:  # The lines may still be plain, as under "name (r, g, b)".
        return []
    cells = {title: column.texts(torch.arange(len(frame))) for title, column in frame.columns.items()}
    *channels, number = (
        next((title for title in cells if known.intersection(words_of(title)[-1:])), "")
        for known in (*_CHANNELS, _NUMBER_TITLES)
    )
    others = [title for title in cells if title not in (*channels, number) and not title.startswith("Unnamed")]
    others.sort(key=lambda title: ("name" not in words_of(title), "".join(cells[title]).isdecimal()))
    chosen = list(filter(None, (number, *others[:1], *channels)))
    rows = [chosen, *zip(*(cells[title] for title in chosen), strict=True)]
    return [text_of(" ".join(",".join(row).split())) for row in rows] if all(channels) else []
