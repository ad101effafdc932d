"""The gate that every write of a running job goes through."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from loopwright_store import jobs
from loopwright_store.database import database_of
from loopwright_store.errors import JobCancelledError, LeaseLostError
from loopwright_store.models.jobs import JobRow
from loopwright_store.records import Lease


def renew(session: Session, lease: Lease, *, allow_cancelled: bool = False) -> JobRow:
    """Lock the job, charge it the time since its last write, and extend the lease.

    A lease that has run out is still good until another attempt takes over.
    """
    job = lease.job
    row = jobs.lock(session, job.id)
    if row is not None and row.attempt == job.attempt and row.state == "cancelled":
        if allow_cancelled:
            return row
        raise JobCancelledError(f"job {job.id} was cancelled")
    if row is None or row.attempt != job.attempt or row.state != "running" or row.renewed_at is None:
        raise LeaseLostError(f"attempt {job.attempt} no longer holds job {job.id}")
    database = database_of(session)
    time, came_up_at = session.execute(select(database.clock, database.started_at)).one()
    # An outage, a suspended machine or a clock that was set must not use up the budget, or add to it.
    row.spent_seconds += min(max(time - max(row.renewed_at, came_up_at), 0.0), lease.seconds)
    row.renewed_at = time
    row.expires_at = time + lease.seconds
    return row
