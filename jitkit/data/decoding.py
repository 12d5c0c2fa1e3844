"""Bytes become text, for every reader."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from jitkit.data.streams import READABLE, expansion_limit, opened
from jitkit_converters.errors import JitkitError

_log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 32 << 20
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "le", "be"))]
_HEAD = 16 << 20
"""The bytes that decide the encoding."""


def decoded(content: bytes, source: object, encoding: str | None = None) -> str:
    return "".join(_lines(io.BytesIO(content), source, encoding, len(content), len(content) + 1))


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    with opened(path) as stream:
        yield from _lines(stream, path, encoding, expansion_limit(path.stat().st_size), MAX_LINE_CHARACTERS)


def _lines(stream: Any, source: object, encoding: str | None, limit: int, longest: int) -> Iterator[str]:
    """At most `limit` characters in all, and fewer than `longest` in each."""
    named = encoding or chardet.detect(stream.read(_HEAD), max_bytes=_HEAD, include_encodings=_ENCODINGS)["encoding"]
    chosen = named if named and named != "ascii" else "utf-8"
    seen, warned = 0, False
    stream.seek(0)
    try:
        text = io.TextIOWrapper(stream, chosen, errors="replace")
        while line := text.readline(longest):
            if seen < 512 and re.search("[\0-\x08\x0e-\x19]", line[: 512 - seen]):
                raise JitkitError(f"{source} is damaged, or of a kind that jitkit does not know. {READABLE}")
            if len(line) == longest:
                raise JitkitError(f"{source} has a line of over {longest:,} characters. Use .npz.")
            if (seen := seen + len(line)) > limit:
                raise JitkitError(f"{source} expands beyond jitkit's limits. If it is sound, unpack it first.")
            if not warned and (warned := "\ufffd" in line or (chosen == "Windows-1252" and not encoding)):
                _log.warning(f"{source} is read as {chosen}, which may garble its text. If so, pass --encoding NAME.")
            yield line.strip("\ufeff\x1a")
    except (UnicodeError, LookupError) as error:
        raise JitkitError(f"{source} cannot be read as {chosen} ({error}). Pass --encoding NAME.") from error
