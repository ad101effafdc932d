"""The web pages, and the routes under `/ui` that only they use. Those are no part of the API, and may change."""

from fastapi import APIRouter

from loopwright_service.dashboard.routes import drafts, fleet, jobs, kernels, shell

router = APIRouter(include_in_schema=False)
for _routes in (jobs, kernels, fleet, drafts):
    router.include_router(_routes.router, prefix="/ui")
router.include_router(shell.router)
