"""A file's bytes become lines of text."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from jitkit.data.streams import READABLE, expansion_limit, opened
from jitkit_converters.errors import JitkitError

_log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 32 << 20
# Latin-1 stands for Windows-1252, as it does on the web: it also takes the five bytes which that leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "latin_1"]
_SAMPLE_BYTES = 1 << 14


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    limit, seen, warned = expansion_limit(path.stat().st_size), 0, False
    with opened(path) as stream:
        chosen = encoding or _encoding_of(_sample(stream, limit))
        stream.seek(0)
        try:
            text = io.TextIOWrapper(stream, chosen, errors="replace")
            while line := text.readline(MAX_LINE_CHARACTERS):
                if seen < 512 and re.search("[\0-\x08\x0e-\x19]", line[: 512 - seen]):
                    raise JitkitError(f"{path} is damaged, or of a kind that jitkit does not know. {READABLE}")
                if len(line) == MAX_LINE_CHARACTERS:
                    raise JitkitError(f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. Use .npz.")
                if (seen := seen + len(line)) > limit:
                    raise JitkitError(f"{path} expands beyond jitkit's limits. If it is sound, unpack it first.")
                if not warned and (warned := "\ufffd" in line or (chosen == "Windows-1252" and not encoding)):
                    _log.warning(f"{path} is read as {chosen}, which may garble its text. If so, pass --encoding NAME.")
                yield line.strip("\ufeff\x1a")
        except (UnicodeError, LookupError) as error:
            raise JitkitError(f"{path} cannot be read as {chosen} ({error}). Pass --encoding NAME.") from error


def _encoding_of(sample: bytes) -> str:
    # The library ranks its matches as prose, which among digits puts Windows-1252 above valid UTF-8.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    plainest = min(matches, key=lambda match: (not match.bom, len(re.findall("[^ -~\t\r\n]", str(match)))))
    return plainest.encoding.replace("latin_1", "Windows-1252")


def _sample(stream: Any, limit: int) -> bytes:
    """The first block that is not ASCII, or else the first of all."""
    first = block = bytearray(stream.read(_SAMPLE_BYTES))
    while block and block.isascii() and stream.tell() <= limit:
        block = bytearray(stream.read(_SAMPLE_BYTES))
    while not block[-2:].isascii() and len(block) < MAX_LINE_CHARACTERS and (more := stream.read(4)):
        block += more  # So that it does not end within a character.
    return bytes(block or first)
