"""From a wanted kernel to the one that is served, or else to the job that will find one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from loopwright_compiler.language import effort
from loopwright_runtime.errors import Error, OperatorError
from loopwright_service import admission, answers, limits, reading, sources, storms, views
from loopwright_service.access import Caller
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import WantedKernel
from loopwright_store import Job, JobRequest, Key, QueueFullError, Store, Winner

_GLANCE_SECONDS: Final = 0.002
"""Enough for a text that has been read before. One that has not must not hold up the others."""

_LEFT_FOR_LATER: Final = Refusal, Error, effort.UnfinishedError


@dataclass(frozen=True, slots=True)
class Pending:
    """A miss whose job is to be waited for, or may have a kernel by now."""

    key: Key
    source: str
    job: Job


def find_plain_hits(store: Store, bodies: Sequence[WantedKernel]) -> list[answers.Kernel | None]:
    """The common case, for many requests at once. None leaves a request to `find_or_queue`, errors and all.

    A hit needs no proof that its sizes are sound, and can do with what was known of the fleet a moment ago.
    """
    fleet, asked = Fleet.recent(store), dict[int, tuple[str, Key]]()
    for place, body in enumerate(bodies):
        with suppress(*_LEFT_FOR_LATER), effort.glance(_GLANCE_SECONDS):
            source, key = admission.identify(store, body)
            asked[place] = source, fleet.place(key)
    hits: list[answers.Kernel | None] = [None] * len(bodies)
    covering = store.winners.covering_each([key for _, key in asked.values()])
    for (place, (source, key)), winners in zip(asked.items(), covering, strict=True):
        with suppress(*_LEFT_FOR_LATER), effort.glance(_GLANCE_SECONDS):
            winner = _served(fleet, key, source, winners)
            if winner and not _wants_its_own(bodies[place], key, winner):
                hits[place] = views.kernel(winner, source, fleet.is_exact(key, winner))
    return hits


@reading.in_lanes
def find_or_queue(store: Store, body: WantedKernel, caller: Caller) -> answers.Kernel | answers.Miss | Pending:
    fleet = Fleet.read(store)
    order = admission.read(store, fleet, body)
    key, source = order.request.key, order.request.source
    covering = store.winners.covering(key)
    with reading.limited():
        winner = _served(fleet, key, source, covering)
    if winner is None:
        if not body.queue:
            raise Refusal(404, "there is no kernel for this key; leave out `queue: false` to have one tuned")
        caller.require("submit", "there is no kernel for this key, and queueing a job")
        job = _queue(store, admission.admit(store, order), caller, exact=body.exact_sizes)
        admission.warn_if_stranded(job, fleet)
        is_worth_a_look = body.wait_seconds or job.best or not job.is_live
        return Pending(key, source, job) if is_worth_a_look else views.miss(job, fleet)
    tuning = _tune_exactly(store, order, caller) if _wants_its_own(body, key, winner) and caller.may("submit") else None
    with reading.limited():
        return views.kernel(winner, source, fleet.is_exact(key, winner), tuning)


@reading.in_lanes
def look_again(store: Store, pending: Pending) -> answers.Kernel | answers.Miss:
    fleet = Fleet.read(store)
    job = store.jobs.get(pending.job.id) or pending.job  # A worker may have settled its key meanwhile.
    key = replace(pending.key, isa=job.key.isa, threads=job.key.threads)
    if winner := fleet.choose(key, store.winners.covering(key)):
        with reading.limited():
            return views.kernel(winner, pending.source, fleet.is_exact(key, winner))
    return views.miss(job, fleet)


def _served(fleet: Fleet, key: Key, source: str, covering: Sequence[Winner]) -> Winner | None:
    winner = fleet.choose(key, covering)
    if winner is not None and winner.key.sizes != key.sizes:
        sources.require_accepted(source, key)  # An assertion may rule out values within a range.
    return winner


def _wants_its_own(body: WantedKernel, key: Key, winner: Winner) -> bool:
    return body.exact_sizes and body.queue and winner.key.sizes != key.sizes and not winner.held


def _tune_exactly(store: Store, order: admission.Order, caller: Caller) -> str | None:
    """The job's id, if there is a live one. The caller has a kernel, so a limit is no error."""
    with suppress(Refusal, OperatorError, QueueFullError):
        job = _queue(store, admission.admit(store, order), caller, exact=True)
        return job.id if job.is_live else None
    return None


def _queue(store: Store, request: JobRequest, caller: Caller, *, exact: bool) -> Job:
    request = replace(request, owner=caller.id)
    widen = None if exact else partial(storms.widen, request)
    return store.misses.ensure(request, limits.RETRY_SECONDS, widen=widen, most_queued=limits.QUEUED_JOBS)
