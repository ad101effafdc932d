"""Requests to the service, with their time limits and retries."""

import ipaddress
import itertools
import json
import math
import os
import random
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import urlsplit

from loopwright import __version__
from loopwright._client.process import waiting
from loopwright_runtime.artifact import MAX_BYTES
from loopwright_runtime.errors import OperatorError, ServiceError

if TYPE_CHECKING:
    import httpx

DEFAULT_URL: Final = "http://127.0.0.1:8470"

_FIRST_PAUSE_SECONDS: Final = 0.25
_LONGEST_PAUSE_SECONDS: Final = 4
_NOT_ACTED_ON: Final = (429, 503)
_MAYBE_ACTED_ON: Final = (502, 504)


class RequestError(ServiceError):
    """`status` is None if no answer came. `problem` is the document that came with a refusal."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0, was_sent: bool = True) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.problem: Mapping[str, Any] = {}
        self.may_have_acted = was_sent and status not in _NOT_ACTED_ON

    @property
    def may_pass(self) -> bool:
        return self.status in (None, *_NOT_ACTED_ON, *_MAYBE_ACTED_ON)


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    content: bytes

    def json(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(self.content), dict):
                return document
        raise ServiceError("the answer is no JSON object; is the URL that of a Loopwright service?")


class Connection:
    """Safe to use from many threads, and after a fork."""

    def __init__(self, url: str, token: str | None, timeout: float, retries: int) -> None:
        self.url = _checked_url(url)
        self.timeout = timeout
        self.is_slow = False
        """Set by whoever gave up waiting for an answer, so that others do not wait in turn. Any answer clears it."""
        self._retries = retries
        self._headers = {"User-Agent": f"loopwright/{__version__}", "Accept-Encoding": "identity"}
        if token := (token or "").lstrip("\ufeff").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise ValueError("the token holds spaces or odd characters; give it as `loopwright token` printed it")
            self._headers["Authorization"] = f"Bearer {token}"
        self._by_process: dict[int, httpx.Client] = {}

    def open(self) -> "httpx.Client":
        """A child must not share its parent's sockets."""
        import encodings.idna  # noqa: F401  # The first connection would import it while `waiting`.

        import httpx

        if (client := self._by_process.get(os.getpid())) is None:
            try:
                # Plain HTTP has no use for certificates, which take a tenth of a warm start to load.
                certificates = urlsplit(self.url).scheme == "https" and httpx.create_ssl_context()
                # A proxy could not reach this machine's loopback, and would see the token.
                client = httpx.Client(headers=self._headers, verify=certificates, trust_env=not _is_loopback(self.url))
            except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
                # Its text may quote a proxy's password.
                raise ServiceError(
                    f"cannot reach the service at {self.url}: the environment names a proxy or certificates that cannot"
                    f" be used ({type(error).__name__})"
                ) from None
            self._by_process = {os.getpid(): client}
        return client

    def close(self) -> None:
        if client := self._by_process.pop(os.getpid(), None):
            client.close()

    def send(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        seconds: float | None = None,
        retry: bool = True,
        is_repeatable: bool = True,
    ) -> Answer:
        """`seconds` covers all tries. What is not repeatable is sent again only if it surely had no effect."""
        content = None if body is None else json.dumps(_given(body), allow_nan=False).encode()
        headers = {**(headers or {}), **({"Content-Type": "application/json"} if content else {})}
        request = self.open().build_request(
            method, self.url + path, content=content, params=_given(query or {}), headers=headers
        )
        deadline = time.monotonic() + (seconds or self.timeout)
        for tries in itertools.count():
            try:
                return self._try(request, deadline)
            except RequestError as error:
                backoff = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 8), _LONGEST_PAUSE_SECONDS)
                pause = error.retry_after + backoff * random.uniform(0.5, 1)
                is_safe = error.may_pass and (is_repeatable or not error.may_have_acted)
                if not (retry and is_safe and tries < self._retries and time.monotonic() + pause < deadline):
                    raise
            with waiting():
                time.sleep(pause)
        raise AssertionError

    def pages(self, method: str, path: str, fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The items of a list, fetched a page at a time."""
        while True:
            page = (
                self.send(method, path, query=fields) if method == "GET" else self.send(method, path, fields)
            ).json()
            yield from page.get("items", ())
            if page.get("next") is None:
                return
            fields = {**fields, "cursor": page["next"]}

    def _try(self, request: "httpx.Request", deadline: float) -> Answer:
        import httpx

        client, seconds = self.open(), max(deadline - time.monotonic(), 0.001)
        request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()
        try:
            with waiting():
                answer = _read(client.send(request, stream=True), deadline)
        except (httpx.TimeoutException, TimeoutError):
            raise RequestError(f"the service at {self.url} did not answer in time") from None
        except (httpx.RequestError, httpx.StreamError) as error:
            was_sent = not isinstance(error, httpx.ConnectError)
            cause = str(error) or type(error).__name__
            raise RequestError(f"cannot reach the service at {self.url}: {cause}", was_sent=was_sent) from None
        self.is_slow = False
        if answer.status >= 300:
            raise self._refusal(answer)
        return answer

    def _refusal(self, answer: Answer) -> Exception:
        problem = {}
        with suppress(ServiceError):
            problem = answer.json()
        match problem:
            case {"detail": str(detail), "line": int(line), "column": int(column)}:
                return OperatorError(detail.removeprefix(f"line {line}, column {column}: "), line, column)
            case {"detail": str(detail)}:
                message = detail
            case _:
                message = f"the service at {self.url} answered with the status {answer.status}"
        if answer.status == 401 and "Authorization" not in self._headers:
            message += " (set LOOPWRIGHT_TOKEN, or pass token to lw.Client)"
        error = RequestError(message, answer.status, _retry_after(answer.headers.get("Retry-After", "")))
        error.problem = problem
        return error


def _read(response: "httpx.Response", deadline: float) -> Answer:
    """httpx limits each read, and a body may trickle in for ever."""
    content = bytearray()
    try:
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > MAX_BYTES:
                raise ServiceError(f"the service's answer is larger than the limit of {MAX_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise TimeoutError
    finally:
        response.close()
    return Answer(response.status_code, response.headers, bytes(content))


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _retry_after(text: str) -> float:
    """Seconds, or a date."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        seconds = float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
        return max(seconds, 0) if math.isfinite(seconds) else 0
    return 0


def _checked_url(text: str) -> str:
    """It is never quoted, since it may hold a password."""
    url = text.lstrip("\ufeff").strip().rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[^\x00-\x20\x7f@?#]+", url) and parts.port != 0
        if parts.scheme in ("http", "https") and parts.hostname and is_plain:
            return url
    raise ValueError(f"the service's URL must be like {DEFAULT_URL}, with no user, password or query")


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
