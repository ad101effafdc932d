"""Jobs, as those who ask for them see them. `queue` has the workers' side."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, and_, exists, func, select
from sqlalchemy.orm import Session

from loopwright_store import idempotency, keys, turns
from loopwright_store.database import Database, now
from loopwright_store.errors import QueueFullError, StoreError
from loopwright_store.key import Hardware, Key, digest
from loopwright_store.models.base import moment
from loopwright_store.models.jobs import IS_LIVE, PRIORITY_LIMIT, TURN, JobRow, SampleRow
from loopwright_store.models.kernels import KeyRow, OperatorRow, WinnerRow
from loopwright_store.paging import newest_first
from loopwright_store.records import LIVE_STATES, Best, Job, JobRequest, JobState, Page
from loopwright_store.succession import IS_PRESENT


@dataclass(frozen=True, slots=True)
class Jobs:
    _database: Database

    def submit(self, request: JobRequest, *, idempotency_key: str | None = None, most_queued: int | None = None) -> Job:
        """Queue a job for an operator that has been added.

        A live job with the same key, ranges, inputs, search and starts is shared instead, at the larger budget and
        priority. A key that the owner has used gives the job that it gave then, or raises `IdempotencyError`. If a new
        job is needed and the owner has `most_queued` waiting, it raises `QueueFullError`.
        """
        sample = _sample_digest(request)
        with self._database.write() as session:
            if idempotency_key is None:
                return job_record(submit(session, request, most_queued))
            row = idempotency.recall(session, idempotency_key, request, sample)
            if row is None:
                row = submit(session, request, most_queued)
                idempotency.remember(session, idempotency_key, request, sample, row)
            return job_record(row)

    def get(self, job_id: str) -> Job | None:
        with self._database.read() as session:
            row = session.scalar(select(JobRow).where(JobRow.id == job_id))
            return None if row is None else job_record(row)

    def page(
        self,
        *,
        id: Sequence[str] | None = None,
        state: JobState | None = None,
        operator: str | None = None,
        target: str | None = None,
        name: str | None = None,
        cursor: int | None = None,
        limit: int = 100,
    ) -> Page[Job]:
        """Newest first. `name` is any part of one, in either case."""
        filters = ((JobRow.operator_id, operator), (JobRow.state, state))
        query = newest_first(select(JobRow), JobRow.serial, filters).limit(limit + 1)
        if cursor is not None:
            query = query.where(JobRow.serial < cursor)
        if id:
            query = query.where(JobRow.id.in_(id))
        if target is not None:
            query = query.where(JobRow.key.has(keys.is_for(target)))
        if name is not None:
            query = query.where(JobRow.name.icontains(name, autoescape=True))
        with self._database.read() as session:
            rows = session.scalars(query).all()
            return Page(tuple(map(job_record, rows[:limit])), rows[limit - 1].serial if len(rows) > limit else None)

    def inputs(self, job_id: str) -> bytes | None:
        """The job's sample inputs, as they were given."""
        with self._database.read() as session:
            return session.scalar(select(SampleRow.data).join(JobRow).where(JobRow.id == job_id))

    def extend(self, job_id: str, seconds: float, most_seconds: float) -> Job | None:
        """Add to a live job's budget, up to `most_seconds` in all. One that has ended stays as it is."""
        with self._database.write() as session:
            row = lock(session, job_id)
            if row is not None and row.state in LIVE_STATES:
                row.budget_seconds = max(row.budget_seconds, min(row.budget_seconds + seconds, most_seconds))
            return None if row is None else job_record(row)

    def cancel(self, job_id: str) -> Job | None:
        """End a live job at once, keeping its trials and winners. One that has ended stays as it is."""
        with self._database.write() as session:
            row = lock(session, job_id)
            if row is not None and row.state in LIVE_STATES:
                turns.move(session, row, "cancelled")
            return None if row is None else job_record(row)


def lock(session: Session, job_id: str) -> JobRow | None:
    return session.scalar(select(JobRow).where(JobRow.id == job_id).with_for_update(of=JobRow))


def submit(session: Session, request: JobRequest, most_queued: int | None = None) -> JobRow:
    key = request.key
    sample = _sample_digest(request)
    request_digest = _request_digest(key, request.ranges, sample, request.search, request.starts)
    priority = bounded(request.priority)
    if row := _live_job(session, request_digest):
        share(session, row, request)
        return row
    if most_queued is not None and _count_queued(session, request.owner) >= most_queued:
        raise QueueFullError(f"the limit of {most_queued} queued jobs is reached; wait for some, or cancel them")
    operator = session.get(OperatorRow, key.operator)
    if operator is None:
        raise StoreError(f"operator {key.operator} is unknown; add it before its jobs")
    if sample is not None and session.get(SampleRow, sample) is None:
        session.add(SampleRow(sha256=sample, data=request.inputs))
        session.flush()
    time, key_row = now(session), keys.intern(session, key)
    row = JobRow(
        id=secrets.token_hex(8),
        request=request_digest,
        operator_id=key.operator,
        key=key_row,
        chip=key.chip,
        queue=key.isa if key.is_settled else None,
        state="queued",
        priority=priority,
        budget_seconds=request.budget_seconds,
        created_at=time,
        queued_at=time,
        ranges=dict(request.ranges),
        sample=sample,
        name=request.name or operator.name,
        source=request.source,
        search=dict(request.search),
        weights=_stored_weights(request),
        owner=request.owner,
        starts=list(request.starts),
        failures={},
        memory_bytes=0,
        # Background work on a key that has a kernel, such as a large import, must not hold up other jobs.
        urgent=priority >= 0 or not _has_winner(session, key_row),
    )
    session.add(row)
    session.flush()
    turns.move(session, row, "queued")
    return row


