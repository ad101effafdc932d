"""The list of jobs, and the parts of a job's page."""

import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Final, get_args

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Path, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import Field

from loopwright_service import answers, limits, sources, views
from loopwright_service.access import Reader, Submitter
from loopwright_service.bodies import JsonRoute
from loopwright_service.dashboard import knobs, nests, progress, roofline, snippets
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import Body, JobFilter
from loopwright_service.routes.state import TheJob, TheStore
from loopwright_service.streams import TheStream
from loopwright_store import Job, JobRequest, Outcome, Store, Trial

_log: Final = logging.getLogger("loopwright.service")

_LOWERING: Final = CapacityLimiter(1)
_Number = Annotated[int, Path(ge=1, lt=1 << 31)]

router = APIRouter(prefix="/jobs", route_class=JsonRoute)


class Extension(Body):
    seconds: float = Field(gt=0, le=limits.BUDGET_SECONDS)


@router.get("", response_class=EventSourceResponse)
async def follow_jobs(
    _: Reader, query: Annotated[JobFilter, Query()], store: TheStore, stream: TheStream
) -> AsyncIterator[ServerSentEvent]:
    async for event in stream.snapshots(("jobs", query.model_dump_json()), partial(_listing, store, query)):
        yield event


@router.get("/{job_id}")
def get_overview(_: Reader, job: TheJob, store: TheStore) -> dict[str, Any]:
    """The job, with its trials as rows of `TrialPoint`. The job's events go on from the last of them."""
    points = store.trials.points(job.id, knobs.VARIANT if job.key.ranged else None)
    return {
        "job": views.whole_job(store, job),
        "docstring": sources.parse(job.source).docstring,
        "points": [point for point in points if point.number <= job.trials],
    }


@router.get("/{job_id}/findings")
def get_findings(_: Reader, job: TheJob, store: TheStore) -> dict[str, Any]:
    """The first trial of each kind of failure, and how much each knob mattered."""
    failures = (outcome for outcome in get_args(Outcome) if outcome in job.failures)
    firsts = (trial for outcome in failures for trial in store.trials.page(job.id, outcome=outcome, limit=1).items)
    stages = [stage.name for stage in sources.specialized(job.source, job.key).pipeline.stages]
    return {
        "examples": {trial.result.outcome: views.trial(trial, job.source) for trial in firsts},
        "knobs": knobs.weigh(store.trials.knobs(job.id, knobs.MOST_TRIALS), stages),
    }


@router.get("/{job_id}/best")
def get_best(_: Reader, job: TheJob, store: TheStore) -> dict[str, Any] | None:
    """All that the page shows of it, in one piece: the page's record of the job may be older or newer."""
    if job.best is None:
        return None
    problem, artifact = sources.specialized(job.source, job.key), job.best.artifact
    history = store.winners.history(job.key)
    winner = next((each for each in history if each.artifact == artifact), None)
    file, steps = snippets.file_name(job.name, artifact), progress.steps(history, job.id, artifact)
    return {
        "artifact": artifact,
        "schedule": sources.in_names_of(job.source, job.best.schedule),
        "winner": winner and winner.id,
        "is_replaced": winner is not None and winner.state == "replaced",
        "found_by": winner and winner.job,
        "trial": steps[-1].trial,
        "steps": steps,
        "file": file,
        "snippet": snippets.usage(problem, file),
        "roofline": roofline.place(store, job.key, problem, job.best.schedule),
    }


@router.get("/{job_id}/nest")
async def get_nest(_: Reader, job: TheJob) -> dict[str, str]:
    if job.best is None:
        raise Refusal(404, "this job has no kernel yet, and so no loop nest")
    return await to_thread.run_sync(nests.describe, job, job.best.schedule, limiter=_LOWERING)


@router.get("/{job_id}/trials/{number}")
def get_trial(_: Reader, job: TheJob, number: _Number, store: TheStore) -> answers.Trial:
    return views.trial(_trial(store, job, number), job.source)


@router.get("/{job_id}/trials/{number}/nest")
async def get_trials_nest(_: Reader, job: TheJob, number: _Number, store: TheStore) -> dict[str, str]:
    trial = await to_thread.run_sync(_trial, store, job, number)
    return await to_thread.run_sync(nests.describe, job, trial.result.schedule, limiter=_LOWERING)


@router.post("/{job_id}/longer")
def tune_longer(caller: Submitter, job: TheJob, body: Extension, store: TheStore) -> answers.Job:
    """A live job gets a larger budget. After one that has ended, a new job goes on from its trials."""
    job = store.jobs.extend(job.id, body.seconds, limits.BUDGET_SECONDS) or job
    if not job.is_live:
        # The same seed would draw the same candidates, and a search that had converged would stop at once.
        search = {name: value for name, value in job.search.items() if name != "seed"} | {"stop_early": False}
        request = JobRequest(
            job.key,
            job.source,
            body.seconds,
            max(job.priority, 0),
            job.ranges,
            store.jobs.inputs(job.id),
            job.name,
            search,
            job.weights,
            caller.id,
        )
        job = store.jobs.submit(request, most_queued=limits.QUEUED_JOBS)
    _log.info("job %s is given %g s more", job.id, body.seconds, extra={"job": job.id, "token": caller.id})
    return views.whole_job(store, job)


def _listing(store: Store, query: JobFilter) -> dict[str, Any]:
    page, fleet = store.jobs.page(**query.model_dump()), Fleet.read(store)
    texts: dict[str, Any] = {"source": True, "weights": True, "best": {"schedule"}}
    return {
        "items": [views.job(job, fleet).model_dump(exclude=texts) for job in page.items],
        "next": views.cursor(page),
        "states": store.census.states(),
    }


def _trial(store: Store, job: Job, number: int) -> Trial:
    for trial in store.trials.page(job.id, cursor=number - 1, limit=1).items:
        if trial.number == number:
            return trial
    cause = f"it has {job.trials}" if number > job.trials else "`loopwright gc` has removed it"
    raise Refusal(404, f"this job has no trial {number}; {cause}")
