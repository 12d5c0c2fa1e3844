"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "note", "failed"]
"""A note is something to know, or a check that does not apply."""
Outcome = tuple[Status, str]


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Status
    message: str


def reason_of(error: BaseException) -> str:
    """An error from stored code, short enough for a message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return (text if len(text) <= 400 else f"{text[:400]}...").rstrip(".")
