"""Removing what is of no more use. Jobs, and every kernel that has ever won, stay for good."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from sqlalchemy import ColumnElement, and_, delete, exists, func, or_, select, update
from sqlalchemy.orm import QueryableAttribute, Session, aliased

from loopwright_store.database import Database, now
from loopwright_store.models.access import SignatureRow
from loopwright_store.models.jobs import IdempotencyRow, JobRow, SampleRow, TrialRow, WorkerRow
from loopwright_store.models.kernels import ArtifactRow, WinnerRow
from loopwright_store.records import LIVE_STATES

IDEMPOTENCY_SECONDS: Final = 24 * 60 * 60
"""An idempotency key is honoured for at least this long, whatever age is asked for."""

_BATCH_ROWS = 1000
_BATCH_BLOBS: Final = 8


@dataclass(frozen=True, slots=True)
class Collected:
    """How many of each were removed, or would be."""

    trials: int
    artifacts: int
    samples: int
    idempotency_keys: int
    deliveries: int
    workers: int


@dataclass(frozen=True, slots=True)
class Garbage:
    _database: Database

    def collect(self, older_than_seconds: float, *, dry_run: bool = False) -> Collected:
        """Works in many short transactions, so that workers go on meanwhile, and it may be stopped at any point."""
        with self._database.read() as session:
            time = now(session)
        cutoff = time - older_than_seconds
        sweep = partial(self._sweep, dry_run)
        is_expired = IdempotencyRow.created_at <= min(cutoff, time - IDEMPOTENCY_SECONDS)
        is_gone = and_(WorkerRow.expires_at <= time, WorkerRow.heartbeat_at <= cutoff)
        ended = self._database.delivery.ended()
        return Collected(
            trials=sweep(TrialRow.id, _is_old_trial(cutoff)),
            artifacts=sweep(ArtifactRow.sha256, _never_won(cutoff), _drop_signatures),
            samples=sweep(SampleRow.sha256, _is_unused_sample(cutoff), _detach_samples),
            idempotency_keys=sweep(IdempotencyRow.id, is_expired),
            deliveries=0 if ended is None else sweep(*ended),
            workers=sweep(WorkerRow.id, is_gone),
        )

    def _sweep(
        self,
        dry_run: bool,
        name: ColumnElement[Any] | QueryableAttribute[Any],
        is_garbage: ColumnElement[bool],
        let_go_of_blobs: Callable[[Session, Sequence[str]], None] | None = None,
    ) -> int:
        """Remove the rows of the table whose primary key is `name`."""
        garbage = select(name).where(is_garbage)
        if dry_run:
            return int(self._database.query(select(func.count()).select_from(garbage.subquery()))[0][0])
        batch = garbage.order_by(name).limit(_BATCH_BLOBS if let_go_of_blobs else _BATCH_ROWS)
        removed, remaining = 0, batch
        # The search, which may be long, holds no lock. So each row is judged again before it goes.
        while found := [row[0] for row in self._database.query(remaining)]:
            with self._database.write() as session:
                doomed = session.scalars(garbage.where(name.in_(found))).all()
                if let_go_of_blobs:
                    let_go_of_blobs(session, doomed)
                session.connection().execute(delete(name.table).where(name.in_(doomed)))
            removed += len(doomed)
            remaining = batch.where(name > found[-1])
        return removed


def _is_old_trial(cutoff: float) -> ColumnElement[bool]:
    """A live job goes on from all trials of its key, and a winner's own trial starts the search of similar jobs."""
    sibling = aliased(JobRow)
    return and_(
        exists().where(JobRow.id == TrialRow.job_id, JobRow.finished_at <= cutoff),
        ~exists().where(sibling.key_id == TrialRow.key_id, sibling.finished_at.is_(None)),
        ~exists().where(
            WinnerRow.key_id == TrialRow.key_id, WinnerRow.job_id == TrialRow.job_id, WinnerRow.trial == TrialRow.number
        ),
    )


def _never_won(cutoff: float) -> ColumnElement[bool]:
    """A job's best has always won."""
    return and_(ArtifactRow.created_at <= cutoff, ~exists().where(WinnerRow.artifact_sha256 == ArtifactRow.sha256))


def _is_unused_sample(cutoff: float) -> ColumnElement[bool]:
    """After an upgrade, a winner is checked again on the samples of the job that found it."""
    has_won = exists().where(WinnerRow.key_id == JobRow.key_id, WinnerRow.job_id == JobRow.id)
    is_needed = or_(JobRow.state.in_(LIVE_STATES), JobRow.finished_at > cutoff, has_won)
    return ~exists().where(JobRow.sample == SampleRow.sha256, is_needed)


def _drop_signatures(session: Session, artifacts: Sequence[str]) -> None:
    session.execute(delete(SignatureRow).where(SignatureRow.artifact.in_(artifacts)))


def _detach_samples(session: Session, samples: Sequence[str]) -> None:
    session.execute(update(JobRow).where(JobRow.sample.in_(samples)).values(sample=None))
