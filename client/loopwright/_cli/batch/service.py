"""A batch's jobs on the service."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from loopwright._cli.batch.rows import FaultsError
from loopwright._cli.batch.venue import Job
from loopwright._cli.remote import blaming_flags, no_such_jobs
from loopwright._client.connection import RequestError
from loopwright._client.key import Key
from loopwright._client.records import job_from
from loopwright._client.settings import open_supply
from loopwright._client.supply import Pin
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError, ServiceError

if TYPE_CHECKING:
    from loopwright._cli.batch.orders import Order

# Within the service's limits on one request.
_MOST_JOBS: Final = 250
_MOST_PUNCTUATION: Final = 19_000
_MOST_IDS: Final = 100

_SECONDS_TO_CHECK_A_JOB: Final = 0.5
_SECONDS_TO_LOOK: Final = 10
_PAUSE_SECONDS: Final = 0.4
_PAUSE_SECONDS_PER_JOB: Final = 0.005
"""Answering takes the service's time, perhaps on the very cores where kernels are being timed."""


class Service:
    """Implements `Venue`."""

    def __init__(self, url: str | None, public_key: str | None = None) -> None:
        with blaming_flags():
            self._supply = open_supply(url, public_key=public_key)
        self.connection = self._supply.connection

    def submit(self, orders: Sequence["Order"], *, again: bool) -> tuple[list[Job], int]:
        """The service checks all jobs of a request before it queues any, so they are checked here only if need be."""
        parts = list(_parts(orders))
        if len(parts) == 1 and not any(order.ranges for order in orders) and (answer := self._try(orders, again)):
            return answer
        from loopwright._cli.batch.checking import faults_in

        if faults := list(faults_in(orders)):
            raise FaultsError(faults)
        jobs, queued = list[Job](), 0
        for part in parts:
            try:
                more, added = self._try(part, again) or self._send(part, again, retry=True)
            except (ServiceError, FaultsError) as error:
                if not jobs:
                    raise
                went_in = f"the first {len(jobs)} of {len(orders)} jobs are in; run this again for the rest"
                raise RequestError(f"{error}; {went_in}", getattr(error, "status", 422)) from None
            jobs, queued = jobs + more, queued + added
        return jobs, queued

    def look(self, ids: Sequence[str], *, retry: bool = False) -> list[Job]:
        found: dict[str, Job] = {}
        for start in range(0, len(ids), _MOST_IDS):
            query = {"id": list(ids[start : start + _MOST_IDS]), "limit": _MOST_IDS}
            answer = self.connection.send("GET", "/v1/jobs", query=query, seconds=_SECONDS_TO_LOOK, retry=retry)
            found |= {job["id"]: job for job in jobs_in(answer.json())}
        if missing := [each for each in ids if each not in found]:
            raise no_such_jobs(missing)
        return [found[each] for each in ids]

    def advance(self, live: Sequence[Job], deadline: float, show: Callable[[list[Job]], None]) -> None:
        pause = _PAUSE_SECONDS + _PAUSE_SECONDS_PER_JOB * len(live)
        time.sleep(max(min(pause, deadline - time.monotonic()), 0))

    def kernel(self, job: Job) -> tuple[Artifact, Pin, float]:
        key = Key.from_json(job)
        try:
            answer = self.connection.send(
                "POST", "/v1/kernels/resolve", key.to_json() | {"chip": job["chip"], "queue": False}
            ).json()
        except RequestError as error:
            if error.status != 404:
                raise
            raise ArtifactError("its kernel has been revoked; run this again to tune another") from None
        pin = Pin.from_json(answer)
        return self._supply.get(pin, key), pin, answer["seconds"]

    def _try(self, orders: Sequence["Order"], again: bool) -> tuple[list[Job], int] | None:
        """None if the service is away."""
        try:
            return self._send(orders, again, retry=False)
        except RequestError as error:
            if not error.may_pass:
                raise
            return None

    def _send(self, orders: Sequence["Order"], again: bool, *, retry: bool) -> tuple[list[Job], int]:
        """This is safe to repeat, since the service shares equal jobs."""
        names = {source: str(number) for number, source in enumerate({order.operator.source for order in orders})}
        body = {
            "sources": {name: source for source, name in names.items()},
            "jobs": [{"operator": names[order.operator.source], **order.to_json()} for order in orders],
            "again": again,
        }
        seconds = self.connection.timeout + _SECONDS_TO_CHECK_A_JOB * len(orders)
        try:
            answer = self.connection.send("POST", "/v1/batches", body, seconds=seconds, retry=retry).json()
        except RequestError as error:
            if faults := error.problem.get("faults"):
                found = (orders[at["index"]].fault(at["detail"], at.get("line"), at.get("column")) for at in faults)
                raise FaultsError(found) from None
            if error.status == 429:  # The queue is full, and a few more tries would not find it emptier.
                raise ServiceError(str(error)) from None
            raise
        return jobs_in(answer), answer["queued"]


def jobs_in(page: dict[str, Any]) -> list[Job]:
    items: list[Job] = page.get("items", [{}])
    for job in items:
        job_from(job)  # It refuses what is no job.
    return items


def _parts(orders: Sequence["Order"]) -> Iterator[list["Order"]]:
    part, sources, weight = list["Order"](), set[str](), 0
    for order in orders:
        source, own = order.operator.source, _punctuation(json.dumps(order.to_json())) + 2
        added = own if source in sources else own + _punctuation(source)
        if part and (len(part) == _MOST_JOBS or weight + added > _MOST_PUNCTUATION):
            yield part
            part, sources, weight, added = [], set(), 0, own + _punctuation(source)
        part.append(order)
        sources.add(source)
        weight += added
    yield part


def _punctuation(text: str) -> int:
    return sum(map(text.count, ",[{"))
