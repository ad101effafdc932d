"""Waiting for a database that is down, restarting or full."""

import logging
import math
import time
from collections.abc import Callable
from typing import Final, TypeVar

from loopwright_store import DatabaseUnavailableError

_FIRST_WAIT_SECONDS: Final = 0.25
_LONGEST_WAIT_SECONDS: Final = 4.0
_PARTING_SECONDS: Final = 3.0
_POLL_SECONDS: Final = 0.05

_log: Final = logging.getLogger("loopwright.worker")

Answer = TypeVar("Answer")


class Outages:
    """Each failure is followed by a longer wait. A cause is logged once, however long it lasts."""

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop
        self._wait_seconds = _FIRST_WAIT_SECONDS
        self._cause: str | None = None
        self._gives_up_at = math.inf

    def insist(self, call: Callable[[], Answer]) -> Answer:
        """Call until the database answers. Once the worker has been told to stop, only for a few seconds more."""
        while True:
            try:
                answer = call()
            except DatabaseUnavailableError as error:
                if self._should_stop():
                    self._gives_up_at = min(self._gives_up_at, time.monotonic() + _PARTING_SECONDS)
                if time.monotonic() > self._gives_up_at:
                    raise
                self.wait_after(error)
            else:
                if self._cause is not None:
                    self._cause = None
                    _log.info("the database answers again")
                return answer

    def wait_after(self, error: Exception) -> None:
        if str(error) != self._cause:
            self._cause = str(error)
            _log.warning("%s; trying again until it works", error)
        deadline = time.monotonic() + self._wait_seconds - _FIRST_WAIT_SECONDS
        time.sleep(_FIRST_WAIT_SECONDS)
        while time.monotonic() < deadline and not self._should_stop():
            time.sleep(_POLL_SECONDS)
        self._wait_seconds = min(2 * self._wait_seconds, _LONGEST_WAIT_SECONDS)

    def end(self) -> None:
        """Call this when a whole round has worked: a full disk may still take the small writes that claim a job."""
        self._wait_seconds = _FIRST_WAIT_SECONDS
