"""The application, put together."""

from collections.abc import Callable, Iterable
from importlib.metadata import version

from fastapi import FastAPI

from loopwright_service import problems
from loopwright_service.guard import HostGuard
from loopwright_service.routes import artifacts, health, jobs, kernels, operators, workers
from loopwright_service.waiting import WaitingRoom
from loopwright_store import Store


def create_app(store: Store, *, hosts: Iterable[str] = (), is_stopping: Callable[[], bool] = lambda: False) -> FastAPI:
    """The service on an open store, which the caller closes.

    It answers to `localhost`, to loopback addresses, to the address that it listens on, and to the names in `hosts`.
    Once `is_stopping` is true, waiting requests answer at once, so that a shutdown need not cut them off.
    """
    app = FastAPI(
        title="Loopwright",
        summary="Post a tensor operator, get back a fast, verified kernel.",
        version=version("loopwright"),
        # Both pages would load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        responses=problems.RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store = store
    app.state.waiting_room = WaitingRoom(store, is_stopping)
    app.add_middleware(HostGuard, hosts=tuple(hosts))
    problems.install(app)
    for routes in (operators, jobs, kernels, artifacts, workers, health):
        app.include_router(routes.router)
    return app
