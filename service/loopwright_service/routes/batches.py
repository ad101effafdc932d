"""Submitting many jobs in one request."""

import logging
from dataclasses import replace
from typing import Any, Final

from anyio import to_thread
from fastapi import APIRouter
from pydantic import BaseModel, Field

from loopwright_runtime.errors import OperatorError
from loopwright_service import admission, answers, limits, reading, sources, views
from loopwright_service.access import Submitter
from loopwright_service.bodies import JsonRoute
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import Body, Name, NewJob, Source
from loopwright_service.routes.state import TheStore
from loopwright_store import JobRequest, Store

MOST_JOBS: Final = 250
"""They are queued in one transaction, which other writers wait for."""

_log: Final = logging.getLogger("loopwright.service")

router = APIRouter(prefix="/v1/batches", tags=["jobs"], route_class=JsonRoute)


class NewBatch(Body):
    jobs: list[NewJob] = Field(min_length=1, max_length=MOST_JOBS)
    sources: dict[Name, Source] = Field({}, description="Texts, under names that a job's `operator` may give.")
    again: bool = Field(False, description="Queue a job even if an equal one has succeeded.")


class Batch(BaseModel):
    items: list[answers.Job] = Field(description="In the order of the request's.")
    queued: int = Field(description="How many of them are new.")


@router.post("", status_code=202)
async def submit_batch(caller: Submitter, body: NewBatch, store: TheStore) -> Batch:
    """Queue all these jobs or none. An equal job that is live, or succeeded with as large a budget, stands in for one.

    A 422 for jobs that cannot be tuned lists each in `faults`, with its `index`, `detail`, `line` and `column`.
    """
    fleet = await to_thread.run_sync(Fleet.read, store)
    requests, faults = [], list[dict[str, Any]]()
    for index, job in enumerate(body.jobs):
        if job.operator in body.sources:
            job = job.model_copy(update={"source": body.sources[job.operator], "operator": None})
        try:
            requests.append(replace(await _checked(store, fleet, job), owner=caller.id))
        except OperatorError as error:
            faults.append({"index": index, "detail": error.cause, "line": error.line, "column": error.column})
        except Refusal as refusal:
            faults.append({"index": index, "detail": refusal.detail, "line": None, "column": None})
    if faults:
        first = f"jobs.{faults[0]['index']}: {faults[0]['detail']}"
        raise Refusal(422, f"{len(faults)} of the jobs cannot be tuned, so none is queued; {first}", faults=faults)
    batch = await to_thread.run_sync(_queue, store, fleet, requests, body.again)
    _log.info("%d of %d jobs in a batch are new", batch.queued, len(batch.items), extra={"token": caller.id})
    return batch


@reading.in_lanes
def _checked(store: Store, fleet: Fleet, job: NewJob) -> JobRequest:
    """Each job takes its own turn in the lanes, so that a batch holds up nobody."""
    order = admission.read(store, fleet, job)
    with reading.limited():
        limits.check_job(order.problem)
    return order.request


def _queue(store: Store, fleet: Fleet, requests: list[JobRequest], again: bool) -> Batch:
    for source in dict.fromkeys(request.source for request in requests):
        store.operators.add(sources.stored(source))
    jobs, queued = store.batches.submit(requests, again=again, most_queued=limits.QUEUED_JOBS)
    for job in {fleet.obstacle(job): job for job in jobs}.values():
        admission.warn_if_stranded(job, fleet)
    items = [views.job(job, fleet, request.source) for job, request in zip(jobs, requests, strict=True)]
    return Batch(items=views.signed(store, items), queued=queued)
