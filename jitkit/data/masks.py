"""Masks: how a data set's files spell the class of each pixel, and a column of their class numbers."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jitkit.data.class_lists import Colour, MaskClasses
from jitkit.data.pictures import MEMORY_BYTES, report_damage, stored_image
from jitkit.data.settings import DataSettings
from jitkit_converters.errors import JitkitError, listed

_log = logging.getLogger(__name__)

MASK = "mask"
"""The name of the column of masks."""
VOID = -100
"""Marks a pixel that has no class, as in torch's losses."""
MAX_CLASSES = 1024
_COLOUR = 1 << 24
"""A pixel's code is its grey value, or else this plus 0xRRGGBB."""
_SHADE_GAP = 16


@dataclass(frozen=True)
class _File:
    size: tuple[int, ...]
    counts: dict[int, int]
    """Of the pixels, by code or by place in the palette."""
    palette: dict[int, int] | None
    """The code of each place that is used."""
    lossy: bool
    pixels: np.ndarray | None

    def codes(self, by_place: bool) -> list[int]:
        return list(self.counts if by_place or self.palette is None else self.palette.values())


@dataclass(frozen=True)
class MaskSet:
    """All masks of a data set, which are read by one rule."""

    files: Mapping[str, _File]
    by_place: bool
    """Whether a palette's places count, and not its colours."""
    numbers: Mapping[int, int]
    """The class of each code."""
    classes: tuple[str, ...] | None
    rule: str

    def __contains__(self, path: str) -> bool:
        return path in self.files

    def column(self, paths: Sequence[str]) -> Masks:
        return Masks(self, paths, torch.tensor([self.files[path].size for path in paths]))

    def classes_in(self, path: str) -> list[int]:
        """In the order of the file's `counts`."""
        return [self.numbers[code] for code in self.files[path].codes(self.by_place)]

    def read(self, path: str) -> Tensor:
        file = self.files[path]
        pixels = _decode(path)[0] if file.pixels is None else file.pixels
        places = np.searchsorted(list(file.counts), pixels)
        return torch.from_numpy(np.array(self.classes_in(path), np.int16).take(places, mode="clip"))


@dataclass(frozen=True, eq=False)
class Masks:
    """A column of them. Each is [H, W] at its own size."""

    whole: MaskSet
    paths: Sequence[str]
    sizes: Tensor

    @property
    def in_memory(self) -> bool:
        return all(self.whole.files[path].pixels is not None for path in self.paths)

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Tensor) -> list[Tensor]:
        return [self.whole.read(self.paths[row]) for row in rows.tolist()]

    def locate(self, row: int) -> str:
        return self.paths[row]

    def counts(self, rows: Tensor) -> Counter[int]:
        """Of the pixels of each class."""
        total = Counter[int]()
        for path in (self.paths[row] for row in rows.tolist()):
            for label, count in zip(self.whole.classes_in(path), self.whole.files[path].counts.values(), strict=True):
                total[label] += count
        del total[VOID]
        return total

    def renumbered(self, new: Mapping[int, int]) -> Masks:
        numbers = {code: new.get(label, label) for code, label in self.whole.numbers.items()}
        return replace(self, whole=replace(self.whole, numbers=numbers))


def read_masks(root: Path, paths: Sequence[str], settings: DataSettings) -> MaskSet:
    files, names, literal = _scanned(paths, settings), MaskClasses(root, settings), settings.labels_as == "numbers"
    palettes = {pair for file in files.values() for pair in (file.palette or {}).items()}
    plain = {code for file in files.values() if file.palette is None for code in file.counts}
    # Tools that shrink a PNG file give each its own palette, whose places mean nothing.
    shared, colours = len(dict(palettes)) == len(palettes), [code for _, code in palettes]
    shows_grey = max(colours, default=0) < _COLOUR and len(set(colours)) == len(colours)
    by_place = shared and not shows_grey and max(plain, default=0) < _COLOUR
    by_place = by_place and (literal or bool(plain) or _follows(palettes, names))
    counts = Counter[int]()
    for file in files.values():
        for code, count in zip(file.codes(by_place), file.counts.values(), strict=True):
            counts[code] += count
    codes = sorted(counts)
    is_grey = codes[-1] < _COLOUR
    if is_grey and not literal and _is_black_and_white(counts):
        numbers = {code: int(code >= 128) for code in codes}
        two = names.by_number(MAX_CLASSES) or ()
        return MaskSet(files, by_place, numbers, two if len(two) == 2 else None, "black for class 0, white for class 1")
    if lossy := next((path for path, file in files.items() if file.lossy), None):
        raise JitkitError(f"{lossy} is a JPEG file, which blurs the classes of a mask. Save the masks as PNG.")
    if not is_grey or (not literal and not (by_place and palettes) and _are_shades(codes)):
        return MaskSet(
            files, by_place, *_by_colour(root, counts, _by_code(names.by_colour())), "a colour for each class"
        )
    if not literal:
        _refuse_two_spellings({path: file.codes(by_place) for path, file in files.items()}, codes)
    numbers, classes = {code: VOID if code in (255, 65535) else code for code in codes}, names.by_number(MAX_CLASSES)
    highest = max(numbers.values())
    if highest >= (len(classes) if classes else MAX_CLASSES):
        path = next(path for path, file in files.items() if highest in file.codes(by_place))
        known = f"only {len(classes)} classes are named" if classes else f"the most is {MAX_CLASSES - 1}"
        raise JitkitError(f"{path} has the class number {highest}, and {known}. Number them from 0, with 255 for void.")
    return MaskSet(files, by_place, numbers, classes, "class numbers" + ", with 255 as void" * (255 in numbers))


