"""Keeps web pages from driving the service through a browser on the same machine.

A page on another site gives itself away by its Origin, or by its Host if it pointed its own name at this machine.
"""

import re
from dataclasses import dataclass
from typing import Final

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from loopwright_service import problems

_LOCAL_HOSTS: Final = ("localhost", "127.0.0.1", "::1")
_AUTHORITY: Final = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[^:\[\]]+))(?::[0-9]*)?")


@dataclass(frozen=True, slots=True)
class HostGuard:
    app: ASGIApp
    hosts: tuple[str, ...]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._objection(scope) if scope["type"] == "http" else None
        app = self.app if objection is None else problems.respond(403, objection)
        await app(scope, receive, send)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        authority = headers.get("host", "").lower()
        listening_on = (scope.get("server") or ())[:1]
        ours = {host.lower() for host in (*_LOCAL_HOSTS, *listening_on, *self.hosts)}
        match = _AUTHORITY.fullmatch(authority)
        if match is None or (match["address"] or match["name"]) not in ours:
            return f"the Host {authority!r} is not this service's; reach it as localhost or 127.0.0.1"
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{authority}", f"https://{authority}"):
            return f"the Origin {origin!r} is foreign; only this service's own pages may call it from a browser"
        return None
