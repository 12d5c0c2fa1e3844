"""Putting off Ctrl-C, and the signals of schedulers and closed terminals, until the state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from jitkit.training.distributed import this_shard

_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.status = 128 + number


@dataclass
class Interrupt:
    number: int = 0
    """Of the first signal that came."""


@contextmanager
def deferred_interrupt(active: bool) -> Iterator[Interrupt]:
    """Within the block these signals are only noted. A second Ctrl-C interrupts at once."""
    asked = Interrupt()
    if not active or threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def note(number: int, frame: object) -> None:
        # A terminal and torchrun each pass the same Ctrl-C on, so one more is expected there.
        if asked.number == number == signal.SIGINT and this_shard().count == 1:
            raise KeyboardInterrupt
        asked.number = asked.number or number

    # Under nohup, or with a handler of the program's own, a signal does not end the process.
    numbers = [signal.SIGINT, *(number for number in _ENDINGS if signal.getsignal(number) == signal.SIG_DFL)]
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
