"""The job that answers a miss. One is queued only if no other is worth waiting for, or has just failed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

from sqlalchemy import delete, exists, func, or_, select
from sqlalchemy.orm import Session

from loopwright_store import jobs, keys, winners
from loopwright_store.database import Database, now
from loopwright_store.errors import QueueFullError
from loopwright_store.key import Key
from loopwright_store.models.jobs import IS_LIVE, JobRow
from loopwright_store.models.kernels import KeyRow, MissRow
from loopwright_store.records import LIVE_STATES, Job, JobRequest

MOST_MISS_JOBS: Final = 64
"""Live jobs that misses have queued for one operator, with the same constants, numerics and hardware."""

_RECENT_SECONDS: Final = 10 * 60
_RECENT_MISSES: Final = 64
_MEMORY_SECONDS: Final = 3 * 60 * 60
"""How long a failure counts."""


@dataclass(frozen=True, slots=True)
class EarlierMiss:
    """The key of the job that it queued, and which of its sizes were widened."""

    key: Key
    widened: tuple[str, ...]


Widen: TypeAlias = Callable[[Sequence[EarlierMiss]], JobRequest]
"""From the latest misses that differ from this one only in sizes, the job to queue for it."""


@dataclass(frozen=True, slots=True)
class Misses:
    _database: Database

    def ensure(
        self, request: JobRequest, retry_seconds: float, *, widen: Widen | None = None, most_queued: int | None = None
    ) -> Job:
        """The job to wait for. Without `widen` it has the request's very sizes; otherwise any that cover them.

        A live job that is shared gets the request's priority, if that is higher.

        A job that failed is the answer for `retry_seconds`, and twice as long after each further failure. Raises
        `QueueFullError` at the owner's cap, or at that on an operator's misses.
        """
        exact = widen is None
        while True:
            # Most misses find their job here, and take no lock.
            with self._database.read() as session:
                row = _answering_job(session, request, retry_seconds, exact)
                if row and not exact and _failed_for_its_breadth(session, row, request.key):
                    exact = True
                    continue
                if row and not _is_too_patient(session, row, request):
                    return jobs.job_record(row)
                earlier = _earlier_misses(session, request.key)
            # Widening consults the compiler, which is too slow to do under a lock.
            chosen = widen(earlier) if widen and not exact else request
            with self._database.write() as session:
                if row := _answering_job(session, request, retry_seconds, exact):
                    if _is_too_patient(session, row, request):
                        session.refresh(row, with_for_update={"of": JobRow})
                        jobs.hasten(session, row, jobs.bounded(request.priority))
                    return jobs.job_record(row)
                if exact or _earlier_misses(session, request.key) == earlier:
                    return jobs.job_record(_queue(session, request.key, chosen, most_queued))


def _answering_job(session: Session, request: JobRequest, retry_seconds: float, exact: bool) -> JobRow | None:
    key, time = request.key, now(session)
    outlines = [key.outline(key.ranged)] if exact else keys.outlines(session.execute, [key])[0]

    def serves(other: Key) -> bool:
        return key.could_become(other) and (other.sizes == key.sizes if exact else other.covers(key))

    key_rows = session.scalars(select(KeyRow).where(KeyRow.outline.in_(outlines)))
    key_of = {row.id: other for row in key_rows if serves(other := row.value(None))}
    # States are tested below: in SQL, the planner might walk all jobs in a state instead of these keys'.
    query = select(JobRow).where(JobRow.key_id.in_(key_of))
    query = query.where(func.coalesce(JobRow.finished_at, time) > time - _MEMORY_SECONDS)
    rows = sorted(session.scalars(query), key=lambda row: (key_of[row.key_id].breadth, -row.serial))
    for row in rows:
        other = key_of[row.key_id]
        if row.state == "running" or (row.state == "queued" and (other.isa, other.threads) == (key.isa, key.threads)):
            return row
    # Since the caller missed, a job may have ended with a winner.
    if winner := next((each for each in winners.covering(session.execute, [key])[0] if serves(each.key)), None):
        return session.scalar(select(JobRow).where(JobRow.id == winner.job))

    # Sizes of its own are a luxury where a range will do, so there a cancelled job is not queued again either.
    ends = ("failed", "cancelled") if exact else ("failed",)
    of_misses = set(session.scalars(select(MissRow.job_id).where(MissRow.kin == key.kin))) if rows else set()
    failed = [
        row
        for row in rows
        if row.state in ends
        and jobs.has_hints_of(row, request)  # Others may be just what a failed job lacked.
        # A range that someone submitted may have failed for its breadth alone.
        and (key_of[row.key_id].sizes == key.sizes or row.id in of_misses)
    ]
    latest = max(failed, key=lambda row: row.finished_at or 0.0, default=None)
    if latest and time - (latest.finished_at or 0.0) < retry_seconds * 2 ** min(len(failed) - 1, 4):
        return latest
    return None


def _is_too_patient(session: Session, row: JobRow, request: JobRequest) -> bool:
    """A storm's range is background work for ordinary misses, so only one that asks for haste raises it."""
    if row.state not in LIVE_STATES or jobs.bounded(request.priority) <= row.priority:
        return False
    return request.priority > 0 or not session.scalar(select(MissRow.widened).filter_by(job_id=row.id))


