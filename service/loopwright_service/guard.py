"""The door: every request is let in here as some caller, or refused before any of its body is read.

With tokens, the token decides. Without them, whoever is on this machine may do anything, except a web page: a page on
another site gives itself away by its Origin, or by its Host if it pointed its own name at this machine.
"""

import re
from dataclasses import dataclass
from functools import partial
from typing import Final

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from loopwright_service import problems
from loopwright_service.access import LOCAL_USER, Caller
from loopwright_service.keyring import Keyring
from loopwright_service.problems import Refusal
from loopwright_store import DatabaseError

PROBES: Final = frozenset({"/healthz", "/readyz"})
"""Open to all, since load balancers and container engines send no token. They tell only yes or no."""

_STATIC_FILES: Final = "/static/"
"""Open too, as is the page at `/`. They are the same for everyone, and fetch their data like any other client."""

_LOCAL_HOSTS: Final = ("localhost", "127.0.0.1", "::1")
_AUTHORITY: Final = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[^:\[\]]+))(?::[0-9]*)?")


@dataclass(frozen=True, slots=True)
class Guard:
    app: ASGIApp
    keyring: Keyring
    hosts: tuple[str, ...]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan":
            try:
                scope["user"] = await self._admit(scope)
                scope["is_still_admitted"] = partial(self._would_admit, scope)
            except Refusal as refusal:
                app = problems.refused(refusal)
            except DatabaseError as error:
                app = problems.unavailable(error)
        await app(scope, receive, send)

    async def _admit(self, scope: Scope) -> Caller | None:
        headers = Headers(scope=scope)
        if scope["path"] in (*PROBES, "/") or scope["path"].startswith(_STATIC_FILES):
            # In this order, so that a probe from this machine is answered while the database is down.
            if (objection := self._objection(scope, headers)) and not await self.keyring.is_required():
                raise objection
            return None
        if await self.keyring.is_required():
            return await self._bearer(headers)
        if objection := self._objection(scope, headers):
            raise objection
        return LOCAL_USER

    async def _would_admit(self, scope: Scope) -> bool:
        """For a stream, which may outlast its token, or the time when none was needed."""
        try:
            await self._admit(scope)
        except Refusal:
            return False
        return True

    async def _bearer(self, headers: Headers) -> Caller:
        scheme, _, secret = headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer":
            detail = "send the header `Authorization: Bearer TOKEN`; `loopwright token create` makes a token"
            raise Refusal(401, f"this service needs a token: {detail}", {"WWW-Authenticate": "Bearer"})
        if caller := await self.keyring.find(secret.strip()):
            return caller
        detail = "the token is unknown or has been revoked; `loopwright token create` makes another"
        raise Refusal(401, detail, {"WWW-Authenticate": 'Bearer error="invalid_token"'})

    def _objection(self, scope: Scope, headers: Headers) -> Refusal | None:
        authority = headers.get("host", "").lower()
        listening_on = (scope.get("server") or ())[:1]
        ours = {host.lower() for host in (*_LOCAL_HOSTS, *listening_on, *self.hosts)}
        match = _AUTHORITY.fullmatch(authority)
        if match is None or (match["address"] or match["name"]) not in ours:
            advice = "reach it as localhost or 127.0.0.1, or turn on tokens with `loopwright token create`"
            return Refusal(403, f"the Host {authority!r} is not this service's; {advice}")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{authority}", f"https://{authority}"):
            advice = "only this service's own pages may call it from a browser"
            return Refusal(403, f"the Origin {origin!r} is foreign; {advice}")
        return None
