"""Probes, and the front page."""

from fastapi import APIRouter, Request

from loopwright_service import answers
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


@router.get("/", include_in_schema=False)
async def front_page(request: Request) -> dict[str, str]:
    return {"name": request.app.title, "version": request.app.version, "schema": request.app.openapi_url}
