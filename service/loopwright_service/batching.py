"""Sharing one trip to a thread and to the database among the requests that arrive during the trip before."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, Generic, TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_MOST_QUESTIONS: Final = 64
_CROWDED_PERIOD_SECONDS: Final = 0.008
"""A trip costs more than a question. Back to back they would take a whole core, and leave none to catch up with."""


@dataclass(slots=True)
class _Line(Generic[Question, Answer]):
    task: asyncio.Task[None]
    waiting: list[tuple[Question, asyncio.Future[Answer]]] = field(default_factory=list)


class Batcher(Generic[Question, Answer]):
    """A lone request loses nothing. While requests overlap, trips are spaced out, and each request gets cheaper.

    A batch starts after all its questions have come, so no answer is older than its question.
    """

    def __init__(self, answer_each: Callable[[Sequence[Question]], Sequence[Answer]]) -> None:
        self._answer_each = answer_each
        self._lines: dict[asyncio.AbstractEventLoop, _Line[Question, Answer]] = {}

    async def ask(self, question: Question) -> Answer:
        loop = asyncio.get_running_loop()
        if loop not in self._lines:
            self._lines[loop] = _Line(loop.create_task(self._serve(loop)))
        answer: asyncio.Future[Answer] = loop.create_future()
        self._lines[loop].waiting.append((question, answer))
        return await answer

    async def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting = self._lines[loop].waiting
        try:
            while batch := waiting[:_MOST_QUESTIONS]:
                del waiting[: len(batch)]
                next_trip = loop.time() + _CROWDED_PERIOD_SECONDS
                try:
                    # The loop's own threads, since slow requests may hold all of the server's.
                    answers = await loop.run_in_executor(None, self._answer_each, [question for question, _ in batch])
                except Exception as error:
                    for _, future in batch:
                        if not future.cancelled():
                            future.set_exception(error)
                else:
                    for (_, future), answer in zip(batch, answers, strict=True):
                        if not future.cancelled():
                            future.set_result(answer)
                if waiting or len(batch) > 1:
                    await asyncio.sleep(next_trip - loop.time())
        finally:
            del self._lines[loop]
