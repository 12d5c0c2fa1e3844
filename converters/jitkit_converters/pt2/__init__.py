"""Programs from `torch.export.save`, read without torch's loader: see `archive`."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

from jitkit_converters.errors import JitkitError
from jitkit_converters.protocol import Loaded
from jitkit_converters.pt2.archive import Unsafe, read_archive
from jitkit_converters.pt2.source_file import load

# Stored JSON has whatever shape the file gives it, so these all mean "not as torch writes it".
_MALFORMED = (ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, StopIteration, SyntaxError)
_DAMAGED = (*_MALFORMED, TypeError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error)


def read(path: Path) -> Loaded:
    try:
        return load(path, *read_archive(path))
    except Unsafe as content:
        raise JitkitError(
            f"{path} holds {content}, which torch's loader would run as code. None of it was run.\n"
            "Check where the file came from; if you made it, export a module that holds only plain tensors."
        ) from content
    except _DAMAGED as error:
        cause = f"{type(error).__name__}: {ascii(str(error))[1:-1][:200]}"
        raise JitkitError(
            f"{path} is a damaged .pt2 file ({cause}).\nCopy or download it again; if it stays so, export it again."
        ) from error
