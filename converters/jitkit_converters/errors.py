"""Refusals. This module imports no torch, so that the command line can start without it."""

from collections.abc import Iterable, Sequence
from pathlib import Path


class JitkitError(Exception):
    """A refusal: the message says what is wrong, where, and what to do."""


class UnsupportedError(JitkitError):
    """A sound file that uses operators or constructs which jitkit cannot run; `missing` names them all."""

    def __init__(self, message: str, missing: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


def listed(names: Sequence[object], most: int = 8) -> str:
    """Names for a message, cut short where they are many."""
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: object, longest: int = 200) -> str:
    """Text from a file, made fit for a message: short, and without control characters."""
    shown = str(text)
    shown = shown if len(shown) <= longest else shown[:longest] + "..."
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in shown)


def weights_only(path: Path, reason: str) -> JitkitError:
    return JitkitError(
        f"{path} holds weights but no model ({reason}).\n"
        f"Put them into the model they belong to: jitkit convert model.onnx tuned.onnx --weights {path}"
    )
