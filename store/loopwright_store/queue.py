"""Jobs, as workers see them. Every method that takes a lease renews it, or raises `LeaseLostError`."""

from dataclasses import dataclass
from typing import Final

from sqlalchemy import select
from sqlalchemy.orm import Session

from loopwright_store import jobs, leases, winners, workers
from loopwright_store.database import Database, now
from loopwright_store.jobs import job_record
from loopwright_store.key import Hardware
from loopwright_store.models.base import storable
from loopwright_store.models.jobs import TURN, JobRow
from loopwright_store.models.kernels import KeyRow
from loopwright_store.records import Ending, Job, JobRequest, Lease

LEASE_SECONDS: Final = 10.0
"""A job whose worker writes nothing for this long may be taken over. Send a heartbeat about once a second."""

LOST_LEASE_LIMIT: Final = 3
"""A job that has lost this many workers fails. Handing it back does not count."""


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
        """Take the next job that fits the hardware, by priority and then age; or, with `job_id`, that job only."""
        with self._database.write() as session:
            return _claim(session, hardware, worker, job_id, lease_seconds)

    def submit_and_claim(
        self, request: JobRequest, hardware: Hardware, *, lease_seconds: float = LEASE_SECONDS
    ) -> tuple[Job, Lease | None]:
        """Submit a job to run in this process, before a worker can take it.

        There is no lease if an equal job is running elsewhere: follow that one, and keep trying `claim` with its id.
        """
        with self._database.write() as session:
            row = jobs.submit(session, request)
            lease = _claim(session, hardware, None, row.id, lease_seconds)
            return job_record(row), lease

    def heartbeat(self, lease: Lease) -> Job:
        """The job as it is now: it may have been cancelled, or given a larger budget. Keeps its worker alive too."""
        with self._database.write() as session:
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
        with self._database.write() as session:
            row = leases.renew(session, lease)
            if plain_seconds is not None:
                row.plain_seconds = plain_seconds
            if default_seconds is not None:
                row.default_seconds = default_seconds
            if best_seconds is not None:
                row.best_seconds = best_seconds
            if ending is not None:
                row.ending = ending

    def finish(self, lease: Lease, error: str | None = None) -> Job:
        """End the job: `failed` if there is an error, else `succeeded`. A cancelled job stays cancelled."""
        with self._database.write() as session:
            row = leases.renew(session, lease, allow_cancelled=True)
            if row.state == "running":
                row.state = "succeeded" if error is None else "failed"
                row.error = storable(error)
                row.finished_at = row.renewed_at
                if error is None and (winner := winners.present(session, row)):
                    winners.adopt(row, winner)
            return job_record(row)

    def release(self, lease: Lease) -> Job:
        """Hand the job back, to go on later with the budget that is left. A cancelled job stays cancelled."""
        with self._database.write() as session:
            row = leases.renew(session, lease, allow_cancelled=True)
            if row.state == "running":
                row.state = "queued"
                row.worker_id = None
            return job_record(row)


def _claim(
    session: Session, hardware: Hardware, worker: str | None, job_id: str | None, seconds: float
) -> Lease | None:
    time = now(session)
    _take_back_expired(session, time)
    jobs.settle(session, hardware)
    query = select(JobRow).where(JobRow.state == "queued", JobRow.queue == hardware.isa)
    if job_id is None:
        query = query.join(KeyRow).where(KeyRow.threads <= hardware.threads)
    else:
        query = query.where(JobRow.id == job_id)
    query = query.order_by(*TURN).limit(1)
    row = session.scalar(query.with_for_update(of=JobRow, skip_locked=True))
    if row is None:
        return None
    row.state = "running"
    row.attempt += 1
    row.ending = None
    row.worker_id = worker
    row.chip = hardware.chip
    row.started_at = row.started_at or time
    row.renewed_at = time
    row.expires_at = time + seconds
    if winner := winners.present(session, row):
        winners.adopt(row, winner)
    return Lease(job_record(row), seconds)


def _take_back_expired(session: Session, time: float) -> None:
    expired = select(JobRow).where(JobRow.state == "running", JobRow.expires_at <= time)
    for row in session.scalars(expired.with_for_update(of=JobRow, skip_locked=True)).all():
        row.lost_leases += 1
        row.worker_id = None
        if row.lost_leases < LOST_LEASE_LIMIT:
            row.state = "queued"
        else:
            row.state = "failed"
            row.error = f"{row.lost_leases} workers died or stopped answering while they ran this job"
            row.finished_at = time
