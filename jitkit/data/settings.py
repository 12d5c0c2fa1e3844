"""What a user can say about data whose files do not say it themselves."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

from jitkit.core.metadata import ModelMetadata
from jitkit_converters.errors import JitkitError

CHOICES = {
    "labels_as": ("auto", "numbers", "names", "values"),
    "channels": ("auto", "first", "last"),
    "decimal": ("auto", "point", "comma"),
}
RECORDED = ("pixel_max", "invert", "transpose")
"""The settings that shape an input, and so go into a model's record."""


@dataclass(frozen=True)
class DataSettings:
    """Each field is a keyword of `load_data` and a flag of the commands that read data."""

    dataset: str | None = None
    labels: str | os.PathLike[str] | None = None
    labels_as: Literal["auto", "numbers", "names", "values"] = "auto"
    label_column: str | int | None = None
    header: bool | None = None
    encoding: str | None = None
    image_shape: tuple[int, ...] | None = None
    channels: Literal["auto", "first", "last"] = "auto"
    pixel_max: float | None = None
    transpose: bool | None = None
    invert: bool | None = None
    stream: bool | None = None
    skip_damaged: bool = False
    decimal: Literal["auto", "point", "comma"] = "auto"
    read_as: str = "auto"
    """No flag of its own: it is `input_kind`, which also tells how to feed a model."""
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """No flag: what a model's record says of `RECORDED`. It counts where those are left open."""

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise JitkitError(f"{name} is {getattr(self, name)!r}. Choose from {', '.join(allowed)}.")
        if self.image_shape is not None and not _is_image_shape(self.image_shape):
            raise JitkitError("--image-shape takes two or three sizes, in the order stored: 28,28 or 32,32,3.")
        if self.pixel_max is not None and not (isinstance(self.pixel_max, Real) and 0 < self.pixel_max < math.inf):
            raise JitkitError("--pixel-max is the value of a white pixel, so it must be a number above 0.")

    @classmethod
    def of(cls, options: dict[str, Any]) -> DataSettings:
        known = [each.name for each in fields(cls)]
        options = {"read_as" if name == "input_kind" else name: value for name, value in options.items()}
        if unknown := sorted(options.keys() - known):
            raise JitkitError(f"There is no data option {unknown[0]!r}. Choose from {', '.join(known)}.")
        settings = cls(**options)
        return settings.following(settings.recorded)

    @staticmethod
    def taken_from(options: dict[str, Any]) -> dict[str, Any]:
        """Removes the keywords of `load_data` from `options`."""
        kind = {"read_as": options["input_kind"]} if options.get("input_kind", "auto") != "auto" else {}
        return kind | {each.name: options.pop(each.name) for each in fields(DataSettings) if each.name in options}

    @property
    def wants_images(self) -> bool | None:
        """Whether the data is images, by the flags or else the model's record. None if neither says."""
        if self.read_as != "auto":
            return self.read_as == "image"
        if self.image_shape or self.pixel_max or self.transpose or self.invert or self.channels != "auto":
            return True
        return False if self.recorded.get("input_kind") else None

    def following(self, recorded: Mapping[str, Any]) -> DataSettings:
        """The record's white is left to the readers, which take it only for pixels that are on its scale."""
        switches = {
            name: True for name in ("invert", "transpose") if recorded.get(name) and getattr(self, name) is None
        }
        return replace(self, recorded=recorded, **switches)  # type: ignore[arg-type]


def recorded_reading(saved: ModelMetadata) -> dict[str, Any]:
    """For `DataSettings.recorded`."""
    if saved.input_kind not in (None, "image"):
        stated = saved.input_settings or {}
        return {"input_kind": saved.input_kind} | {key: recorded_names(stated, key) for key in ("columns", "labels")}
    settings = {name: value for name, value in (saved.input_settings or {}).items() if name in RECORDED}
    try:
        DataSettings(**settings)
    except JitkitError as error:
        raise JitkitError(f"jitkit's record in the model is damaged: {error}") from error
    return settings


def recorded_names(settings: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = settings.get(key) or ()
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise JitkitError(f"jitkit's record in the model is damaged: its {key} are {names!r:.60}, not names.")
    return tuple(names)


def _is_image_shape(sizes: Any) -> bool:
    has_length = isinstance(sizes, tuple | list) and len(sizes) in (2, 3)
    return has_length and all(isinstance(size, Integral) and int(size) >= 1 for size in sizes)
