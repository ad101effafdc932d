"""What a caller may do. The guard finds out who calls; each route names the scope that it needs."""

from dataclasses import dataclass
from typing import Annotated, Final, cast

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase

from loopwright_service.problems import Refusal
from loopwright_store.tokens import SCOPES, Scope


@dataclass(frozen=True, slots=True)
class Caller:
    id: str | None
    """The token's. None where the service has no tokens."""
    scope: Scope

    def may(self, scope: Scope) -> bool:
        return SCOPES.index(self.scope) >= SCOPES.index(scope)

    def require(self, scope: Scope, action: str = "this") -> None:
        if not self.may(scope):
            raise Refusal(
                403,
                f"{action} needs a token with the scope {scope}, and yours has {self.scope}",
                headers={"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{scope}"'},
            )


LOCAL_USER: Final = Caller(None, "admin")


def caller_of(request: Request) -> Caller:
    return cast(Caller, request.scope["user"])


class Needs(SecurityBase):
    """A dependency that gives the caller, or refuses. Its base puts the token into the schema."""

    model = HTTPBearer(description="From `loopwright token create`. Needed once the database has had a token.")
    scheme_name = "token"

    def __init__(self, scope: Scope) -> None:
        self.scope: Scope = scope

    async def __call__(self, request: Request) -> Caller:
        caller = caller_of(request)
        caller.require(self.scope)
        return caller


Reader = Annotated[Caller, Depends(Needs("read"))]
Submitter = Annotated[Caller, Depends(Needs("submit"))]
Admin = Annotated[Caller, Depends(Needs("admin"))]
