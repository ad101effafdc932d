"""One job, run in the calling process and recorded in the database."""

import io
import math
import signal
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopwright_compiler import Problem
from loopwright_compiler.language import canonical_source
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import Error, ServiceError, TuningError
from loopwright_runtime.numerics import DEFAULT_NUMERICS
from loopwright_runtime.sizes import Size, ends
from loopwright_store import (
    DatabaseError,
    Job,
    JobCancelledError,
    JobRequest,
    Key,
    Lease,
    LeaseLostError,
    Operator,
    Store,
)
from loopwright_tuner.parts import divide, with_probes
from loopwright_tuner.settings import Settings
from loopwright_workers.checking import Hints, validate_hints
from loopwright_workers.jobs.attempt import Attempt, hardware_of, stored_entry
from loopwright_workers.jobs.signals import stop_requests
from loopwright_workers.task import Task
from loopwright_workers.trials.course import Course
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.loop import Toolchain
from loopwright_workers.tuning.report import Phase, Status

Ending: TypeAlias = Literal["budget", "converged", "exhausted", "cancelled", "interrupted"]

_LEASE_SECONDS: Final = 5.0
"""Short, since whoever kills this process and tries again has to wait this long."""

_POLL_SECONDS: Final = 0.25


@dataclass(frozen=True, slots=True)
class Progress:
    """Where a job stands. `waiting` means that an equal job is running elsewhere."""

    phase: Phase
    elapsed_seconds: float
    budget_seconds: float
    outcomes: Mapping[str, int]
    """This run's trials, counted by outcome: measured, wrong, crashed, timed_out or refused."""
    best_seconds: float | None
    default_seconds: float | None

    @property
    def trials(self) -> int:
        return sum(self.outcomes.values())


@dataclass(frozen=True, slots=True)
class TuningResult:
    job: str
    artifact: Artifact
    schedule: str
    """In the caller's names."""
    seconds: float
    default_seconds: float | None
    """None if the default schedule failed, or the job ended before it was timed."""
    plain_seconds: float | None
    """None if plain loops were not timed. With `plain_cut_off`, they took longer than this."""
    plain_cut_off: bool
    outcomes: Mapping[str, int]
    earlier_trials: int
    """The trials that other jobs have made for this key and chip."""
    elapsed_seconds: float
    ending: Ending
    operations: int
    bytes_moved: int

    @property
    def trials(self) -> int:
        return sum(self.outcomes.values())


def tune_here(
    source: str,
    *,
    sizes: Mapping[str, Size],
    target: AnyTarget,
    budget_seconds: float,
    database_url: str | None,
    constant: Iterable[str] = (),
    numerics: str = DEFAULT_NUMERICS,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
    settings: Settings | None = None,
    time_plain_loops: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    toolchain: Toolchain | None = None,
) -> TuningResult:
    """Tune an operator on this machine, going on from what the database holds for it.

    `on_progress` is called on the calling thread, after each trial and during long waits. Ctrl-C ends the job and
    returns the best so far, with `ending` "interrupted"; before the first kernel it raises KeyboardInterrupt. Raises
    OperatorError, TargetError, TuningError, or ServiceError for the database (by default, the environment's).
    """
    started = time.monotonic()
    task = Task(source, sizes, constant, target, numerics)
    problem = task.problem
    hardware = hardware_of(target)
    if not 0 < budget_seconds < math.inf:
        raise TuningError(f"the budget must be a positive number of seconds, not {budget_seconds}")
    hints = Hints(ranges or {}, inputs or {})
    validate_hints(problem.operator, problem.largest.sizes, hints)
    task.require_memory()

    operator = problem.operator
    sized = {name: ends(size) for name, size in problem.given_sizes.items()}
    key = Key(operator.id, sized, hardware.isa, hardware.threads, problem.constant, numerics, chip=hardware.chip)
    bounds = {name: (_plain(low), _plain(high)) for name, (low, high) in hints.ranges.items()}
    search = (settings or Settings()).changes
    weights = {name: span.weights for name, span in problem.ranges.items() if span.weights}
    request = JobRequest(
        key, source, budget_seconds, ranges=bounds, inputs=_npz(hints.samples), search=search, weights=weights
    )
    try:
        with stop_requests(signal.SIGINT) as is_interrupted, Rig() as rig, Store(database_url) as store:
            store.operators.add(Operator(operator.id, operator.name, source, canonical_source(source)))
            session = _Session(store, task, request, on_progress or (lambda _: None), is_interrupted, started)
            while (lease := session.claim()) is not None:
                with suppress(LeaseLostError):  # This process was suspended, and another has taken over.
                    return session.run(lease, rig, hints, toolchain or Toolchain(), time_plain_loops)
                rig.renew()
            return session.adopt_winner()
    except DatabaseError as error:
        raise ServiceError(str(error)) from error


