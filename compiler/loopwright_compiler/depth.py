"""Room on Python's stack for passes that recurse over deep expressions and long chains of stages."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

_FRAMES: Final = 12_000
_lock: Final = threading.Lock()
_limits_found: Final[list[int]] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Raises the recursion limit, and puts it back when the last thread that needs it is done."""
    with _lock:
        _limits_found.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_limits_found[-1], _FRAMES))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_limits_found.pop())
