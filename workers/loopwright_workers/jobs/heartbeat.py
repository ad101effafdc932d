"""Keeping a lease, on a thread of its own: some steps of a large job outlast a lease, and so can a write."""

import threading
import time
from contextlib import suppress
from typing import Final, Self

from loopwright_store import DatabaseError, Job, JobCancelledError, Lease, LeaseLostError, Store

_BEAT_SECONDS: Final = 0.5

_STUCK_SECONDS: Final = 120.0
"""The beats stop when the job's own thread has not looked in for this long, so that another worker takes over."""


class Heartbeat:
    """It goes on trying while the database is away. The lease stays good until another attempt takes over."""

    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._lease = lease
        self._news: Job | LeaseLostError = lease.job
        self._looked_at = time.monotonic()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def job(self) -> Job:
        """As of the last beat. Raises LeaseLostError, or JobCancelledError."""
        self._looked_at = time.monotonic()
        news = self._news
        if isinstance(news, LeaseLostError):
            raise news
        if news.state == "cancelled":
            raise JobCancelledError(f"job {news.id} was cancelled")
        return news

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(2 * _BEAT_SECONDS)  # It may be waiting for a database that is gone.

    def _beat(self) -> None:
        try:
            while not self._ended.wait(_BEAT_SECONDS):
                if time.monotonic() - self._looked_at < _STUCK_SECONDS:
                    with suppress(DatabaseError):
                        self._news = self._store.queue.heartbeat(self._lease)
        except LeaseLostError as lost:
            self._news = lost
