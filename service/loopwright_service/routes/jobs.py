"""Submitting, following and cancelling jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from loopwright_service import admission, answers, views
from loopwright_service.bodies import JsonRoute
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import JobFilter, NewJob, TrialFilter
from loopwright_service.routes.state import TheStore
from loopwright_store import Job

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], route_class=JsonRoute)


@router.post("", status_code=202)
def submit_job(body: NewJob, store: TheStore, response: Response) -> answers.Job:
    """Queue a job, or share the live one that has the same key, ranges, inputs and search."""
    fleet = Fleet.read(store)
    request = admission.admit(store, admission.read(store, fleet, body))
    job = store.jobs.submit(request)
    admission.warn_if_stranded(job, fleet)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return views.job(job, fleet, request.source)


@router.get("")
def list_jobs(query: Annotated[JobFilter, Query()], store: TheStore) -> answers.Jobs:
    """Newest first."""
    page = store.jobs.page(state=query.state, operator=query.operator, cursor=query.cursor, limit=query.limit)
    fleet = Fleet.read(store)
    return answers.Jobs(items=[views.job(job, fleet) for job in page.items], next=views.cursor(page))


@router.get("/{job_id}")
def get_job(job_id: str, store: TheStore) -> answers.Job:
    return views.job(_found(store.jobs.get(job_id), job_id), Fleet.read(store))


@router.get("/{job_id}/trials")
def list_trials(job_id: str, query: Annotated[TrialFilter, Query()], store: TheStore) -> answers.Trials:
    """In the order in which they ended."""
    job = _found(store.jobs.get(job_id), job_id)
    page = store.trials.page(job.id, outcome=query.outcome, cursor=query.cursor, limit=query.limit)
    return answers.Trials(items=[views.trial(trial, job.source) for trial in page.items], next=views.cursor(page))


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, store: TheStore) -> answers.Job:
    """Stop a job, and keep its best kernel so far. A job that has ended stays as it is."""
    return views.job(_found(store.jobs.cancel(job_id), job_id), Fleet.read(store))


def _found(job: Job | None, job_id: str) -> Job:
    if job is None:
        raise Refusal(404, f"there is no job {job_id!r}; GET {router.prefix} lists the jobs")
    return job
