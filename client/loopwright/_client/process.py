"""What a background thread owes the process that it lives in: safe forks, a clean exit, and a quiet log."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Final

from loopwright_runtime.jit import llvm

THREAD_NAME: Final = "loopwright-client"

_EXIT_SECONDS: Final = 10
_QUIET_SECONDS: Final = 300
_MOST_WARNINGS: Final = 1024

log: Final = logging.getLogger("loopwright.client")

_busy: Final = threading.RLock()
_warned: Final[dict[str, float]] = {}


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """The process does not wait for it at exit, where it may be waiting for a service that hangs."""
    _install_guards()
    thread = threading.Thread(target=work, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


def busy() -> AbstractContextManager[object]:
    """Our threads do all their work in this, and a fork or the exit waits until they are out of it.

    A child would inherit half an import, or a lock that nobody will release. At the exit, LLVM frees its state.
    Other threads take it to change what they share with ours.
    """
    _install_guards()
    return _busy


@contextmanager
def waiting() -> Iterator[None]:
    """A break from `busy`, for what may take long. On other threads it does nothing."""
    if threading.current_thread().name != THREAD_NAME:
        yield
        return
    _busy.release()
    try:
        yield
    finally:
        _busy.acquire()


def warn(message: str) -> None:
    """Polling meets the same trouble again and again."""
    now = time.monotonic()
    if now >= _warned.get(message, now):
        if len(_warned) >= _MOST_WARNINGS:
            _warned.clear()
        _warned[message] = now + _QUIET_SECONDS
        log.warning("%s", message)


@cache
def _install_guards() -> None:
    llvm()  # A fork takes the latest lock first, and must not hold LLVM's while a busy thread needs it.
    os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release)
    atexit.register(_busy.acquire, timeout=_EXIT_SECONDS)
    # httpx logs every request, and polls would swamp an application's own lines.
    logging.getLogger("httpx").addFilter(lambda record: record.threadName != THREAD_NAME)
