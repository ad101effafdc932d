"""What the application hands to its routes."""

from typing import Annotated, cast

from fastapi import Depends, Request

from loopwright_service.problems import Refusal
from loopwright_store import Job, Store


async def _store(request: Request) -> Store:
    return cast(Store, request.app.state.store)


TheStore = Annotated[Store, Depends(_store)]


def _job(job_id: str, store: TheStore) -> Job:
    job = store.jobs.get(job_id)
    if job is None:
        raise Refusal(404, f"there is no job {job_id!r}; GET /v1/jobs lists the jobs")
    return job


TheJob = Annotated[Job, Depends(_job)]
"""Name it after the caller, whose scope is then checked first."""
