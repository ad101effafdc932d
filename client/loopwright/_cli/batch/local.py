"""A batch's jobs on this machine, one after another. The database is their queue, as it is the service's."""

import signal
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Final

from loopwright._cli.batch import checking
from loopwright._cli.batch.orders import Order
from loopwright._cli.batch.rows import Fault, FaultsError
from loopwright._cli.batch.venue import Job
from loopwright._client.supply import Pin
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError, TargetError, TuningError
from loopwright_runtime.host import tuning_target
from loopwright_runtime.sizes import ends
from loopwright_service import sources, views
from loopwright_service.fleet import Fleet
from loopwright_store import Job as StoredJob
from loopwright_store import JobRequest, Key, Store
from loopwright_workers.jobs.attempt import hardware_of
from loopwright_workers.jobs.errand import run_errand
from loopwright_workers.jobs.signals import stop_requests
from loopwright_workers.task import Task

_PAUSE_SECONDS: Final = 0.5

_target: Final = cache(tuning_target)


class Local:
    """Implements `Venue`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def submit(self, orders: Sequence[Order], *, again: bool) -> tuple[list[Job], int]:
        requests, faults = requests_for(orders)
        if faults:
            raise FaultsError(faults)
        for source in dict.fromkeys(request.source for request in requests):
            self._store.operators.add(sources.stored(source))
        jobs, queued = self._store.batches.submit(requests, again=again)
        return _shown(jobs), queued

    def look(self, ids: Sequence[str]) -> list[Job]:
        return _shown(self._store.jobs.page(id=ids, limit=len(ids)).items)

    def advance(self, live: Sequence[Job], deadline: float, show: Callable[[list[Job]], None]) -> None:
        """Run the first job that no other process is running. Ctrl-C and the deadline hand it back to the queue."""
        with stop_requests(signal.SIGINT, signal.SIGTERM) as is_interrupted:

            def should_stop() -> bool:
                return is_interrupted() or time.monotonic() >= deadline

            def run(job: Job) -> bool:
                target = _target(job["target"])
                return run_errand(self._store, job["id"], target, should_stop, lambda: show(self.look([job["id"]])))

            if not any(map(run, sorted(live, key=lambda job: -job["priority"]))):
                time.sleep(_PAUSE_SECONDS)
            if is_interrupted():
                raise KeyboardInterrupt

    def kernel(self, job: Job) -> tuple[Artifact, Pin, float]:
        record = self._store.jobs.get(job["id"])
        for winner in self._store.winners.covering(record.key) if record else ():
            artifact = Artifact.from_bytes(self._store.artifacts.get(winner.artifact) or b"")
            return artifact, Pin(winner.artifact, winner.signature), winner.seconds
        raise ArtifactError("its kernel has been revoked; run this again to tune another")


def requests_for(orders: Iterable[Order]) -> tuple[list[JobRequest], list[Fault]]:
    found = [_request(order) for order in orders]
    return [each for each in found if isinstance(each, JobRequest)], [each for each in found if isinstance(each, Fault)]


def _request(order: Order) -> JobRequest | Fault:
    if isinstance(problem := checking.pose(order), Fault):
        return problem
    operator, sizes = order.operator, problem.given_sizes
    try:
        hardware = hardware_of(target := _target(order.target, order.threads))
        Task(operator.source, sizes, order.constant, target, order.numerics).require_memory()
    except (TargetError, TuningError) as error:
        return order.fault(str(error))
    spans = {name: ends(size) for name, size in sizes.items()}
    key = Key(operator.id, spans, hardware.isa, hardware.threads, order.constant, order.numerics, hardware.chip)
    weights = {name: span.weights for name, span in problem.ranges.items() if span.weights}
    return JobRequest(
        key, operator.source, order.budget, order.priority, order.ranges, None, operator.name, order.search, weights
    )


def _shown(jobs: Iterable[StoredJob]) -> list[Job]:
    """None of them waits for a worker."""
    return [views.job(job, Fleet({}, ())).model_dump(mode="json") | {"waiting": None} for job in jobs]
