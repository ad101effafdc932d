"""Every error, as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from http import HTTPMethod, HTTPStatus
from typing import Any, Final

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.routing import Match

from loopwright_runtime.errors import OperatorError
from loopwright_store import DatabaseError, IdempotencyError, QueueFullError, UnknownSchemaError

MEDIA_TYPE: Final = "application/problem+json"

_FAULTS_SHOWN: Final = 10
_DETAIL_CHARACTERS: Final = 2000

_log: Final = logging.getLogger("loopwright.service")


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause, and what would work.")
    line: int | None = Field(None, description="Of a fault in the operator's text, counted from 1.")
    column: int | None = None
    targets: list[str] | None = Field(None, description="The targets to choose from.")
    faults: list[dict[str, Any]] | None = Field(
        None, description="For a batch, each bad job's `index`, `detail`, `line` and `column`."
    )


RESPONSES: Final[dict[int | str, dict[str, Any]]] = {
    status: {"description": description, "content": {MEDIA_TYPE: {"schema": ProblemDocument.model_json_schema()}}}
    for status, description in (("4XX", "The request is at fault."), ("5XX", "The service is at fault."))
}


class Refusal(HTTPException):
    """A request that cannot be met. `members` go into the problem document."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any) -> None:
        super().__init__(status, detail, headers)
        self.members = members


class NothingLeftError(Exception):
    """A stream has no more events. The answer is a 204, which tells a browser to stop connecting again."""


def respond(status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any) -> Response:
    if len(detail) > _DETAIL_CHARACTERS:  # It may quote any part of the request.
        detail = f"{detail[: _DETAIL_CHARACTERS // 2]} ... {detail[-_DETAIL_CHARACTERS // 2 :]}"
    detail = detail.encode(errors="backslashreplace").decode()
    document = ProblemDocument(title=HTTPStatus(status).phrase, status=status, detail=detail, **members)
    return Response(document.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def refused(refusal: Refusal) -> Response:
    return respond(refusal.status_code, refusal.detail, refusal.headers, **refusal.members)


def unavailable(error: DatabaseError) -> Response:
    """The cause names the database's host and user, and the caller may be anyone."""
    _log.error("%s", error)
    cause = "is from a newer release" if isinstance(error, UnknownSchemaError) else "cannot be used at present"
    return respond(503, f"the database {cause}; the service's log has the details", {"Retry-After": "5"})


def install(app: FastAPI) -> None:
    app.exception_handler(Refusal)(_refusal)
    app.exception_handler(NothingLeftError)(_nothing_left)
    app.exception_handler(HTTPException)(_routing_error)
    app.exception_handler(RequestValidationError)(_invalid_request)
    app.exception_handler(OperatorError)(_bad_operator)
    app.exception_handler(QueueFullError)(_queue_full)
    app.exception_handler(IdempotencyError)(_key_reused)
    app.exception_handler(DatabaseError)(_database_error)
    app.exception_handler(Exception)(_bug)


async def _refusal(_: Request, error: Refusal) -> Response:
    return refused(error)


async def _nothing_left(_: Request, __: NothingLeftError) -> Response:
    return Response(status_code=204)


async def _routing_error(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    if error.status_code == HTTPStatus.NOT_FOUND:
        return respond(404, f"there is no route {path}; /openapi.json lists the routes")
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        # Starlette names only the methods of the first route that has this path.
        allowed = ", ".join(method for method in sorted(HTTPMethod) if _has_route(request, method))
        return respond(405, f"{path} takes {allowed}, not {request.method}", {"Allow": allowed})
    return respond(error.status_code, error.detail, error.headers)


def _has_route(request: Request, method: str) -> bool:
    return any(route.matches({**request.scope, "method": method})[0] is Match.FULL for route in request.app.routes)


async def _invalid_request(_: Request, error: RequestValidationError) -> Response:
    faults = error.errors()
    sentences = [_describe(fault) for fault in faults[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        sentences.append(f"and {len(faults) - _FAULTS_SHOWN} more")
    return respond(422, "; ".join(sentences))


def _describe(fault: Mapping[str, Any]) -> str:
    part, *path = fault["loc"]
    place = ".".join(map(str, path)) or part
    if fault["type"] == "extra_forbidden":
        return f"{place}: no such field (/openapi.json lists the fields)"
    if fault["type"] == "value_error":
        return f"{place}: {fault['ctx']['error']}"
    return f"{place}: {fault['msg'][0].lower()}{fault['msg'][1:]}"


async def _bad_operator(_: Request, error: OperatorError) -> Response:
    return respond(422, str(error), line=error.line, column=error.column)


async def _queue_full(_: Request, error: QueueFullError) -> Response:
    return respond(429, str(error), {"Retry-After": "30"})


async def _key_reused(_: Request, error: IdempotencyError) -> Response:
    return respond(422, str(error))


async def _database_error(_: Request, error: DatabaseError) -> Response:
    return unavailable(error)


async def _bug(_: Request, error: Exception) -> Response:
    # Starlette raises the error again after this, and the server logs it.
    return respond(500, f"a bug in Loopwright ({type(error).__name__}); the service's log has the traceback")
