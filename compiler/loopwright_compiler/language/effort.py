"""A limit on the processor time that a text may take, whatever it is in the text that takes it.

The other limits each bound one measure, but a proof of bounds can be exponential in a text that meets them all. So the
routines that all reading and proving go through call `check`. Unlike a signal, that stops only where it is safe to.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Final

from loopwright_runtime.errors import OperatorError

LOCAL_SECONDS: Final = 10
"""For a user's own text on their own machine. The service allows far less."""

_STAGE_SECONDS: Final = 0.03
"""What a pass earns for each stage that it gets through. A stencil of nine clamped reads takes a fifth of it."""


class UnfinishedError(Exception):
    """A `glance` was not enough. That says nothing about the text, so this is no `OperatorError`."""


@dataclass(slots=True)
class _Allowance:
    seconds: float
    in_all: float
    is_glance: bool
    started: float
    """By the thread's own clock, so that a busy machine refuses no more than an idle one."""
    earned: float = 0.0
    safe_until: float = 0.0
    """By the wall's, which is cheaper to read and never the slower of the two."""

    def spent(self) -> float:
        return time.thread_time() - self.started

    def error(self) -> Exception:
        if self.is_glance:
            return UnfinishedError()
        is_long = self.spent() >= self.in_all or self.in_all == self.seconds
        limit = f"{self.in_all:g} s" if is_long else f"{self.seconds:g} s"
        return OperatorError(
            f"reading the operator and proving its bounds takes over the limit of {limit} of processor time"
            f"{'' if is_long else ' at a stretch'}; use fewer conditions, or simpler indices, or split it into several "
            "operators"
        )


class _Thread(threading.local):
    """Not a `ContextVar`: in Python 3.11, a collector's callback that reads one during `reset` leaves it dangling."""

    allowance: _Allowance | None = None


_thread: Final = _Thread()


@contextmanager
def limited(seconds: float, *, in_all: float = 0.0) -> Iterator[None]:
    """For work on this thread. Inside another such block, the outer one's limit holds.

    A long pipeline is many cheap stages, whereas a text that blows up gets stuck in a few. So with `in_all`, each
    finished stage earns time, though never more than `seconds` are in hand.
    """
    with _within(_Allowance(seconds, max(seconds, in_all), False, time.thread_time())):
        yield


def glance(seconds: float) -> AbstractContextManager[None]:
    """As `limited`, for a caller who can try again with more time. Raises `UnfinishedError`."""
    return _within(_Allowance(seconds, seconds, True, time.thread_time()))


def check(ahead: float = 0.0) -> None:
    """`ahead` is the time that the next step takes, if it is better not begun than stopped."""
    allowance = _thread.allowance
    if allowance is not None and time.monotonic() + ahead >= allowance.safe_until:
        left = allowance.seconds + allowance.earned - allowance.spent()
        if left <= ahead:
            raise allowance.error()
        allowance.safe_until = time.monotonic() + left


def finish_stage() -> None:
    allowance = _thread.allowance
    if allowance is not None and (most := allowance.in_all - allowance.seconds):
        allowance.earned = min(allowance.earned + _STAGE_SECONDS, allowance.spent(), most)


def excuse_collection(phase: str, _: object) -> None:
    """For `gc.callbacks`, in a process with so much in memory that one collection could use up a text's time."""
    if allowance := _thread.allowance:
        allowance.started += time.thread_time() * (1 if phase == "stop" else -1)


@contextmanager
def _within(allowance: _Allowance) -> Iterator[None]:
    outer = _thread.allowance
    _thread.allowance = outer or allowance
    try:
        yield
    finally:
        _thread.allowance = outer
