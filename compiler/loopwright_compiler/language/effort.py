"""A limit on the processor time that a text may take, whatever it is in the text that takes it.

The other limits each bound one measure, but a proof of bounds can be exponential in a text that meets them all. So the
routines that all reading and proving go through call `check`. Unlike a signal, that stops only where it is safe to.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Final

from loopwright_runtime.errors import OperatorError

LOCAL_SECONDS: Final = 10
"""For a user's own text on their own machine. The service allows far less."""


@dataclass(slots=True)
class _Allowance:
    seconds: float
    ends: float
    """By the thread's own clock, so that a busy machine refuses no more than an idle one."""
    safe_until: float = 0.0
    """By the wall's, which is cheaper to read and never the slower of the two."""


_ALLOWANCE: Final[ContextVar[_Allowance | None]] = ContextVar("allowance", default=None)


@contextmanager
def limited(seconds: float) -> Iterator[None]:
    """For work on this thread. Inside another such block, the outer one's limit holds."""
    token = _ALLOWANCE.set(_ALLOWANCE.get() or _Allowance(seconds, time.thread_time() + seconds))
    try:
        yield
    finally:
        _ALLOWANCE.reset(token)


def check() -> None:
    allowance = _ALLOWANCE.get()
    if allowance is not None and time.monotonic() >= allowance.safe_until:
        left = allowance.ends - time.thread_time()
        if left <= 0:
            raise OperatorError(
                f"reading the operator and proving its bounds takes over the limit of {allowance.seconds:g} s of "
                "processor time; use fewer conditions, or simpler indices, or split it into several operators"
            )
        allowance.safe_until = time.monotonic() + left
