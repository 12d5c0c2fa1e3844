"""Process-wide settings. Only the command line makes them; importing jitkit changes none."""

import ctypes
import logging
import os
import platform
import warnings

from jitkit.cli import output

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, so each step would fault all its activations in again."""
    tuned_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def is_first() -> bool:
    """Whether this is the process that prints: the only one, or the first under torchrun."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def route_messages() -> None:
    """The library's log and Python's warnings become plain lines on standard error."""
    logger = logging.getLogger("jitkit")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO if is_first() else logging.ERROR)
    warnings.showwarning = lambda message, *where, **more: output.warn(message)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (output.warn if record.levelno >= logging.WARNING else output.note)(record.getMessage())
