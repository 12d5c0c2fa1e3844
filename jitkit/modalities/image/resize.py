"""How an image of any size meets a model's input. This module imports no torch, for the command line's sake."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from jitkit_converters.errors import JitkitError

RULES = ("squash", "crop", "letterbox")
CHANNEL_ORDERS = ("rgb", "bgr")
Size = tuple[int, int]
"""Height and width."""


class Placement(NamedTuple):
    """The resized image, and where its corner lies in the input: outside of it, where it is cropped."""

    height: int
    width: int
    top: int
    left: int


@dataclass(frozen=True)
class Resize:
    rule: str = "squash"
    fraction: float = 1.0
    """The input is the central part of an image that was resized for an input of 1 / `fraction` times its size."""
    fill: float = 114.0
    """A letterbox's padding, in 0..255."""
    centered: bool = True
    """Otherwise a letterbox is padded below and to the right."""
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise JitkitError(f"There is no resize rule called {self.rule}. Use {', '.join(RULES)}.")
        if not (0.25 <= self.fraction <= 1 and 0 <= self.fill <= 255 and self.interpolation in ("bilinear", "bicubic")):
            raise JitkitError(f"{self!r} needs a fraction in 0.25..1, a fill in 0..255, and bilinear or bicubic.")

    def placement(self, own: Size, size: Size) -> Placement:
        if self.rule == "letterbox":
            scale = min(size[0] / own[0], size[1] / own[1])
            height, width = (max(round(side * scale), 1) for side in own)
            top, left = ((size[0] - height) // 2, (size[1] - width) // 2) if self.centered else (0, 0)
            return Placement(height, width, top, left)
        height, width = self.uncropped(size)
        if self.rule == "crop":
            height, width = max(height, width * own[0] // own[1]), max(width, height * own[1] // own[0])
        return Placement(height, width, -((height - size[0]) // 2), -((width - size[1]) // 2))

    def described(self, size: Size) -> str:
        wanted, larger = ("{} x {}".format(*each) for each in (size, self.uncropped(size)))
        how = f"(height x width; {self.interpolation}, antialiased)"
        if self.rule == "letterbox":
            where = "equally on both sides" if self.centered else "below and to the right"
            return f"resize it to fit in {wanted} {how}, keeping its proportions; pad it {where} with {self.fill:g}"
        if self.rule == "crop":
            return f"resize it to just cover {larger} {how}, keeping its proportions; cut out the central {wanted}"
        return f"resize it to {larger} {how}" + (f"; cut out the central {wanted}" if larger != wanted else "")

    def uncropped(self, size: Size) -> Size:
        return int(size[0] / self.fraction + 1e-6), int(size[1] / self.fraction + 1e-6)

    def __str__(self) -> str:
        details = [f"the central {self.fraction:.1%}"] if self.fraction < 1 else []
        if self.rule == "letterbox":
            details = [f"padded with {self.fill:g}", *([] if self.centered else ["at the top left"])]
        return ", ".join([self.rule, *details, *([] if self.interpolation == "bilinear" else [self.interpolation])])
