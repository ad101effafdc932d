"""Taking artifacts and compiler versions out of service for good."""

import logging
from typing import Annotated, Final

from fastapi import APIRouter, Query

from loopwright_service import answers, views
from loopwright_service.access import Admin, Reader
from loopwright_service.bodies import JsonRoute
from loopwright_service.problems import Refusal
from loopwright_service.requests import NewRevocation, Paging
from loopwright_service.routes.state import TheStore

_log: Final = logging.getLogger("loopwright.service")

router = APIRouter(prefix="/v1/revocations", tags=["revocations"], route_class=JsonRoute)


@router.post("")
def revoke(body: NewRevocation, caller: Admin, store: TheStore) -> answers.Revocation:
    """Where it is the winner, the one before it is served instead. This cannot be undone; repeating it does nothing."""
    if body.compiler_version is not None:
        revocation = store.revocations.revoke_version(body.compiler_version, body.reason)
    elif found := store.revocations.revoke_artifact(body.artifact or "", body.reason):
        revocation = found
    else:
        raise Refusal(404, f"there is no artifact {body.artifact}; give the SHA-256 that a resolve answered with")
    _log.warning("%r is revoked", body.artifact or body.compiler_version, extra={"token": caller.id})
    return views.revocation(revocation)


@router.get("")
def list_revocations(query: Annotated[Paging, Query()], _: Reader, store: TheStore) -> answers.Revocations:
    """Newest first, with the artifacts that workers withdrew for failing a check."""
    page = store.revocations.page(cursor=query.cursor, limit=query.limit)
    return answers.Revocations(items=[views.revocation(each) for each in page.items], next=views.cursor(page))