def _scanned(paths: Sequence[str], settings: DataSettings) -> dict[str, _File]:
    files, problems, room = {}, [], 0 if settings.stream else MEMORY_BYTES
    for path in paths:
        try:
            pixels, palette, lossy = _decode(path)
            values, counts = (each.tolist() for each in np.unique(pixels, return_counts=True))
            if len(values) > MAX_CLASSES:
                raise JitkitError(
                    f"{path} has {len(values):,} colours, so it is no mask. For images that a model is to make, name "
                    "the folders inputs and targets."
                )
        except JitkitError as error:
            problems.append(str(error))
            continue
        room -= pixels.nbytes
        used = None if palette is None else {place: int(palette[place]) for place in values}
        kept = pixels if room >= 0 or settings.stream is False else None
        files[path] = _File(pixels.shape, dict(zip(values, counts, strict=True)), used, lossy, kept)
    report_damage(problems, settings, bool(files))
    return files


def _decode(path: str) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Each pixel's code, or its place in a palette of codes; and whether the format is lossy."""
    image, kind = stored_image(path)
    if image.mode == "P":
        palette = np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(-1, 3)
        return np.asarray(image), _coded(palette), False
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if not ((values >= 0) & (values <= 65535) & (values == values.round())).all():
            raise JitkitError(f"{path} has values that are no class numbers. Use whole ones from 0, and 255 for void.")
        return values.astype(np.uint16), None, False
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), None, kind == "JPEG"
    pixels = np.asarray(image.convert("RGBA" if image.mode.endswith("A") else "RGB"))
    codes = _coded(pixels)
    if pixels.shape[2] == 4 and (alpha := pixels[..., 3]).min() < 255:
        in_one_ink = set(np.unique(codes[alpha > 0]).tolist()) in ({0}, {255})
        codes = alpha.copy() if in_one_ink else np.where(alpha >= 128, codes, 0)
    return codes.astype(np.uint8) if codes.max() < 256 else codes, None, kind == "JPEG"


def _coded(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _is_black_and_white(counts: Counter[int]) -> bool:
    """Also with soft edges or JPEG noise, which leave shades near both ends."""
    if counts.keys() - {0} in ({255}, {65535}):
        return True
    pure = sum(count for code, count in counts.items() if code < _SHADE_GAP or 255 - _SHADE_GAP < code < 256)
    return sum(192 <= code < 255 for code in counts) >= 3 and pure >= 0.8 * counts.total()


def _are_shades(codes: list[int]) -> bool:
    """Greys that were spread out to be seen, such as 0, 128 and 255."""
    return (
        2 * _SHADE_GAP <= codes[-1] < 256
        and min((b - a for a, b in itertools.pairwise(codes)), default=0) >= _SHADE_GAP
    )


def _refuse_two_spellings(files: Mapping[str, list[int]], codes: list[int]) -> None:
    ones, whites = ([path for path, used in files.items() if code in used] for code in (1, 255))
    if set(codes) - {0} == {1, 255} and set(ones).isdisjoint(whites):
        raise JitkitError(
            f"{ones[0]} marks pixels with 1 and {whites[0]} with 255, and no mask has both. If they mean one class, "
            "save all masks alike. If 255 is void, pass --labels-as numbers."
        )


def _by_colour(root: Path, counts: Counter[int], names: dict[int, str]) -> tuple[dict[int, int], tuple[str, ...]]:
    spelled = {code: f"#{code - _COLOUR if code >= _COLOUR else code * 0x010101:06x}" for code in counts}
    rare = sum(count < counts.total() / 10_000 for count in counts.values())
    if not names and (len(counts) > 256 or (len(counts) > 32 and 2 * rare > len(counts))):
        raise JitkitError(
            f"The masks in {root} have {len(counts):,} colours, so their edges were likely blended in drawing or "
            "resizing. Save them with one exact colour for each class, or list the colours in classes.txt."
        )
    if names and (unnamed := [spelled[code] for code in counts if code not in names]):
        share = sum(count for code, count in counts.items() if code not in names) / counts.total()
        _log.warning(f"{share:.2%} of the masks' pixels are taken as void, as no class is named {listed(unnamed)}.")
    names = names or dict(sorted(spelled.items(), key=lambda item: item[1]))
    classes = tuple(name for name in dict.fromkeys(names.values()) if name.casefold() not in ("void", "ignore"))
    return {code: classes.index(names[code]) if names.get(code) in classes else VOID for code in counts}, classes


def _by_code(names: Mapping[Colour, str]) -> dict[int, str]:
    return {int(_coded(np.array(colour))): name for colour, name in names.items()}


def _follows(palettes: set[tuple[int, int]], names: MaskClasses) -> bool:
    """False where a list names the palette's colours in another order, so that its places would misname them."""
    places = {code: place for place, code in enumerate(_by_code(names.colours))}
    used = [(place, code) for place, code in palettes if place != 255]
    return any(code not in places for _, code in used) or all(places[code] == place for place, code in used)
