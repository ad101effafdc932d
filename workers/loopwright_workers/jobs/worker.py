"""A worker: takes the jobs for its hardware, one at a time."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final

from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import Error, ServiceError
from loopwright_store import DatabaseError, JobCancelledError, Lease, LeaseLostError, Store, Worker
from loopwright_workers.checking import Hints, load_samples, validate_hints
from loopwright_workers.jobs.attempt import Attempt, hardware_of
from loopwright_workers.jobs.signals import stop_requests
from loopwright_workers.task import Task
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.loop import Toolchain
from loopwright_workers.tuning.report import Status

_POLL_SECONDS: Final = 0.15
_HEARTBEAT_SECONDS: Final = 3.0
_RETRY_SECONDS: Final = 1.0

_log: Final = logging.getLogger("loopwright.worker")


class _StopRequestedError(Exception):
    pass


def run_worker(
    database_url: str | None, target: AnyTarget, *, worker_id: str | None = None, toolchain: Toolchain | None = None
) -> None:
    """Work until SIGTERM or SIGINT, then hand the present job back and return. Call it on the main thread.

    Logs to the `loopwright.worker` logger. Raises TargetError if this machine cannot run `target`, and ServiceError if
    the database cannot be opened. Without a URL, the environment names the database.
    """
    hardware = hardware_of(target)
    try:
        with stop_requests(signal.SIGTERM, signal.SIGINT) as should_stop, Store(database_url) as store:
            worker = store.workers.register(hardware, worker_id)
            _log.info("worker %s takes jobs for %s, on %s", worker.id, hardware.isa, _describe(target))
            try:
                _Shift(store, worker, target, toolchain or Toolchain(), should_stop).run()
            finally:
                store.workers.retire(worker.id)
    except DatabaseError as error:
        raise ServiceError(str(error)) from error


def _describe(target: AnyTarget) -> str:
    if isinstance(target, GpuTarget):
        return f"GPU {target.device} ({target.chip})"
    return f"up to {target.threads} threads"


@dataclass(frozen=True, slots=True)
class _Shift:
    store: Store
    worker: Worker
    target: AnyTarget
    toolchain: Toolchain
    should_stop: Callable[[], bool]

    def run(self) -> None:
        while not self.should_stop():
            try:
                # Each job has processes of its own, which are warm by the time that it comes.
                with Rig() as rig:
                    if lease := self._wait_for_job():
                        self._work(lease, rig)
            except DatabaseError as error:  # Its lease will run out, and the job be taken again.
                _log.warning("%s", error)
                time.sleep(_RETRY_SECONDS)

    def _wait_for_job(self) -> Lease | None:
        next_heartbeat = 0.0
        while not self.should_stop():
            if lease := self.store.queue.claim(self.worker.hardware, worker=self.worker.id):
                return lease
            if time.monotonic() >= next_heartbeat:
                self.store.workers.heartbeat(self.worker)
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            time.sleep(_POLL_SECONDS)
        return None

    def _work(self, lease: Lease, rig: Rig) -> None:
        job = lease.job
        _log.info("job %s (%s): attempt %d, with %.3g s left", job.id, job.name, job.attempt, job.remaining_seconds)
        try:
            try:
                error = self._tune(lease, rig)
            except _StopRequestedError:
                job = self.store.queue.release(lease)
            else:
                job = self.store.queue.finish(lease, error)
        except LeaseLostError as lost:
            _log.warning("%s", lost)
            return
        reason = "" if job.error is None else f": {job.error}"
        _log.info("job %s (%s): %s after %d trials%s", job.id, job.name, job.state, job.trials, reason)

    def _tune(self, lease: Lease, rig: Rig) -> str | None:
        """Why the job failed, if it did."""
        job, started = lease.job, time.monotonic()
        try:
            target = self.target
            if not isinstance(target, GpuTarget):
                target = replace(target, threads=job.key.threads or target.threads)
            task = Task(job.source, job.key.sizes, job.key.constant, target, job.key.numerics)
            inputs = self.store.jobs.inputs(job.id)
            hints = Hints(job.ranges, {} if inputs is None else load_samples(inputs))
            validate_hints(task.problem.operator, task.problem.sizes, hints)
            with suppress(JobCancelledError):
                attempt = Attempt(self.store, lease, task, job.remaining_seconds, self._watch, started)
                attempt.run(rig, hints, self.toolchain)
        except (_StopRequestedError, LeaseLostError, DatabaseError):
            raise
        except Error as error:
            return str(error)
        except Exception as error:
            _log.exception("job %s met a bug in Loopwright", job.id)
            return f"internal error: {type(error).__name__}: {error}"
        return None

    def _watch(self, _: Status) -> None:
        if self.should_stop():
            raise _StopRequestedError
