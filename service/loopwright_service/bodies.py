"""Reading request bodies: after the caller's scope is checked, of bounded size, and with no NaN or lone surrogate."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from loopwright_service import limits
from loopwright_service.access import Needs, caller_of
from loopwright_service.problems import Refusal


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        needs = [each.call for each in self.dependant.dependencies if isinstance(each.call, Needs)]

        async def handle_strictly(request: Request) -> Response:
            for need in needs:  # FastAPI would read the body first.
                await need(request)
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_strictly


class _JsonRequest(Request):
    _content: bytes | None = None

    async def body(self) -> bytes:
        if self._content is None:
            self._check_length(int(self.headers.get("content-length", 0)))
            if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                raise Refusal(415, "send a JSON body, with the header Content-Type: application/json")
            content = bytearray()
            async for chunk in self.stream():
                content += chunk
                self._check_length(len(content))
            self._content = bytes(content).removeprefix(codecs.BOM_UTF8)
        return self._content

    async def json(self) -> Any:
        content = await self.body()
        if sum(map(content.count, b",[{")) > limits.BODY_PUNCTUATION:
            raise Refusal(413, f"the body has more commas and brackets than the limit of {limits.BODY_PUNCTUATION:,}")
        try:
            return from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {error}") from None

    def _check_length(self, length: int) -> None:
        if length > limits.BODY_BYTES:
            raise Refusal(413, f"the body is larger than the limit of {limits.BODY_BYTES >> 20} MiB")
        if length > limits.READER_BODY_BYTES:
            caller_of(self).require("submit", f"a body of over {limits.READER_BODY_BYTES >> 20} MiB")
