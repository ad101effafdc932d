"""Jobs, as workers see them. Every method that takes a lease renews it, or raises `LeaseLostError`."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Final

from sqlalchemy import ColumnElement, Select, and_, func, or_, select
from sqlalchemy.orm import Session

from loopwright_store import jobs, leases, turns, winners, workers
from loopwright_store.database import Database, database_of, now
from loopwright_store.delivery import next_in_turn
from loopwright_store.jobs import job_record
from loopwright_store.key import Hardware
from loopwright_store.models.base import storable
from loopwright_store.models.jobs import JobRow, WorkerRow
from loopwright_store.models.kernels import KeyRow
from loopwright_store.records import Ending, Job, JobRequest, Lease

LEASE_SECONDS: Final = 10.0
"""A job whose worker writes nothing for this long may be taken over. Send a heartbeat about once a second."""

LOST_LEASE_LIMIT: Final = 3
"""A job that has lost this many workers fails. Handing it back does not count."""

PATIENCE_SECONDS: Final = 1.0
"""Nobody gives way to a job that has waited less than this: an idle worker may be about to take it."""


@dataclass(frozen=True, slots=True)
class Queue:
    _database: Database

    def claim(
        self,
        hardware: Hardware,
        *,
        worker: str | None = None,
        job_id: str | None = None,
        lease_seconds: float = LEASE_SECONDS,
    ) -> Lease | None:
        """Take the next job that fits the hardware; or, with `job_id`, that job only.

        Jobs that await their first kernel come first, then those of higher priority, then the longest queued.
        """
        if not any(self._look(hardware, worker)):
            return None
        with self._database.write() as session:
            # Whoever names a job is no worker: any other job that it settled could wait for its hardware for ever.
            _tidy(session, hardware, job_id)
            return _claim(session, hardware, worker, job_id, lease_seconds)

    def give_way(
        self,
        lease: Lease,
        hardware: Hardware,
        *,
        to_equals: bool = False,
        refund_seconds: float = 0.0,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> Lease | None:
        """If a queued job should run before this one, `release` this one, and give a lease on the other.

        That is one which awaits its first kernel, or has a higher priority, or with `to_equals` the same. It is all one
        step, so only one of many busy workers gives way. An answer of None says nothing about the lease.
        """

        def is_outranked(session: Session) -> bool:
            overdue = next_in_turn(hardware, lease.job.worker).where(
                JobRow.queued_at <= now(session) - patience_seconds
            )
            if (other := session.scalar(overdue)) is None:
                return False
            priority = session.scalars(select(JobRow.priority).filter_by(id=lease.job.id)).one()
            return other.urgent or other.priority > priority or (to_equals and other.priority == priority)

        needs_tidying, head = self._look(hardware, lease.job.worker)
        if not needs_tidying:
            if head is None:
                return None
            with self._database.read() as session:
                if not is_outranked(session):
                    return None
        with self._database.write() as session:
            row = leases.renew(session, lease)
            _tidy(session, hardware)
            successor = _claim(session, hardware, row.worker_id, None, lease.seconds) if is_outranked(session) else None
            if successor is not None:
                _hand_back(session, row, refund_seconds)
            return successor

    def submit_and_claim(
        self, request: JobRequest, hardware: Hardware, *, lease_seconds: float = LEASE_SECONDS
    ) -> tuple[Job, Lease | None]:
        """Submit a job to run in this process, before a worker can take it.

        There is no lease if an equal job is running elsewhere: follow that one, and keep trying `claim` with its id.
        """
        with self._database.write() as session:
            _take_back_expired(session)  # First, so that this does not share a job which is about to fail.
            # This process is no worker: any other job that it settled could wait for its hardware for ever.
            key = request.key.settled_by(hardware) if request.key.fits(hardware) else request.key
            row = jobs.submit(session, replace(request, key=key))
            lease = _claim(session, hardware, None, row.id, lease_seconds)
            return job_record(row), lease

    def heartbeat(self, lease: Lease) -> Job:
        """The job as it is now: it may have been cancelled, or given a larger budget. Keeps its worker alive too."""
        with self._database.write_locked_rows() as session:
            row = leases.renew(session, lease, allow_cancelled=True)
            if row.worker_id is not None:
                workers.touch(session, row.worker_id)
            return job_record(row)

    def report(
        self,
        lease: Lease,
        *,
        plain_seconds: float | None = None,
        default_seconds: float | None = None,
        best_seconds: float | None = None,
        ending: Ending | None = None,
    ) -> None:
        """Record the time of plain loops or the default, a fresh time for the job's best, or why its search ended."""
        with self._database.write_locked_rows() as session:
            row = leases.renew(session, lease)
            if plain_seconds is not None:
                row.plain_seconds = plain_seconds
            if default_seconds is not None:
                row.default_seconds = default_seconds
            if best_seconds is not None:
                row.best_seconds = best_seconds
            if ending is not None:
                row.ending = ending

    def finish(self, lease: Lease, error: str | None = None, *, used_budget_seconds: float = math.inf) -> Job:
        """End the job: `failed` if there is an error, else `succeeded`. A cancelled job stays cancelled.

        If it stopped for a budget that a shared request has raised since, it goes back to the queue instead.
        """
        with self._database.write() as session:
            row = leases.renew(session, lease, allow_cancelled=True)
            if row.state == "running" and row.budget_seconds > used_budget_seconds:
                row.ending = None
                turns.move(session, row, "queued")
            elif row.state == "running":
                turns.move(session, row, "succeeded" if error is None else "failed")
                row.error = storable(error)
                if error is None and (winner := winners.present(session, row)):
                    winners.adopt(row, winner)
            return job_record(row)

    def release(self, lease: Lease, *, refund_seconds: float = 0.0) -> Job:
        """Hand the job back, to go on later with the budget that is left. A cancelled job stays cancelled.

        `refund_seconds` is time that it spent on work which the next attempt must do again.
        """
        with self._database.write() as session:
            row = leases.renew(session, lease, allow_cancelled=True)
            if row.state == "running":
                _hand_back(session, row, refund_seconds)
            return job_record(row)

    def require_memory(self, lease: Lease, memory_bytes: int) -> bool:
        """Keep the job from workers with less, if any that fits it has this much, be it gone for the moment."""
        key = lease.job.key
        fits = WorkerRow.isa == key.isa, WorkerRow.threads >= key.threads
        with self._database.write() as session:
            row = leases.renew(session, lease)
            most = session.scalar(select(func.max(WorkerRow.memory_bytes)).where(*fits)) or 0
            if most >= memory_bytes:
                row.memory_bytes = memory_bytes
            return most >= memory_bytes

    def _look(self, hardware: Hardware, worker: str | None) -> tuple[bool, str | None]:
        """Workers ask several times a second, beside others that are timing, so this is cheap and takes no lock."""
        [(needs_tidying, head)] = self._database.query(_survey(type(self._database), hardware, worker))
        return needs_tidying, head


