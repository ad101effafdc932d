"""Submitting, following and cancelling jobs."""

import logging
from dataclasses import replace
from typing import Annotated, Final

from fastapi import APIRouter, Header, Query, Response

from loopwright_service import admission, answers, limits, reading, views
from loopwright_service.access import Reader, Submitter
from loopwright_service.bodies import JsonRoute
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import JobFilter, NewJob, TrialFilter
from loopwright_service.routes.state import TheStore
from loopwright_store import Job, Store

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
    return _signed(store, [views.job(job, fleet, request.source)])[0]


@router.get("")
def list_jobs(_: Reader, query: Annotated[JobFilter, Query()], store: TheStore) -> answers.Jobs:
    """Newest first."""
    page = store.jobs.page(state=query.state, operator=query.operator, cursor=query.cursor, limit=query.limit)
    fleet = Fleet.read(store)
    return answers.Jobs(items=_signed(store, [views.job(job, fleet) for job in page.items]), next=views.cursor(page))


@router.get("/{job_id}")
def get_job(_: Reader, job_id: str, store: TheStore) -> answers.Job:
    return _show(store, _found(store.jobs.get(job_id), job_id))


@router.get("/{job_id}/trials")
def list_trials(_: Reader, job_id: str, query: Annotated[TrialFilter, Query()], store: TheStore) -> answers.Trials:
    """In the order in which they ended."""
    job = _found(store.jobs.get(job_id), job_id)
    page = store.trials.page(job.id, outcome=query.outcome, cursor=query.cursor, limit=query.limit)
    return answers.Trials(items=[views.trial(trial, job.source) for trial in page.items], next=views.cursor(page))


@router.post("/{job_id}/cancel")
def cancel_job(caller: Submitter, job_id: str, store: TheStore) -> answers.Job:
    """Stop a job, and keep its best kernel so far. A job that has ended stays as it is."""
    job = _found(store.jobs.cancel(job_id), job_id)
    _log.info("job %s is asked to stop", job.id, extra={"job": job.id, "token": caller.id})
    return _show(store, job)


def _show(store: Store, job: Job) -> answers.Job:
    return _signed(store, [views.job(job, Fleet.read(store))])[0]


def _signed(store: Store, jobs: list[answers.Job]) -> list[answers.Job]:
    if bests := [job.best for job in jobs if job.best]:
        signatures = store.signatures.of(best.artifact for best in bests)
        for best in bests:
            best.signature = signatures.get(best.artifact)
    return jobs


def _found(job: Job | None, job_id: str) -> Job:
    if job is None:
        raise Refusal(404, f"there is no job {job_id!r}; GET {router.prefix} lists the jobs")
    return job
