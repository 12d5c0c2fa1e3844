"""The batch size that repaired code reads in place of the one that a file fixed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_running: ContextVar[int | None] = ContextVar("jitkit_batch_size", default=None)


def batch_size(stored: int) -> int:
    """The size of the running batch, or `stored` when the code is to run exactly as the file has it.

    A reader puts this call wherever a literal looks like the batch size. That is a guess, so `running_batch` is
    entered only to check it against single samples, and after that check has passed.
    """
    size = _running.get()
    return stored if size is None else size


@contextmanager
def running_batch(size: int | None) -> Iterator[None]:
    token = _running.set(size)
    try:
        yield
    finally:
        _running.reset(token)