def _claim(
    session: Session, hardware: Hardware, worker: str | None, job_id: str | None, seconds: float
) -> Lease | None:
    if job_id is None:
        row = database_of(session).delivery.fetch(session, hardware, worker)
    else:
        named = select(JobRow).filter_by(id=job_id, state="queued", queue=hardware.isa)
        row = session.scalar(named.with_for_update(of=JobRow))
    if row is None:
        return None
    time = now(session)
    row.attempt += 1
    row.ending = None
    row.loss = None
    row.worker_id = worker
    row.chip = hardware.chip
    row.started_at = row.started_at or time
    row.renewed_at = time
    row.expires_at = time + seconds
    turns.move(session, row, "running")
    if winner := winners.present(session, row):
        winners.adopt(row, winner)
    return Lease(job_record(row), seconds)


def _hand_back(session: Session, row: JobRow, refund_seconds: float) -> None:
    row.spent_seconds = max(row.spent_seconds - refund_seconds, 0.0)
    turns.move(session, row, "queued")


def _has_expired(kind: type[Database]) -> ColumnElement[bool]:
    # Nobody could renew while the server was down, so each lease runs anew from when it came up.
    afresh = kind.started_at + (JobRow.expires_at - JobRow.renewed_at)
    return and_(JobRow.state == "running", JobRow.expires_at <= kind.clock, afresh <= kind.clock)


@cache
def _survey(kind: type[Database], hardware: Hardware, worker: str | None) -> Select[bool, str]:
    """Whether `_tidy` has anything to do, and which job is next. Built once, which costs more than running it."""
    expired = select(JobRow.id).where(_has_expired(kind))
    unsettled = select(JobRow.id).join(KeyRow).where(jobs.is_open_for(hardware))
    head = next_in_turn(hardware, worker).with_only_columns(JobRow.id, maintain_column_froms=True)
    return select(or_(expired.exists(), unsettled.exists()), head.scalar_subquery())


def _tidy(session: Session, hardware: Hardware, job_id: str | None = None) -> None:
    _take_back_expired(session)
    jobs.settle(session, hardware, job_id)


def _take_back_expired(session: Session) -> None:
    # A row that is locked is being renewed.
    expired = (
        select(JobRow).where(_has_expired(type(database_of(session)))).with_for_update(of=JobRow, skip_locked=True)
    )
    for row in session.scalars(expired).all():
        row.lost_leases += 1
        if row.lost_leases < LOST_LEASE_LIMIT:
            turns.move(session, row, "queued")
        else:
            last = _last_loss(session, row)
            row.error = f"{row.lost_leases} workers died or stopped answering while they ran this job; {last}"
            row.worker_id = None
            turns.move(session, row, "failed")


def _last_loss(session: Session, row: JobRow) -> str:
    if row.loss is not None:
        return f"the last {row.loss}"
    worker = session.scalar(select(WorkerRow).filter_by(id=row.worker_id))
    return "the last fell silent" if worker is None else f"the last, {worker.id} on {worker.host}, fell silent"
