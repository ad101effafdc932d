"""Resolving a key to its best kernel."""

from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool

from loopwright_service import admission, answers, limits, views
from loopwright_service.bodies import JsonRoute
from loopwright_service.fleet import Fleet
from loopwright_service.requests import WantedKernel
from loopwright_service.routes.state import TheStore, TheWaitingRoom
from loopwright_store import Job, JobRequest, Key, Store

router = APIRouter(prefix="/v1/kernels", tags=["kernels"], route_class=JsonRoute)


@router.post(
    "/resolve",
    response_model=answers.Kernel,
    responses={202: {"model": answers.Miss, "description": "There is no kernel yet."}},
)
async def resolve_kernel(body: WantedKernel, store: TheStore, room: TheWaitingRoom) -> answers.Kernel | Response:
    """The best known kernel. A miss queues one job, however many ask, and may wait for its first kernel."""
    found = await run_in_threadpool(_find_or_queue, store, body)
    if isinstance(found, answers.Kernel):
        return found
    job, request = found
    if body.wait_seconds:
        await room.wait(job.id, body.wait_seconds)
    return await run_in_threadpool(_outcome, store, job, request)


def _find_or_queue(store: Store, body: WantedKernel) -> answers.Kernel | tuple[Job, JobRequest]:
    fleet = Fleet.read(store)
    order = admission.read(store, fleet, body)
    if kernel := _find(store, fleet, order.request.key, order.request.source):
        return kernel
    request = admission.admit(store, order)
    job = store.jobs.ensure(request, limits.RETRY_SECONDS)
    admission.warn_if_stranded(job, fleet)
    return job, request


def _outcome(store: Store, job: Job, request: JobRequest) -> answers.Kernel | Response:
    fleet = Fleet.read(store)
    job = store.jobs.get(job.id) or job  # A worker may have settled its key meanwhile.
    if kernel := _find(store, fleet, replace(job.key, chip=request.key.chip), request.source):
        return kernel
    return JSONResponse(views.miss(job, fleet).model_dump(), 202, {"Location": f"/v1/jobs/{job.id}"})


def _find(store: Store, fleet: Fleet, key: Key, source: str) -> answers.Kernel | None:
    winner = fleet.choose(key, store.winners.matching(key))
    return None if winner is None else views.kernel(winner, source, fleet.is_exact(key, winner))
