"""Resolving a key to its best kernel, and looking after a key's winners."""

import logging
from typing import Annotated, Final

from fastapi import APIRouter, Query, Request, Response

from loopwright_runtime.sizes import read_size
from loopwright_service import admission, answers, reading, resolving, views
from loopwright_service.access import Admin, Reader
from loopwright_service.bodies import JsonRoute
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import HistoryPage, KernelFilter, KernelKey, Rollback, WantedKernel
from loopwright_service.routes.state import TheStore
from loopwright_store import Key, Store

_log: Final = logging.getLogger("loopwright.service")

router = APIRouter(prefix="/v1/kernels", tags=["kernels"], route_class=JsonRoute)


@router.post(
    "/resolve",
    response_model=answers.Kernel,
    responses={202: {"model": answers.Miss, "description": "There is no kernel yet."}},
)
async def resolve_kernel(body: WantedKernel, caller: Reader, request: Request) -> Response:
    """A held kernel, or else the one for these very sizes, or else the narrowest range that covers them.

    A miss queues one job, however many ask, and may wait for its first kernel.
    """
    state = request.app.state  # As dependencies, these would cost a tenth of a hit.
    found: answers.Kernel | answers.Miss | resolving.Pending
    found = await state.hits.ask(body) or await resolving.find_or_queue(state.store, body, caller)
    if isinstance(found, resolving.Pending):
        if body.wait_seconds:
            await state.waiting_room.wait(found.job.id, body.wait_seconds)
        found = await resolving.look_again(state.store, found)
    if isinstance(found, answers.Miss):
        return Response(found.model_dump_json(), 202, {"Location": f"/v1/jobs/{found.job}"}, "application/json")
    return Response(found.model_dump_json(), media_type="application/json")


@router.get("")
def list_kernels(query: Annotated[KernelFilter, Query()], _: Reader, store: TheStore) -> answers.Winners:
    """The present winner of each key and chip, latest first. Each schedule is in the names of its posted operator."""
    page = store.winners.page(operator=query.operator, held=query.held, cursor=query.cursor, limit=query.limit)
    items = [views.winner(each, admission.posted_source(store, each.key.operator, 404)) for each in page.items]
    return answers.Winners(items=items, next=views.cursor(page))


@router.post("/history")
@reading.in_lanes
def list_history(body: HistoryPage, _: Reader, store: TheStore) -> answers.Winners:
    """Every winner that this very key has had, on any chip, latest first."""
    source, key = admission.identify_soundly(store, body)
    page = store.winners.history_page(Fleet.read(store).place(key), cursor=body.position, limit=body.limit)
    return answers.Winners(items=[views.winner(each, source) for each in page.items], next=views.cursor(page))


@router.post("/rollback")
@reading.in_lanes
def roll_back(body: Rollback, caller: Admin, store: TheStore) -> answers.Winner:
    """Serve an earlier winner of this very key on every chip, and hold it there until it is released."""
    source, key = _stored_key(store, body)
    winner = store.holds.roll_back(key, body.artifact)
    if winner is None:
        if body.artifact is None:
            raise Refusal(409, "this key has no earlier winner to go back to; its history lists those that it has had")
        if revocation := store.revocations.of(body.artifact):
            raise Refusal(410, str(revocation))
        raise Refusal(
            404, f"the artifact {body.artifact} has never won for this key; its history lists those that have"
        )
    _log.info("artifact %s is held", winner.artifact, extra={"token": caller.id})
    return views.winner(winner, source)


@router.post("/release")
@reading.in_lanes
def release_hold(body: KernelKey, caller: Admin, store: TheStore) -> answers.Winner:
    """Let jobs challenge the held winner, which is served until one beats it. Without a hold, nothing changes."""
    source, key = _stored_key(store, body)
    if released := store.holds.release(key):
        _log.info("artifact %s is released", released.artifact, extra={"token": caller.id})
    winner = released or store.winners.get(key)
    if winner is None:
        raise Refusal(404, "this key has no winner, and so no hold")
    return views.winner(winner, source)


def _stored_key(store: Store, body: KernelKey) -> tuple[str, Key]:
    """The key as a resolve would settle it, with the chip whose winner that would serve."""
    source, asked = admission.identify_soundly(store, body)
    fleet = Fleet.read(store)
    key = fleet.place(asked)
    if winner := fleet.choose(key, store.winners.matching(key) or store.winners.history(key)):
        return source, winner.key
    detail = "this key has never had a winner"
    if wider := fleet.choose(key, store.winners.covering(key)):
        sizes = ", ".join(f"{name}={read_size(size)}" for name, size in wider.key.sizes.items())
        detail += f" of its own; it is served by the kernel for {sizes}, so give those sizes"
    raise Refusal(404, detail)
