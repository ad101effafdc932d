"""The workers and their queues."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import APIRouter
from fastapi.sse import EventSourceResponse, ServerSentEvent

from loopwright_service import views
from loopwright_service.access import Reader
from loopwright_service.routes.state import TheStore
from loopwright_service.streams import TheStream
from loopwright_store import Store, Worker

router = APIRouter()


@router.get("/fleet", response_class=EventSourceResponse)
async def follow_fleet(_: Reader, store: TheStore, stream: TheStream) -> AsyncIterator[ServerSentEvent]:
    async for event in stream.snapshots("fleet", partial(_fleet, store)):
        yield event


def _fleet(store: Store) -> dict[str, Any]:
    workers, backlogs = store.workers.all(), store.census.backlogs()
    queues = []
    for target in sorted({*backlogs, *(worker.hardware.isa for worker in workers)}):
        able = [each for each in workers if each.alive and target in (each.hardware.isa, each.hardware.family)]
        backlog = backlogs.get(target)
        queues.append(
            {
                "target": target,
                "queued": backlog.jobs if backlog else 0,
                "oldest_seconds": round(backlog.oldest_seconds) if backlog else None,
                "workers": len(able),
                "busy": sum(worker.job is not None for worker in able),
            }
        )
    living_first = sorted(workers, key=lambda worker: not worker.alive)
    return {"queues": queues, "workers": [_worker(store, worker) for worker in living_first]}


def _worker(store: Store, worker: Worker) -> dict[str, Any]:
    job = store.jobs.get(worker.job) if worker.job else None
    return views.worker(worker).model_dump() | {
        "alive": worker.alive,
        "silent_seconds": max(int((datetime.now(UTC) - worker.heartbeat_at).total_seconds()), 0),
        "job": job and {"id": job.id, "name": job.name, **views.keyed(job.key)},
    }
