"""Waiting for a job's first kernel, with no thread and no database connection held."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from starlette.concurrency import run_in_threadpool

from loopwright_store import Store

_POLL_SECONDS: Final = 0.1


@dataclass(slots=True)
class _Watch:
    task: asyncio.Task[None]
    waiters: int = 0


class WaitingRoom:
    """One task polls for each job, however many wait for it: a worker may be timing kernels on these same cores."""

    def __init__(self, store: Store, is_stopping: Callable[[], bool]) -> None:
        self._store = store
        self._is_stopping = is_stopping
        self._watches: dict[tuple[asyncio.AbstractEventLoop, str], _Watch] = {}

    async def wait(self, job_id: str, seconds: float) -> None:
        """Return once the job's key has a winner, the job has ended, the time is up, or the service is stopping."""
        place = asyncio.get_running_loop(), job_id
        if place not in self._watches:
            self._watches[place] = _Watch(asyncio.create_task(self._poll(job_id)))
        watch = self._watches[place]
        watch.waiters += 1
        try:
            await asyncio.wait([watch.task], timeout=seconds)
            if watch.task.done():
                watch.task.result()
        finally:
            watch.waiters -= 1
            if not watch.waiters:
                del self._watches[place]
                watch.task.cancel()

    async def _poll(self, job_id: str) -> None:
        while not self._is_stopping() and await run_in_threadpool(self._is_pending, job_id):
            await asyncio.sleep(_POLL_SECONDS)

    def _is_pending(self, job_id: str) -> bool:
        job = self._store.jobs.get(job_id)
        return job is not None and job.is_live and self._store.winners.get(job.key) is None