def _failed_for_its_breadth(session: Session, row: JobRow, key: Key) -> bool:
    """As far as one can tell: it is a range that failed, whereas the last job for just the sizes of a miss did not."""
    if row.state != "failed" or row.key.value(None).sizes == key.sizes:
        return False
    query = select(MissRow.widened, JobRow.state).join_from(MissRow, JobRow).where(MissRow.kin == key.kin)
    rows = session.execute(query.order_by(JobRow.serial.desc()))
    ends = [state for widened, state in rows if not widened and state in ("succeeded", "failed")]
    return ends[:1] == ["succeeded"]


def _earlier_misses(session: Session, key: Key) -> list[EarlierMiss]:
    is_recent = or_(JobRow.finished_at.is_(None), JobRow.finished_at > now(session) - _RECENT_SECONDS)
    query = select(KeyRow, MissRow.widened).join_from(MissRow, JobRow).join(KeyRow, KeyRow.id == JobRow.key_id)
    rows = session.execute(query.where(MissRow.kin == key.kin, is_recent).order_by(JobRow.serial.desc()))
    earlier = [EarlierMiss(row.value(None), tuple(widened)) for row, widened in rows]
    return [miss for miss in earlier if key.could_become(miss.key)][:_RECENT_MISSES]


def _queue(session: Session, missed: Key, request: JobRequest, most_queued: int | None) -> JobRow:
    of_kin, its_job = MissRow.kin == missed.kin, JobRow.id == MissRow.job_id
    is_forgotten = exists().where(its_job, JobRow.finished_at < now(session) - _MEMORY_SECONDS)
    session.execute(delete(MissRow).where(of_kin, is_forgotten), execution_options={"synchronize_session": False})
    query = select(KeyRow).select_from(MissRow).join(JobRow).join(KeyRow, KeyRow.id == JobRow.key_id)
    # Jobs that wait for other hardware may wait for ever.
    live = sum(missed.could_become(row.value(None)) for row in session.scalars(query.where(of_kin, IS_LIVE)))
    if live >= MOST_MISS_JOBS:
        raise QueueFullError(
            f"misses have queued {live} jobs for this operator, which is the limit; ask again when some have ended, "
            "or submit one job for a range of sizes"
        )
    row = jobs.submit(session, request, most_queued)
    widened = [name for name in request.key.ranged if request.key.sizes[name] != missed.sizes[name]]
    session.merge(MissRow(job_id=row.id, kin=missed.kin, widened=widened))
    return row
