"""What a background thread owes the process that it lives in: safe forks, a clean exit, and a quiet log."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Final

THREAD_NAME: Final = "loopwright-client"

_EXIT_SECONDS: Final = 10
_QUIET_SECONDS: Final = 300
_MOST_WARNINGS: Final = 1024

log: Final = logging.getLogger("loopwright.client")

_importing: Final = threading.RLock()
_in_native_code = threading.RLock()
_warned: Final[dict[str, float]] = {}


def importing() -> AbstractContextManager[object]:
    """A fork waits for this. Its child would wait for ever for a module that another thread had half imported."""
    return _importing


def in_native_code() -> AbstractContextManager[object]:
    """Our threads finish this before the exit, and begin none after: LLVM and a GPU's driver then free their state."""
    return _in_native_code if threading.current_thread().name == THREAD_NAME else nullcontext()


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """The process does not wait for it at exit, where it may be waiting for a service that hangs."""
    thread = threading.Thread(target=work, name=THREAD_NAME, daemon=True)
    thread.start()
    return thread


def warn(message: str) -> None:
    """Polling meets the same trouble again and again."""
    now = time.monotonic()
    if now >= _warned.get(message, now):
        if len(_warned) >= _MOST_WARNINGS:
            _warned.clear()
        _warned[message] = now + _QUIET_SECONDS
        log.warning("%s", message)


def _after_fork_in_child() -> None:
    global _in_native_code
    _in_native_code = threading.RLock()
    _importing.release()


os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_after_fork_in_child)
atexit.register(lambda: _in_native_code.acquire(timeout=_EXIT_SECONDS))
# httpx logs every request, and polls would swamp an application's own lines.
logging.getLogger("httpx").addFilter(lambda record: record.threadName != THREAD_NAME)