def share(session: Session, row: JobRow, request: JobRequest) -> None:
    """Have a live job, whose row is locked, serve this request too."""
    row.budget_seconds = max(row.budget_seconds, request.budget_seconds)
    row.weights = {**row.weights, **_stored_weights(request)}
    hasten(session, row, bounded(request.priority))


def has_hints_of(row: JobRow, request: JobRequest) -> bool:
    """The same ranges of values, sample inputs and settings of the search."""
    ranges = {name: list(bounds) for name, bounds in request.ranges.items()}
    return (row.ranges, row.sample, row.search) == (ranges, _sample_digest(request), request.search)


def bounded(priority: int) -> int:
    return max(-PRIORITY_LIMIT, min(priority, PRIORITY_LIMIT))


def hasten(session: Session, row: JobRow, priority: int) -> None:
    """Raise the priority of a live job, whose row is locked."""
    if priority > row.priority:
        row.priority = priority
        turns.move(session, row, row.state)


def is_open_for(hardware: Hardware) -> ColumnElement[bool]:
    """A condition on jobs joined with their keys: they wait for hardware, and this fits."""
    fits = and_(KeyRow.isa.in_((hardware.isa, hardware.family)), KeyRow.threads <= hardware.threads)
    return and_(JobRow.state == "queued", JobRow.queue.is_(None), fits)


def settle(session: Session, hardware: Hardware, job_id: str | None = None) -> None:
    """Give this hardware to every job whose key is open and fits it; or, with `job_id`, to that job only."""
    waiting = select(JobRow).join(KeyRow).where(is_open_for(hardware)).order_by(*TURN)
    if job_id is not None:
        waiting = waiting.where(JobRow.id == job_id)
    for row in session.scalars(waiting.with_for_update(of=JobRow)).all():
        key = row.key.value(row.chip).settled_by(hardware)
        row.key = keys.intern(session, key)
        row.queue = key.isa
        # The job may now equal another. Both ids have been handed out, so both run, and the other takes the sharers.
        request_digest = _request_digest(key, row.ranges, row.sample, row.search, row.starts)
        if _live_job(session, request_digest) is None:
            row.request = request_digest
        turns.move(session, row, "queued")


def job_record(row: JobRow) -> Job:
    best = None
    if row.best_artifact is not None and row.best_seconds is not None and row.best_schedule is not None:
        best = Best(row.best_artifact, row.best_seconds, row.best_schedule)
    return Job(
        id=row.id,
        key=row.key.value(row.chip),
        name=row.name,
        source=row.source,
        state=row.state,
        priority=row.priority,
        budget_seconds=row.budget_seconds,
        spent_seconds=row.spent_seconds,
        ranges={name: (low, high) for name, (low, high) in row.ranges.items()},
        has_inputs=row.sample is not None,
        search=row.search,
        weights={name: dict(pairs) for name, pairs in row.weights.items()},
        owner=row.owner,
        starts=tuple(row.starts),
        attempt=row.attempt,
        worker=row.worker_id,
        trials=row.trials,
        failures=row.failures,
        best=best,
        plain_seconds=row.plain_seconds,
        default_seconds=row.default_seconds,
        error=row.error,
        ending=row.ending,
        created_at=moment(row.created_at),
        started_at=None if row.started_at is None else moment(row.started_at),
        finished_at=None if row.finished_at is None else moment(row.finished_at),
        memory_bytes=row.memory_bytes,
    )


def _live_job(session: Session, request_digest: str) -> JobRow | None:
    return session.scalar(select(JobRow).where(JobRow.request == request_digest, IS_LIVE).with_for_update(of=JobRow))


def _has_winner(session: Session, key: KeyRow) -> bool:
    return session.scalars(select(exists().where(WinnerRow.key_id == key.id, IS_PRESENT))).one()


def _count_queued(session: Session, owner: str | None) -> int:
    return session.scalars(select(func.count()).where(JobRow.owner == owner, JobRow.state == "queued")).one()


def _stored_weights(request: JobRequest) -> dict[str, list[tuple[int, float]]]:
    return {name: sorted(pairs.items()) for name, pairs in request.weights.items()}


def _sample_digest(request: JobRequest) -> str | None:
    return None if request.inputs is None else hashlib.sha256(request.inputs).hexdigest()


def _request_digest(
    key: Key,
    ranges: Mapping[str, Sequence[float]],
    sample: str | None,
    search: Mapping[str, object],
    starts: Sequence[str],
) -> str:
    bounds = {name: [float(bound) for bound in pair] for name, pair in ranges.items()}
    # Parts that are left out when empty keep the digests of earlier releases valid.
    return digest(key.problem, key.isa, key.threads, bounds, sample, *filter(None, (search, list(starts))))
