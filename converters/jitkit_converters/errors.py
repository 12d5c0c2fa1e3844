"""Refusals. This module imports no torch, so that the command line can start without it."""

from collections.abc import Iterable


class JitkitError(Exception):
    """A refusal: the message says what is wrong, where, and what to do."""


class UnsupportedError(JitkitError):
    """A sound file that uses operators or constructs which jitkit cannot run; `missing` names them all."""

    def __init__(self, message: str, missing: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)
