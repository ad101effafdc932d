"""Listing the fleet."""

from fastapi import APIRouter

from loopwright_service import answers, views
from loopwright_service.access import Reader
from loopwright_service.routes.state import TheStore

router = APIRouter(prefix="/v1/workers", tags=["workers"])


@router.get("")
def list_workers(_: Reader, store: TheStore) -> answers.Workers:
    """The workers that are sending heartbeats."""
    return answers.Workers(items=[views.worker(worker) for worker in store.workers.all() if worker.alive], next=None)
