"""What all streams of server-sent events share: when they look, and when they end."""

import hashlib
import logging
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Final, TypeVar

from fastapi import Depends, Header, Request
from fastapi.sse import ServerSentEvent
from pydantic_core import to_json

from loopwright_store import DatabaseError

Reading = TypeVar("Reading")

_log: Final = logging.getLogger("loopwright.service")


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True, slots=True)
class Stream:
    request: Request
    last_id: str

    async def readings(self, topic: Hashable, read: Callable[[], Reading]) -> AsyncIterator[Reading]:
        """Until the service stops, the caller is no longer let in, or the database fails.

        The status has been sent by then. A caller learns the cause from the answer to its next request.
        """
        state = self.request.app.state
        try:
            while True:
                reading = await state.polls.next(topic, read)
                if not await self.request.scope["is_still_admitted"]():
                    return
                yield reading
                if state.is_stopping():
                    return
        except DatabaseError as error:
            _log.error("%s", error)

    async def snapshots(self, topic: Hashable, read: Callable[[], object]) -> AsyncIterator[ServerSentEvent]:
        """The whole of what `read` gives, whenever that differs from what the caller has."""
        last_id = self.last_id
        async for text in self.readings(topic, lambda: to_json(read()).decode()):
            if (event_id := fingerprint(text)) != last_id:
                yield ServerSentEvent(event="snapshot", id=event_id, raw_data=text)
                last_id = event_id


async def _stream(
    request: Request,
    last_event_id: Annotated[str, Header(description="The `id` of the last event that arrived before a break.")] = "",
) -> Stream:
    return Stream(request, last_event_id.strip())


TheStream = Annotated[Stream, Depends(_stream)]
