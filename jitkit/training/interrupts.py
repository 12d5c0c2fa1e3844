"""Putting off Ctrl-C until the state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from jitkit.training.distributed import this_shard


@contextmanager
def deferred_interrupt(active: bool) -> Iterator[threading.Event]:
    """Within the block the first Ctrl-C only sets the event. A second one interrupts at once."""
    asked = threading.Event()
    if not active or threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def note(number: int, frame: object) -> None:
        # A terminal and torchrun each pass the same Ctrl-C on, so one more is expected there.
        if asked.is_set() and this_shard().count == 1:
            raise KeyboardInterrupt
        asked.set()

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, previous)
