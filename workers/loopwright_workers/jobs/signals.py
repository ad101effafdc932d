"""Turning signals into a flag, so that a job stops between two steps and never in the middle of a write."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def stop_requests(*numbers: signal.Signals) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether one of these signals has come. A second SIGINT raises KeyboardInterrupt.

    Only the main thread can have handlers. On another, the answer is always no.
    """
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in handled}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