@dataclass
class _Session:
    """`started` moves on by any time spent waiting for a job that turned out to be dead."""

    store: Store
    task: Task
    request: JobRequest
    on_progress: Callable[[Progress], None]
    is_interrupted: Callable[[], bool]
    started: float
    _job: Job = field(init=False)

    def claim(self) -> Lease | None:
        """None if an equal job ran elsewhere for the whole budget, or until Ctrl-C, and has a kernel."""
        hardware = hardware_of(self.task.target)
        spent, alive_at = None, time.monotonic()
        while True:
            request = replace(
                self.request, budget_seconds=self.request.budget_seconds if spent is None else self._left()
            )
            self._job, lease = self.store.queue.submit_and_claim(request, hardware, lease_seconds=_LEASE_SECONDS)
            if lease is not None:
                if spent is not None:
                    self.started += time.monotonic() - alive_at
                return lease
            if spent is not None and self._job.spent_seconds > spent:
                alive_at = time.monotonic()
            spent = self._job.spent_seconds
            best = self._job.best
            if best and (self.is_interrupted() or alive_at - self.started >= self.request.budget_seconds):
                return None
            self._show(Status("waiting", best_seconds=best.seconds if best else None))
            time.sleep(_POLL_SECONDS)

    def run(self, lease: Lease, rig: Rig, hints: Hints, toolchain: Toolchain, time_plain_loops: bool) -> TuningResult:
        """However this ends, the job does not stay running."""
        attempt = Attempt(self.store, lease, self.task, self.request.budget_seconds, self._show, self.started)
        ending: Ending
        try:
            ending = attempt.run(rig, hints, toolchain, time_plain_loops)
        except JobCancelledError:
            ending = "cancelled"
        except KeyboardInterrupt:
            self._leave(lease, self.store.jobs.cancel)
            if attempt.status.best is None:
                raise
            ending = "interrupted"
        except (LeaseLostError, DatabaseError):
            raise
        except BaseException as error:
            reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            self.store.queue.finish(lease, reason)
            raise
        else:
            self._leave(lease, lambda _: self.store.queue.finish(lease))
        return self._result(attempt.status, ending, attempt.earlier_trials)

    def adopt_winner(self) -> TuningResult:
        status = Status(default_seconds=self._job.default_seconds, plain_seconds=self._job.plain_seconds)
        if winner := self.store.winners.get(self.request.key):
            status.best, status.best_seconds = stored_entry(self.store, winner, self.task), winner.seconds
        ending: Ending = "interrupted" if self.is_interrupted() else "budget"
        return self._result(status, ending, self.store.trials.count(self.request.key))

    def _leave(self, lease: Lease, end: Callable[[str], object]) -> None:
        """End the job, unless someone else asked for a longer one and a worker is there to go on with it."""
        job = lease.job
        is_shared = job.budget_seconds > self.request.budget_seconds
        if is_shared and any(worker.alive and job.key.fits(worker.hardware) for worker in self.store.workers.all()):
            self.store.queue.release(lease)
        else:
            end(job.id)

    def _result(self, status: Status, ending: Ending, earlier_trials: int) -> TuningResult:
        if status.best is None or status.best_seconds is None:
            raise TuningError(f"job {self._job.id} was cancelled before it had a kernel")
        operations, bytes_moved = _work_of_one_call(self.task.problem)
        return TuningResult(
            job=self._job.id,
            artifact=status.best.artifact,
            schedule=status.best.schedule,
            seconds=status.best_seconds,
            default_seconds=status.default_seconds,
            plain_seconds=status.plain_seconds,
            plain_cut_off=status.plain_cut_off,
            outcomes=dict(status.outcomes),
            earlier_trials=earlier_trials,
            elapsed_seconds=time.monotonic() - self.started,
            ending=ending,
            operations=operations,
            bytes_moved=bytes_moved,
        )

    def _show(self, status: Status) -> None:
        if self.is_interrupted():
            raise KeyboardInterrupt
        elapsed, budget = time.monotonic() - self.started, self.request.budget_seconds
        outcomes = dict(status.outcomes)
        self.on_progress(Progress(status.phase, elapsed, budget, outcomes, status.best_seconds, status.default_seconds))

    def _left(self) -> float:
        return max(self.request.budget_seconds - (time.monotonic() - self.started), _POLL_SECONDS)


def _work_of_one_call(problem: Problem) -> tuple[int, int]:
    """Its operations and bytes. For ranges these are means like that of its time, so that their ratios are rates."""
    if not problem.ranges:
        return problem.operations, problem.bytes_moved
    course = Course("", tuple([probe for part in with_probes(problem, divide(problem)) for probe in part.probes]))
    timed = [problem.at(dict(probe.sizes)) for probe in course.probes]
    return round(course.mean(p.operations for p in timed)), round(course.mean(p.bytes_moved for p in timed))


def _plain(number: float) -> float:
    """A NumPy scalar as the Python number that JSON can hold."""
    return number.item() if isinstance(number, np.generic) else number


def _npz(arrays: Mapping[str, Any]) -> bytes | None:
    """Unlike `np.savez`, this takes any name, and gives the same bytes each time, so that equal jobs are shared."""
    if not arrays:
        return None
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in sorted(arrays):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, arrays[name], allow_pickle=False)
    return file.getvalue()
