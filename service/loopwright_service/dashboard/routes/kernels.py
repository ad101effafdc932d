"""The winners, and one key's history."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from loopwright_service import admission, sources, views
from loopwright_service.access import Reader
from loopwright_service.problems import Refusal
from loopwright_service.requests import Count, KernelFilter, Name, Paging
from loopwright_service.routes.state import TheStore
from loopwright_store import Store, Winner

router = APIRouter(prefix="/kernels")


class _Filter(KernelFilter):
    name: Name | None = None
    target: Name | None = None


@router.get("")
def list_winners(_: Reader, query: Annotated[_Filter, Query()], store: TheStore) -> dict[str, Any]:
    page = store.winners.page(**query.model_dump())
    return {"items": [_winner(store, winner) for winner in page.items], "next": views.cursor(page)}


@router.get("/{winner_id}")
def get_lineage(_: Reader, winner_id: Count, query: Annotated[Paging, Query()], store: TheStore) -> dict[str, Any]:
    """`served` is what this winner's chip gets today, which may be another, or none."""
    winner = store.winners.numbered(winner_id)
    if winner is None:
        raise Refusal(404, f"there is no kernel numbered {winner_id}")
    served = store.winners.get(winner.key)
    history = store.winners.history_page(winner.key, cursor=query.cursor, limit=query.limit)
    return {
        "key": _winner(store, winner),
        "source": admission.posted_source(store, winner.key.operator, 404),
        "served": served and _winner(store, served),
        "items": [_winner(store, each) for each in history.items],
        "next": views.cursor(history),
    }


def _winner(store: Store, winner: Winner) -> dict[str, Any]:
    source = admission.posted_source(store, winner.key.operator, 404)
    revocation = store.revocations.of(winner.artifact) if winner.state == "revoked" else None
    return views.winner(winner, source).model_dump() | {
        "id": winner.id,
        "name": sources.parse(source).name,
        "trial": winner.trial,
        "revocation": revocation and revocation.reason,
    }
