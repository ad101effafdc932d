"""From a wanted kernel to the one that is served, or else to the job that will find one."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from loopwright_runtime.errors import OperatorError
from loopwright_service import admission, answers, limits, sources, storms, views
from loopwright_service.access import Caller
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import WantedKernel
from loopwright_store import Job, Key, QueueFullError, Store, Winner


@dataclass(frozen=True, slots=True)
class Pending:
    """A miss, and the job that answers it."""

    key: Key
    source: str
    job: Job


def find_or_queue(store: Store, body: WantedKernel, caller: Caller) -> answers.Kernel | Pending:
    # A hit needs no proof that its sizes are sound, and can do with what was known of the fleet a moment ago.
    source, asked = admission.identify(store, body)
    fleet, winner = Fleet.recent(store), None
    with suppress(Refusal):
        winner = _served(store, fleet, key := fleet.place(asked), source)
    if winner is None:
        fleet = Fleet.read(store)
        winner = _served(store, fleet, key := fleet.place(asked), source)

    if winner is not None:
        wants_its_own = body.exact_sizes and body.queue and winner.key.sizes != key.sizes and not winner.held
        tuning = _tune_exactly(store, body, caller) if wants_its_own and caller.may("submit") else None
        return views.kernel(winner, source, fleet.is_exact(key, winner), tuning)
    order = admission.read(store, fleet, body)
    if not body.queue:
        raise Refusal(404, "there is no kernel for this key; leave out `queue: false` to have one tuned")
    caller.require("submit", "there is no kernel for this key, and queueing a job")
    job = _queue(store, order, caller, exact=body.exact_sizes)
    admission.warn_if_stranded(job, fleet)
    return Pending(key, source, job)


def look_again(store: Store, pending: Pending) -> answers.Kernel | answers.Miss:
    fleet = Fleet.read(store)
    job = store.jobs.get(pending.job.id) or pending.job  # A worker may have settled its key meanwhile.
    key = replace(pending.key, isa=job.key.isa, threads=job.key.threads)
    if winner := _served(store, fleet, key, pending.source):
        return views.kernel(winner, pending.source, fleet.is_exact(key, winner))
    return views.miss(job, fleet)


def _served(store: Store, fleet: Fleet, key: Key, source: str) -> Winner | None:
    winner = fleet.choose(key, store.winners.covering(key))
    if winner is not None and winner.key.sizes != key.sizes:
        with limits.reading():
            sources.require_accepted(source, key)  # An assertion may rule out values within a range.
    return winner


def _tune_exactly(store: Store, body: WantedKernel, caller: Caller) -> str | None:
    """The job's id, if there is a live one. The caller has a kernel, so a limit is no error."""
    with suppress(Refusal, OperatorError, QueueFullError):
        job = _queue(store, admission.read(store, Fleet.read(store), body), caller, exact=True)
        return job.id if job.is_live else None
    return None


def _queue(store: Store, order: admission.Order, caller: Caller, *, exact: bool) -> Job:
    request = replace(admission.admit(store, order), owner=caller.id)
    widen = None if exact else partial(storms.widen, order.problem, request)
    return store.misses.ensure(request, limits.RETRY_SECONDS, widen=widen, most_queued=limits.QUEUED_JOBS)
