"""A job's events. An id is the number of the last trial sent, and after a `job` event that event's fingerprint too.

So an id is all the state of a stream, and any API process can go on from it.
"""

import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Final

from fastapi.sse import ServerSentEvent
from starlette.concurrency import run_in_threadpool

from loopwright_service import views
from loopwright_service.problems import NothingLeftError, Refusal
from loopwright_service.streams import Stream, fingerprint
from loopwright_store import DatabaseError, Job, Store

_ID: Final = re.compile(r"([0-9]{1,18})(-[0-9a-f]{12})?")
_PAGE_TRIALS: Final = 200


@dataclass(frozen=True, slots=True)
class _Reading:
    """`recent` holds the events of the trials that follow the one numbered `after`."""

    job: Job
    event: ServerSentEvent
    after: int
    recent: Sequence[ServerSentEvent]


class _Reader:
    """It reads each new trial once, for all the listeners who have kept up."""

    def __init__(self, store: Store, job: Job) -> None:
        self._store = store
        self._job = job

    def __call__(self) -> _Reading:
        job = self._store.jobs.get(self._job.id) or self._job
        after, self._job = max(self._job.trials, job.trials - _PAGE_TRIALS), job
        return _Reading(job, _job_event(self._store, job), after, _trial_events(self._store, job, after))


class JobEvents:
    """Making one refuses a bad id, while a status can still be sent."""

    def __init__(self, store: Store, job: Job, stream: Stream) -> None:
        self._store, self._job, self._stream = store, job, stream
        self._last_id = stream.last_id or "0"
        found = _ID.fullmatch(self._last_id)
        if found is None or int(found[1]) > job.trials:
            advice = "send the id of an event of this job, or leave it out to start from the first"
            raise Refusal(422, f"Last-Event-ID: {self._last_id!r} is unknown; {advice}")
        self._sent = int(found[1])
        if not job.is_live and _job_event(store, job).id == self._last_id:
            raise NothingLeftError

    async def __aiter__(self) -> AsyncIterator[ServerSentEvent]:
        async for reading in self._stream.readings(("job", self._job.id), _Reader(self._store, self._job)):
            while self._sent < reading.job.trials:
                events = reading.recent
                if self._sent != reading.after:
                    try:
                        events = await run_in_threadpool(_trial_events, self._store, reading.job, self._sent)
                    except DatabaseError:
                        return
                for event in events:
                    yield event
                # `gc` may have removed the trials of an old job.
                self._sent = int(events[-1].id or 0) if events else reading.job.trials
            if reading.event.id != self._last_id:
                yield reading.event
                self._last_id = reading.event.id or ""
            if not reading.job.is_live:
                return


def _job_event(store: Store, job: Job) -> ServerSentEvent:
    text = views.whole_job(store, job).model_dump_json()
    return ServerSentEvent(event="job", id=f"{job.trials}-{fingerprint(text)}", raw_data=text)


def _trial_events(store: Store, job: Job, after: int) -> list[ServerSentEvent]:
    """A page of them, and none that is newer than this record of the job."""
    if after >= job.trials:
        return []
    return [
        ServerSentEvent(event="trial", id=str(trial.number), raw_data=views.trial(trial, job.source).model_dump_json())
        for trial in store.trials.page(job.id, cursor=after, limit=_PAGE_TRIALS).items
        if trial.number <= job.trials
    ]
