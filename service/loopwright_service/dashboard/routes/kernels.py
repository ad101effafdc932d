"""The winners, and one key's history."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent

from loopwright_service import admission, sources, views
from loopwright_service.access import Reader
from loopwright_service.dashboard import snippets
from loopwright_service.problems import Refusal
from loopwright_service.requests import Count, KernelFilter, Name, Paging
from loopwright_service.routes.state import TheStore
from loopwright_service.streams import TheStream
from loopwright_store import Store, Winner

router = APIRouter(prefix="/kernels")


class _Filter(KernelFilter):
    name: Name | None = None
    target: Name | None = None


@router.get("", response_class=EventSourceResponse)
async def follow_winners(
    _: Reader, query: Annotated[_Filter, Query()], store: TheStore, stream: TheStream
) -> AsyncIterator[ServerSentEvent]:
    async for event in stream.snapshots(("kernels", query.model_dump_json()), partial(_listing, store, query)):
        yield event


@router.get("/{winner_id}")
def get_lineage(_: Reader, winner_id: Count, query: Annotated[Paging, Query()], store: TheStore) -> dict[str, Any]:
    """`served` is what this winner's chip gets today, which may be another, or none."""
    winner = store.winners.numbered(winner_id)
    if winner is None:
        raise Refusal(404, f"there is no kernel numbered {winner_id}")
    served = store.winners.get(winner.key)
    history = store.winners.history_page(winner.key, cursor=query.cursor, limit=query.limit)
    source = admission.posted_source(store, winner.key.operator, 404)
    return {
        "key": _winner(store, winner, source),
        "source": source,
        "served": served and _winner(store, served, source),
        "items": [_winner(store, each, source) for each in history.items],
        "next": views.cursor(history),
    }


def _listing(store: Store, query: _Filter) -> dict[str, Any]:
    page = store.winners.page(**query.model_dump())
    operators = {winner.key.operator for winner in page.items}
    names = {each: sources.parse(admission.posted_source(store, each, 404)).name for each in operators}
    items = [
        views.keyed(winner.key)
        | {"name": names[winner.key.operator]}
        | {field: getattr(winner, field) for field in ("id", "artifact", "seconds", "held", "created_at")}
        for winner in page.items
    ]
    return {"items": items, "next": views.cursor(page)}


def _winner(store: Store, winner: Winner, source: str) -> dict[str, Any]:
    revocation = store.revocations.of(winner.artifact) if winner.state == "revoked" else None
    name = sources.parse(source).name
    return views.winner(winner, source).model_dump() | {
        "id": winner.id,
        "name": name,
        "file": snippets.file_name(name, winner.artifact),
        "trial": winner.trial,
        "revocation": revocation and revocation.reason,
    }
