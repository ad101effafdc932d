"""The application, put together."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI

from loopwright_service import dashboard, problems, resolving
from loopwright_service.batching import Batcher
from loopwright_service.guard import Guard
from loopwright_service.keyring import Keyring
from loopwright_service.metrics import Meter, Metrics
from loopwright_service.polling import Polls
from loopwright_service.routes import artifacts, batches, health, jobs, kernels, operators, revocations, workers
from loopwright_service.waiting import WaitingRoom
from loopwright_store import Store


def create_app(
    store: Store,
    *,
    require_tokens: bool = False,
    hosts: Iterable[str] = (),
    is_stopping: Callable[[], bool] = lambda: False,
) -> FastAPI:
    """The service on an open store, which the caller closes.

    It demands tokens once the database has had one, or from the start with `require_tokens`. Until then it answers only
    to `localhost`, to loopback addresses, to the address that it listens on, and to the names in `hosts`.
    Once `is_stopping` is true, waiting requests answer and streams end, so that a shutdown need not cut them off.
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
    app.state.is_stopping = is_stopping
    app.state.keyring = Keyring(store, required=require_tokens)
    app.state.polls = Polls()
    app.state.waiting_room = WaitingRoom(store, is_stopping)
    app.state.hits = Batcher(partial(resolving.find_plain_hits, store))
    app.state.metrics = Metrics(store)
    app.add_middleware(Guard, keyring=app.state.keyring, hosts=tuple(hosts))
    app.add_middleware(Meter, metrics=app.state.metrics)
    problems.install(app)
    # The busiest is tried first.
    for routes in (kernels, operators, jobs, batches, revocations, artifacts, workers, health, dashboard):
        app.include_router(routes.router)
    return app
