"""Trials, each saved as it ends."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import ColumnElement, and_, func, literal, null, select

from loopwright_store import keys, leases
from loopwright_store.database import Database
from loopwright_store.key import Key
from loopwright_store.models.base import SERIAL, storable
from loopwright_store.models.jobs import TrialRow
from loopwright_store.models.kernels import KeyRow
from loopwright_store.records import Lease, Outcome, Page, Trial, TrialPoint, TrialResult


@dataclass(frozen=True, slots=True)
class Trials:
    _database: Database

    def add(self, lease: Lease, result: TrialResult) -> Trial:
        """Save a trial under the job's next number. Raises `LeaseLostError`."""
        with self._database.write_locked_rows() as session:
            job = leases.renew(session, lease)
            job.trials += 1
            if result.outcome != "measured":
                job.failures = {**job.failures, result.outcome: job.failures.get(result.outcome, 0) + 1}
            row = TrialRow(
                job_id=job.id,
                number=job.trials,
                key_id=job.key_id,
                chip=job.chip,
                outcome=result.outcome,
                seconds=result.seconds,
                elapsed_seconds=job.spent_seconds,
                binary_hash=result.binary,
                compiler_version=result.compiler_version,
                knobs=dict(result.knobs),
                schedule=result.schedule,
                detail=storable(result.detail),
                relative_time=result.relative_time,
                duration_seconds=result.duration_seconds,
            )
            session.add(row)
            return _record(row)

    def page(
        self, job_id: str, *, outcome: Outcome | None = None, cursor: int | None = None, limit: int = 100
    ) -> Page[Trial]:
        """A job's trials in order. The cursor is the number of the last one seen."""
        query = select(TrialRow).where(TrialRow.job_id == job_id, TrialRow.number > literal(cursor or 0, SERIAL))
        if outcome is not None:
            query = query.where(TrialRow.outcome == outcome)
        with self._database.read() as session:
            rows = session.scalars(query.order_by(TrialRow.number).limit(limit + 1)).all()
            return Page(tuple(map(_record, rows[:limit])), rows[limit - 1].number if len(rows) > limit else None)

    def points(self, job_id: str, knob: str | None = None) -> list[TrialPoint]:
        """All of a job's trials, in order."""
        trial = TrialRow.__table__.c
        value = null() if knob is None else trial.knobs[knob].as_string()
        query = select(trial.number, trial.elapsed_seconds, trial.outcome, trial.seconds, trial.relative_time, value)
        rows = self._database.query(query.where(trial.job_id == job_id).order_by(trial.number))
        return list(map(TrialPoint._make, rows))

    def knobs(self, job_id: str, limit: int) -> list[tuple[Mapping[str, int | str], float]]:
        """Those of a job's latest trials that have a relative time, each with that time."""
        trial = TrialRow.__table__.c
        timed = trial.job_id == job_id, trial.outcome == "measured", trial.relative_time > 0
        query = select(trial.knobs, trial.relative_time).where(*timed).order_by(trial.number.desc()).limit(limit)
        return [(knobs, time) for knobs, time in self._database.query(query)]

    def history(self, key: Key, limit: int = 10_000) -> tuple[Trial, ...]:
        """The latest trials of all jobs with this key, oldest first. If it names a chip, only those run there."""
        query = select(TrialRow).join(KeyRow).where(_belongs_to(key))
        with self._database.read() as session:
            return tuple(map(_record, session.scalars(query.order_by(TrialRow.id.desc()).limit(limit))))[::-1]

    def count(self, key: Key) -> int:
        """The length of that history, with no limit."""
        query = select(func.count(TrialRow.id)).join(KeyRow).where(_belongs_to(key))
        with self._database.read() as session:
            return session.scalars(query).one()


def _belongs_to(key: Key) -> ColumnElement[bool]:
    return keys.is_key(key) if key.chip is None else and_(keys.is_key(key), TrialRow.chip == key.chip)


def _record(row: TrialRow) -> Trial:
    result = TrialResult(
        row.schedule,
        row.knobs,
        row.outcome,
        row.seconds,
        row.detail,
        row.binary_hash,
        row.compiler_version,
        row.relative_time,
        row.duration_seconds,
    )
    return Trial(row.job_id, row.number, row.elapsed_seconds, result)
