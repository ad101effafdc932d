"""One key's winner, as the service last named it."""

import threading
import time
from contextlib import suppress
from typing import Any, Final

from loopwright._client.connection import RequestError
from loopwright._client.process import busy, start_thread, waiting, warn
from loopwright._client.request import Body, Request
from loopwright._client.supply import Pin, Supply
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError, Error, ServiceError, TuningError
from loopwright_runtime.kernel import load

ASK_SECONDS: Final = 60
"""Between two polls that may queue a job. The others only look."""

_POLL_TIMEOUT_SECONDS: Final = 10
_LONGEST_WAIT_SECONDS: Final = 20
_PAUSE_SECONDS: Final = 0.25
_MAY_NOT_QUEUE: Final = (403, 422, 429)


class Feed:
    """Threads may poll at once: the answer to the latest question stands."""

    def __init__(self, supply: Supply, request: Request, job: Body, *, is_exact: bool = True) -> None:
        """`job` holds the fields of the job that a miss queues. Unless it `is_exact`, a covering range will do."""
        self.request = request
        self.artifact: Artifact | None = None
        """Checked, and known to run on this machine."""
        self.pin: Pin | None = None
        self.stand_in: str | None = None
        """The hash of what runs while there is no winner. A local build may equal a winner that was revoked."""
        self.revoked: set[str] = set()
        self._supply = supply
        self._job = job
        self._is_exact = is_exact
        self._subject = "winner", request.target.chip, request.key.to_json()
        self._obstacle: Error | None = None
        """Why no kernel is on its way."""
        self._ask_at = self._asked_at = 0.0

    def recall(self) -> None:
        """Take the winner that the cache remembers."""
        try:
            pin = Pin.from_json(self._supply.cache.note(self._subject))
            if artifact := self._supply.stored(pin, self.request.key):
                self.artifact, self.pin = _runnable(artifact), pin
        except ValueError:
            pass
        except ArtifactError as error:
            warn(f"ignoring the cached kernel for {self.request}: {error}")

    def insist(self) -> None:
        """Have these very sizes tuned, from the next poll on."""
        if not self._is_exact:
            self._is_exact, self._ask_at = True, 0

    def poll(self, wait_seconds: float = 0, *, retry: bool = False) -> None:
        """A kernel is given up only for a sound winner, or if it is revoked: the service may have lost its database."""
        with busy():
            asked_at, artifact, known = time.monotonic(), self.artifact, self.pin
        if (pin := self._resolve(wait_seconds, retry)) is None:
            self._drop_if_revoked(asked_at)
            return
        try:
            if pin != known:
                artifact = _runnable(self._supply.get(pin, self.request.key, retry=retry))
        except ArtifactError:
            self._drop_if_revoked(asked_at)
            raise
        self._settle(asked_at, artifact, pin)

    def wait(self, seconds: float) -> Pin:
        """Poll until there is a winner, or raise why there is none."""
        deadline = time.monotonic() + seconds
        self._ask_at = 0
        while True:
            self.poll(min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT_SECONDS), retry=True)
            if self.pin:
                return self.pin
            if isinstance(self._obstacle, TuningError) or time.monotonic() + _PAUSE_SECONDS > deadline:
                raise self._obstacle or ServiceError(f"the service found no kernel for {self.request} in {seconds:g} s")
            with waiting():
                time.sleep(_PAUSE_SECONDS)

    def glance(self, seconds: float, wait_seconds: float = 0) -> None:
        """Poll or wait, but go on `seconds` later whatever happens: no limit on a socket covers a slow name server."""

        def look() -> None:
            with busy():
                try:
                    if wait_seconds:
                        self.wait(wait_seconds)
                    else:
                        self.poll()
                except Error as error:
                    self.warn_of(error)

        connection = self._supply.connection
        if wait_seconds or not connection.is_slow:
            with suppress(ServiceError):  # The look will warn of it.
                connection.open()  # Importing httpx is no part of the wait.
            thread = start_thread(look)
            thread.join(min(wait_seconds + seconds, threading.TIMEOUT_MAX))
            connection.is_slow = thread.is_alive()

    def warn_of(self, error: Error) -> None:
        is_outage = isinstance(error, RequestError) and error.may_pass
        warn(f"{error}; kernels stay as they are" if is_outage else f"cannot upgrade {self.request}: {error}")

    def _drop_if_revoked(self, asked_at: float) -> None:
        sha256 = pin.artifact if (pin := self.pin) else self.stand_in
        if sha256 and (pin or sha256 not in self.revoked) and self._supply.is_revoked(sha256):
            self.revoked.add(sha256)
            self._ask_at = 0
            self._settle(asked_at, None, None)

    def _settle(self, asked_at: float, artifact: Artifact | None, pin: Pin | None) -> None:
        """Even if nothing has changed, this keeps what runs in the cache, for a restart during an outage."""
        with busy():
            if asked_at >= self._asked_at:
                self._asked_at, self.artifact, self.pin = asked_at, artifact, pin
                if artifact:
                    self._supply.cache.hold_on_to(artifact)
                self._supply.cache.keep_note(self._subject, pin and pin.to_json())

    def _resolve(self, wait_seconds: float, retry: bool) -> Pin | None:
        connection, body = self._supply.connection, self.request.body()

        def send(fields: Body, wait: float) -> dict[str, Any]:
            seconds = wait + (
                connection.timeout if retry and not wait else min(connection.timeout, _POLL_TIMEOUT_SECONDS)
            )
            return connection.send("POST", "/v1/kernels/resolve", body | fields, seconds=seconds, retry=retry).json()

        if time.monotonic() >= self._ask_at:
            pause: float = ASK_SECONDS
            try:
                answer = send(self._job | {"exact_sizes": self._is_exact, "wait_seconds": wait_seconds}, wait_seconds)
            except RequestError as error:
                if error.status not in _MAY_NOT_QUEUE:
                    raise
                answer, pause = {"waiting": str(error)}, error.retry_after or pause
            self._ask_at = time.monotonic() + pause
            self._note_obstacle(answer)
            if "artifact" in answer:
                return _pin_in(answer)
        try:
            return _pin_in(send({"queue": False}, 0))
        except RequestError as error:
            if error.status != 404:
                raise
            return None

    def _note_obstacle(self, answer: dict[str, Any]) -> None:
        self._obstacle = None
        if answer.get("state") == "failed":
            self._obstacle = TuningError(
                f"the job {answer.get('job')} for {self.request} failed: {answer.get('error')}"
            )
        elif answer.get("waiting"):
            self._obstacle = ServiceError(f"the service is not tuning {self.request}: {answer['waiting']}")
        if self._obstacle:
            warn(str(self._obstacle))


def _pin_in(answer: dict[str, Any]) -> Pin:
    try:
        return Pin.from_json(answer)
    except ValueError as error:
        raise ServiceError(f"the service's answer is malformed: {error}") from None


def _runnable(artifact: Artifact) -> Artifact:
    load(artifact)
    return artifact
