"""Process-wide settings. Only the command line makes them; importing jitkit changes none."""

import atexit
import ctypes
import gc
import importlib
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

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


def import_torch_for_good() -> None:
    """The collector would search torch's objects again and again, as they are made and during the run."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        from jitkit_converters.torch_compat import COMPILER_MODULE

        importlib.import_module(COMPILER_MODULE)
        gc.freeze()
    finally:
        gc.enable()
    atexit.register(gc.unfreeze)  # Extensions such as onnx and triton report what is never freed as a leak.


def is_first() -> bool:
    """Whether this is the process that prints: the only one, or the first under torchrun."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


@contextmanager
def outliving_the_log() -> Iterator[None]:
    """What cannot be printed is dropped: the reader of a pipe may die, a terminal close, or a disk fill up."""
    streams: list[Any] = [_Lossy(sys.stdout), _Lossy(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield


class _Lossy:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:  # Python would try the rest of the buffer again at exit, and fail the process.
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def route_messages() -> None:
    """The library's log and Python's warnings become plain lines on standard error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("jitkit")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO if is_first() else logging.ERROR)
    warnings.showwarning = lambda message, *where, **more: output.warn(message)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (output.warn if record.levelno >= logging.WARNING else output.note)(record.getMessage())
