"""Probes and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from loopwright_service import answers
from loopwright_service.access import Reader
from loopwright_service.routes.state import TheStore

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def check_alive() -> answers.Health:
    """The process answers."""
    return answers.Health(status="ok")


@router.get("/readyz")
def check_ready(store: TheStore) -> answers.Health:
    """The database answers too, and has this release's schema. Otherwise 503."""
    store.check()
    return answers.Health(status="ok")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(_: Reader, request: Request) -> Response:
    """For Prometheus: this process's requests, and the fleet's queues, workers and jobs."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
