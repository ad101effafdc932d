"""Submitting, following and cancelling jobs."""

import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from loopwright_service import admission, answers, limits, reading, views
from loopwright_service.access import Reader, Submitter
from loopwright_service.bodies import JsonRoute
from loopwright_service.events import JobEvents
from loopwright_service.fleet import Fleet
from loopwright_service.requests import JobFilter, NewJob, TrialFilter
from loopwright_service.routes.state import TheJob, TheStore
from loopwright_service.streams import TheStream

_log: Final = logging.getLogger("loopwright.service")

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], route_class=JsonRoute)


_IdempotencyKey = Annotated[
    str | None,
    Header(
        pattern="^[ -~]{1,255}$", description="Sent again with the same body, it gives the same job, even if ended."
    ),
]


@router.post("", status_code=202)
@reading.in_lanes
def submit_job(
    caller: Submitter, body: NewJob, store: TheStore, response: Response, idempotency_key: _IdempotencyKey = None
) -> answers.Job:
    """Queue a job, or share the live one that has the same key, ranges, inputs and search."""
    fleet = Fleet.read(store)
    request = replace(admission.admit(store, admission.read(store, fleet, body)), owner=caller.id)
    job = store.jobs.submit(request, idempotency_key=idempotency_key, most_queued=limits.QUEUED_JOBS)
    _log.info("job %s is submitted for %s", job.id, job.name, extra={"job": job.id, "token": caller.id})
    admission.warn_if_stranded(job, fleet)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return views.signed(store, [views.job(job, fleet, request.source)])[0]


@router.get("")
def list_jobs(_: Reader, query: Annotated[JobFilter, Query()], store: TheStore) -> answers.Jobs:
    """Newest first."""
    page, fleet = store.jobs.page(**query.model_dump()), Fleet.read(store)
    items = views.signed(store, [views.job(job, fleet) for job in page.items])
    return answers.Jobs(items=items, next=views.cursor(page))


@router.get("/{job_id}")
def get_job(_: Reader, job: TheJob, store: TheStore) -> answers.Job:
    return views.whole_job(store, job)


@router.get("/{job_id}/trials")
def list_trials(_: Reader, job: TheJob, query: Annotated[TrialFilter, Query()], store: TheStore) -> answers.Trials:
    """In the order in which they ended."""
    page = store.trials.page(job.id, outcome=query.outcome, cursor=query.cursor, limit=query.limit)
    return answers.Trials(items=[views.trial(trial, job.source) for trial in page.items], next=views.cursor(page))


def _events(_: Reader, job: TheJob, store: TheStore, stream: TheStream) -> JobEvents:
    return JobEvents(store, job, stream)


@router.get(
    "/{job_id}/events",
    response_class=EventSourceResponse,
    responses={204: {"description": "The job has ended, and the caller has had its last event."}},
)
async def follow_job(events: Annotated[JobEvents, Depends(_events)]) -> AsyncIterator[ServerSentEvent]:
    """A `trial` event for each trial, in order, and a `job` event whenever the job has changed, until it has ended."""
    async for event in events:
        yield event


@router.post("/{job_id}/cancel")
def cancel_job(caller: Submitter, job: TheJob, store: TheStore) -> answers.Job:
    """Stop a job, and keep its best kernel so far. A job that has ended stays as it is."""
    job = store.jobs.cancel(job.id) or job
    _log.info("job %s is asked to stop", job.id, extra={"job": job.id, "token": caller.id})
    return views.whole_job(store, job)
