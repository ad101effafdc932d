"""Looking at the database again and again for those who follow something, once for all of them."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

from starlette.concurrency import run_in_threadpool

Reading = TypeVar("Reading")

_PAUSE_SECONDS: Final = 0.4
_PAUSE_FACTOR: Final = 10
"""A slow query is repeated less often: a worker may be timing kernels on these same cores."""


@dataclass(slots=True)
class _Poll:
    task: asyncio.Task[None]
    waiting: list[asyncio.Future[Any]] = field(default_factory=list)


class Polls:
    """Whoever waits here holds no thread and no connection. A topic is polled for as long as anyone comes back."""

    def __init__(self) -> None:
        self._polls: dict[Hashable, _Poll] = {}

    async def next(self, topic: Hashable, read: Callable[[], Reading]) -> Reading:
        """A reading that starts after this call. All who name a topic share the `read` of the first."""
        loop = asyncio.get_running_loop()
        place = loop, topic
        if place not in self._polls:
            self._polls[place] = _Poll(loop.create_task(self._run(place, read)))
        answer: asyncio.Future[Reading] = loop.create_future()
        self._polls[place].waiting.append(answer)
        return await answer

    async def _run(self, place: Hashable, read: Callable[[], object]) -> None:
        poll, clock = self._polls[place], asyncio.get_running_loop().time
        try:
            while poll.waiting:
                answers, poll.waiting, started = poll.waiting, [], clock()
                try:
                    reading = await run_in_threadpool(read)
                except Exception as error:
                    for answer in answers:
                        if not answer.cancelled():
                            answer.set_exception(error)
                else:
                    for answer in answers:
                        if not answer.cancelled():
                            answer.set_result(reading)
                await asyncio.sleep(min(max(_PAUSE_SECONDS, _PAUSE_FACTOR * (clock() - started)), 1.0))
        finally:
            del self._polls[place]
