"""One attempt at a job that has been claimed: the tuning loop, with the store listening."""

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from loopwright_compiler import COMPILER_VERSION, translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_compiler.language.tree import Operator
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import ArtifactError, ScheduleError, TuningError
from loopwright_store import (
    Challenger,
    DatabaseUnavailableError,
    Hardware,
    Lease,
    RevokedError,
    Store,
    TrialResult,
    Winner,
)
from loopwright_tuner.settings import Settings
from loopwright_workers.checking import Hints
from loopwright_workers.hardware import require_tunable
from loopwright_workers.jobs import signer
from loopwright_workers.jobs.heartbeat import Heartbeat
from loopwright_workers.jobs.precedents import recall
from loopwright_workers.outcomes import Measured
from loopwright_workers.task import Task
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.loop import Plan, Toolchain, tune
from loopwright_workers.tuning.report import Ending, Entry, Status, Trial

_REPORT_SECONDS: Final = 0.5


def hardware_of(target: AnyTarget) -> Hardware:
    """Raises TargetError unless this machine can tune for the target."""
    require_tunable(target)
    return Hardware(target.isa.name, target.chip, target.threads)


def stored_entry(store: Store, winner: Winner, task: Task) -> Entry:
    """A winner, with its schedule in the task's names. Raises ArtifactError."""
    artifact = Artifact.from_bytes(store.artifacts.get(winner.artifact) or b"")
    canonical = parse_operator(canonical_source(task.source))
    return Entry(translate_schedule(winner.schedule, canonical, task.problem.operator), artifact)


def _translated(schedule: str, source: Operator, destination: Operator) -> str:
    try:
        return translate_schedule(schedule, source, destination)
    except ScheduleError:  # It names a stage or a loop that does not exist, so it has no other form, and is refused.
        return schedule


@dataclass
class Attempt:
    """Implements `Reporter`. `watch` hears each pulse, and ends the attempt by raising."""

    store: Store
    lease: Lease
    task: Task
    budget_seconds: float
    watch: Callable[[Status], None]
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.status = Status()
        self.earlier_trials = self.store.trials.count(self.lease.job.key)
        self._canonical = parse_operator(canonical_source(self.task.source))
        self._winner: Winner | None = None
        self._numbers: dict[str, int] = {}
        self._granted_seconds = self.heeded_budget_seconds = self.lease.job.budget_seconds
        """The job's whole budget, as its search last heard of it."""
        self._heartbeat = Heartbeat(self.store, self.lease)
        self._stored: Entry | None = None
        self._next_report = 0.0
        self._reported: tuple[float | None, ...] = (None, None, None)

    def run(self, rig: Rig, hints: Hints, toolchain: Toolchain, time_plain_loops: bool = False) -> Ending:
        """Leaves the job running, for the caller to end. Raises TuningError, LeaseLostError, or what `watch` does."""
        try:
            self.store.revocations.check(COMPILER_VERSION)
        except RevokedError as error:
            raise TuningError(str(error)) from None
        with self._heartbeat:
            ending = tune(self._plan(hints, time_plain_loops), rig, self, toolchain)
        if self.store.winners.get(self.lease.job.key) is None:
            raise TuningError("the job's kernel was revoked while it ran; submit it again")
        self._report_times()
        self.store.queue.report(self.lease, ending=ending)
        return ending

    def pulse(self, status: Status) -> float:
        self.status = status
        granted_seconds = self._heartbeat.job().budget_seconds
        self.budget_seconds += granted_seconds - self._granted_seconds
        self._granted_seconds = granted_seconds
        if status.phase != "confirming":
            self.heeded_budget_seconds = granted_seconds
        if time.monotonic() >= self._next_report:
            with suppress(DatabaseUnavailableError):  # The next report makes up for it.
                self._report_times()
            self._next_report = time.monotonic() + _REPORT_SECONDS
        self.watch(status)
        return self.budget_seconds

    def record(self, trial: Trial) -> None:
        outcome = trial.outcome
        seconds, detail = (outcome.seconds, None) if isinstance(outcome, Measured) else (None, outcome.detail)
        result = TrialResult(
            self._canonical_schedule(trial.schedule),
            trial.knobs,
            outcome.name,
            seconds,
            detail,
            trial.binary,
            COMPILER_VERSION,
            trial.relative_time,
            trial.duration_seconds,
        )
        self._numbers[trial.schedule] = self.store.trials.add(self.lease, result).number

    def publish(self, entry: Entry, seconds: float, evidence: Mapping[str, Any]) -> Entry | None:
        challenger = Challenger(
            entry.artifact.to_bytes(),
            entry.artifact.manifest.compiler_version,
            self._canonical_schedule(entry.schedule),
            seconds,
            evidence,
            self._numbers.get(entry.schedule),
        )
        if entry is not self._stored:  # What came out of the database is not ours to vouch for.
            signer.vouch_for(self.store, entry.artifact)
        with suppress(RevokedError):  # Since its trial began. `objection` will say so.
            return self._promote(challenger)
        return None

    def withdraw(self) -> None:
        if self._winner is not None:
            self.store.winners.withdraw(self.lease, self._winner)
            self._winner = None

    def objection(self, artifact: Artifact) -> str | None:
        """Why this kernel may not be served, if so."""
        try:
            self.store.revocations.check(artifact.manifest.compiler_version, artifact.sha256)
        except RevokedError as error:
            return str(error)
        return None

    def _plan(self, hints: Hints, time_plain_loops: bool) -> Plan:
        job, incumbent = self.lease.job, self._incumbent()
        return Plan(
            self.task,
            hints,
            self.started,
            seed=secrets.randbits(31),  # A new one each time, so that the incumbent meets new inputs.
            incumbent=incumbent,
            is_borrowed=self._winner is not None and self._winner.key.chip != job.key.chip,
            experience=partial(recall, self.store, job),
            time_plain_loops=time_plain_loops,
            settings=Settings(**job.search),
            starts=tuple(_translated(start, self._canonical, self.task.problem.operator) for start in job.starts),
            objection=self.objection,
        )

    def _promote(self, challenger: Challenger) -> Entry | None:
        while (promoted := self.store.winners.promote(self.lease, challenger, replaces=self._winner)) is None:
            usurper = self._incumbent()
            if self._winner is not None and self._winner.held:
                return None
            if usurper is not None:
                return usurper
        self._winner = promoted
        return None

    def _incumbent(self) -> Entry | None:
        self._winner = self.store.winners.get(self.lease.job.key)
        try:
            self._stored = None if self._winner is None else stored_entry(self.store, self._winner, self.task)
        except ArtifactError:  # The first kernel replaces it.
            return None
        return self._stored

    def _canonical_schedule(self, schedule: str) -> str:
        return _translated(schedule, self.task.problem.operator, self._canonical)

    def _report_times(self) -> None:
        status = self.status
        plain = None if status.plain_cut_off else status.plain_seconds
        is_stored = status.best and self._winner and status.best.artifact.sha256 == self._winner.artifact
        best = status.best_seconds if is_stored else None
        if (times := (plain, status.default_seconds, best)) != self._reported:
            self.store.queue.report(self.lease, plain_seconds=plain, default_seconds=times[1], best_seconds=best)
            self._reported = times
