"""What a worker does with a job that it has claimed: tune it until it ends, or has to make room."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Final

from loopwright_compiler import COMPILER_VERSION
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import Error
from loopwright_runtime.sizes import Size, SizeRange
from loopwright_store import (
    DatabaseError,
    DatabaseUnavailableError,
    Job,
    JobCancelledError,
    Lease,
    LeaseLostError,
    RevokedError,
    Store,
    Worker,
)
from loopwright_workers.checking import Hints, load_samples, validate_hints
from loopwright_workers.jobs.attempt import Attempt
from loopwright_workers.jobs.slices import Slice
from loopwright_workers.task import Task
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.loop import Toolchain
from loopwright_workers.tuning.report import Status

_LOOK_SECONDS: Final = 0.5


class _HandBackError(Exception):
    """Its text says why."""


class _GaveWayError(Exception):
    pass


def job_log(lease: Lease, worker: Worker | None) -> logging.LoggerAdapter[logging.Logger]:
    about = {"job": lease.job.id, "attempt": lease.job.attempt, "worker": worker and worker.id}
    return logging.LoggerAdapter(logging.getLogger("loopwright.worker"), about)


class Stint:
    """First `run`, and then `settle`, which may be repeated until the database answers.

    Without a `worker`, the job gives way to no other.
    """

    def __init__(
        self,
        store: Store,
        lease: Lease,
        worker: Worker | None,
        target: AnyTarget,
        should_stop: Callable[[], bool],
        show_life: Callable[[], None],
    ) -> None:
        self._store = store
        self._lease = lease
        self._worker = worker
        self._target = target
        self._should_stop = should_stop
        self._show_life = show_life
        self._slice = Slice(lease.job)
        self._started = time.monotonic()
        self._next_look = 0.0
        self._attempt: Attempt | None = None
        self._successor: Lease | None = None
        self._error: str | None = None
        self._hand_back: str | None = None
        self._used_budget_seconds = math.inf
        self._log = job_log(lease, worker)

    def run(self, rig: Rig, toolchain: Toolchain) -> None:
        """Raises DatabaseError or OSError, which are the machine's trouble. The job's own only make it fail."""
        job = self._lease.job
        self._log.info("tuning %s, with %.3g s left and %d trials saved", job.name, job.remaining_seconds, job.trials)
        try:
            if self._worker:
                self._store.revocations.check(COMPILER_VERSION)
            task = _task(job, self._target)
            self._leave_to_a_larger_worker(task)
            inputs = self._store.jobs.inputs(job.id)
            hints = Hints(job.ranges, {} if inputs is None else load_samples(inputs))
            validate_hints(task.problem.operator, task.problem.largest.sizes, hints)
            self._attempt = Attempt(self._store, self._lease, task, job.remaining_seconds, self._watch, self._started)
            if self._attempt.run(rig, hints, toolchain) == "budget":
                self._used_budget_seconds = self._attempt.heeded_budget_seconds
        except (_GaveWayError, JobCancelledError):
            pass
        except (_HandBackError, LeaseLostError, RevokedError) as cause:
            self._hand_back = str(cause)
        except (DatabaseError, OSError):
            raise
        except Error as error:
            self._error = f"{error}{_earlier_failures(job)}"
        except Exception as error:
            self._log.exception("the job met a bug in Loopwright")
            self._error = f"internal error: {type(error).__name__}: {error}"

    def settle(self) -> Lease | None:
        """End the job or hand it back. Gives the job that it has made room for, if any."""
        name = self._lease.job.name
        if self._successor is not None:
            self._log.info("%s gives way to job %s", name, self._successor.job.id)
            return self._successor
        try:
            if self._hand_back is None:
                job = self._store.queue.finish(self._lease, self._error, used_budget_seconds=self._used_budget_seconds)
            else:
                job = self._store.queue.release(self._lease)
        except LeaseLostError as lost:
            self._log.warning("a late write was refused: %s", lost)
            return None
        reason = job.error or self._hand_back
        self._log.info("%s %s after %d trials%s", name, job.state, job.trials, f": {reason}" if reason else "")
        return None

    def _leave_to_a_larger_worker(self, task: Task) -> None:
        """If there is none, the attempt fails, and says how much memory it lacks."""
        is_too_large = self._worker is not None and task.memory_bytes > self._worker.memory_bytes
        if is_too_large and self._store.queue.require_memory(self._lease, task.memory_bytes):
            raise _HandBackError("it needs a worker with more memory")

    def _watch(self, status: Status) -> None:
        assert self._attempt is not None
        if self._should_stop():
            raise _HandBackError("its worker is stopping")
        elapsed = time.monotonic() - self._started
        may_give_way = self._slice.may_give_way(status, elapsed, self._attempt.budget_seconds)
        if elapsed < self._next_look:
            return
        self._next_look = elapsed + _LOOK_SECONDS
        with suppress(DatabaseUnavailableError):  # It may be back before the next trial has to be saved.
            # No rival may ever beat a revoked kernel, so the job starts again without it.
            if status.best is not None and (objection := self._attempt.objection(status.best.artifact)):
                raise _HandBackError(objection)
            self._show_life()
            if may_give_way and self._worker:
                self._give_way(self._worker, elapsed)

    def _give_way(self, worker: Worker, elapsed_seconds: float) -> None:
        self._successor = self._store.queue.give_way(
            self._lease,
            worker.hardware,
            to_equals=self._slice.is_over(elapsed_seconds),
            refund_seconds=self._slice.warm_up_seconds,
        )
        if self._successor is not None:
            raise _GaveWayError


def _task(job: Job, target: AnyTarget) -> Task:
    if not isinstance(target, GpuTarget):
        target = replace(target, threads=job.key.threads or target.threads)
    sizes: dict[str, Size] = {
        name: size if isinstance(size, int) else SizeRange(*size, job.weights.get(name, {}))
        for name, size in job.key.sizes.items()
    }
    return Task(job.source, sizes, job.key.constant, target, job.key.numerics)


def _earlier_failures(job: Job) -> str:
    """The loop counts only those of this attempt."""
    counts = ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in sorted(job.failures.items()))
    return f"; in earlier attempts, {counts}" if counts else ""
