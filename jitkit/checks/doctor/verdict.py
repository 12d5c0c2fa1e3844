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
