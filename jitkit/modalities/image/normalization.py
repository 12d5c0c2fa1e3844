"""How pixels become the numbers that a model takes. This module imports no torch, for the command line's sake."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jitkit.modalities.options import Channels
from jitkit_converters.errors import JitkitError


@dataclass(frozen=True)
class Normalization:
    """A pixel in 0..1 becomes (pixel - mean) / std, with one number for all channels or one for each."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not (self.mean and self.std and all(map(math.isfinite, self.mean + self.std)) and min(self.std) > 0):
            raise JitkitError(f"The mean must be finite and the std above 0, not {self.mean} and {self.std}.")

    def __str__(self) -> str:
        return self.name if self.name in PRESETS else f"mean {_listed(self.mean)}, std {_listed(self.std)}"

    def described(self, channels: int) -> str:
        """What to do to a pixel in 0..255."""
        if self.name == "raw":
            return "leave the values in 0..255"
        if not any(self.mean) and set(self.std) == {1}:
            return "divide by 255"
        mean, std = (v if len(v) == channels else (sum(v) / len(v),) for v in (self.mean, self.std))
        return f"divide by 255, subtract {_listed(mean)} and divide by {_listed(std)}"


PRESETS = {
    preset.name: preset
    for preset in (
        Normalization("unit", (0.0,), (1.0,)),
        Normalization("mnist", (0.1307,), (0.3081,)),
        Normalization("signed", (0.5,), (0.5,)),
        Normalization("imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        Normalization("raw", (0.0,), (1 / 255,)),
    )
}


def asked_normalization(name: str, mean: Channels = None, std: Channels = None) -> Normalization | None:
    """What a user's settings ask for; None stands for "auto"."""
    if name != "auto" and name not in PRESETS:
        raise JitkitError(f"There is no normalisation called {name}. Use auto, {', '.join(PRESETS)}.")
    if mean is None and std is None:
        return PRESETS.get(name)
    if name not in ("auto", "unit"):
        raise JitkitError(f"--mean and --std apply to pixels in 0..1, so they cannot go with --normalize {name}.")
    custom = Normalization("custom", _channels(mean, 0.0), _channels(std, 1.0))
    if min(custom.mean) > 1:
        raise JitkitError(
            f"--mean {_listed(custom.mean)} is brighter than white: --mean and --std apply to pixels in 0..1. "
            "Divide both by 255."
        )
    return custom


def named_normalization(mean: Sequence[float], std: Sequence[float]) -> Normalization:
    """The preset with these numbers, if there is one."""
    for preset in PRESETS.values():
        pairs = [(a, b) for own, given in ((preset.mean, mean), (preset.std, std)) for a, b in _paired(own, given)]
        if len(mean) >= len(preset.mean) and all(math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-9) for a, b in pairs):
            return preset
    return Normalization("custom", tuple(mean), tuple(std))


def _paired(own: Sequence[float], given: Sequence[float]) -> list[tuple[float, float]]:
    return [(own[index % len(own)], value) for index, value in enumerate(given)]


def _channels(values: Channels, default: float) -> tuple[float, ...]:
    if values is None:
        return (default,)
    return (float(values),) if isinstance(values, int | float) else tuple(map(float, values))


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:g}" for value in values)
