"""What a user can say about data whose files do not say it themselves."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from jitkit_converters.errors import JitkitError

CHOICES = {"labels_as": ("auto", "numbers", "names", "values"), "channels": ("auto", "first", "last")}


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
    transpose: bool = False
    invert: bool = False
    stream: bool | None = None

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
        known = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - known):
            raise JitkitError(f"There is no data option {unknown[0]!r}. Choose from {', '.join(known)}.")
        return cls(**options)


def _is_image_shape(sizes: Any) -> bool:
    has_length = isinstance(sizes, tuple | list) and len(sizes) in (2, 3)
    return has_length and all(isinstance(size, Integral) and int(size) >= 1 for size in sizes)
