"""The best kernel for each key and chip, and those that came before it."""

from dataclasses import dataclass

from sqlalchemy import and_, select, update
from sqlalchemy.orm import Session

from loopwright_store import artifacts, keys, leases
from loopwright_store.database import Database, now
from loopwright_store.key import Key
from loopwright_store.models.base import moment
from loopwright_store.models.jobs import JobRow, TrialRow
from loopwright_store.models.kernels import KeyRow, WinnerRow
from loopwright_store.records import Challenger, Lease, Precedent, Winner


@dataclass(frozen=True, slots=True)
class Winners:
    _database: Database

    def get(self, key: Key) -> Winner | None:
        """The winner on the key's own chip, or else the latest on another."""
        return next(iter(self.matching(key)), None)

    def matching(self, key: Key) -> tuple[Winner, ...]:
        """The present winners of a key, or of all that an open key could become: its chip first, then the latest."""
        query = select(WinnerRow).join(KeyRow).where(keys.could_settle(key), WinnerRow.replaced_at.is_(None))
        with self._database.read() as session:
            rows = sorted(session.scalars(query), key=lambda row: (row.chip != key.chip, -row.id))
            return tuple(map(_record, rows))

    def history(self, key: Key) -> tuple[Winner, ...]:
        """Every winner that the key has had, on any chip, latest first."""
        query = select(WinnerRow).join(KeyRow).where(keys.is_key(key)).order_by(WinnerRow.id.desc())
        with self._database.read() as session:
            return tuple(map(_record, session.scalars(query)))

    def precedents(self, key: Key, *, same_operator: bool, limit: int) -> tuple[Precedent, ...]:
        """The latest present winners on the key's instruction set: of its operator, or else of all the others."""
        is_same = KeyRow.operator_id == key.operator
        query = (
            select(KeyRow, WinnerRow.chip, TrialRow.knobs)
            .join_from(WinnerRow, KeyRow)
            .outerjoin(TrialRow, and_(TrialRow.job_id == WinnerRow.job_id, TrialRow.number == WinnerRow.trial))
            .where(WinnerRow.replaced_at.is_(None), KeyRow.isa == key.isa, is_same if same_operator else ~is_same)
        )
        with self._database.read() as session:
            rows = session.execute(query.order_by(WinnerRow.id.desc()).limit(limit))
            return tuple(Precedent(row.value(chip), knobs or {}) for row, chip, knobs in rows)

    def promote(self, lease: Lease, challenger: Challenger, *, replaces: Winner | None) -> Winner | None:
        """Store a kernel as the winner for the job's key and chip, and as the job's best.

        `replaces` is what `get` gave for the job's key, and the challenger beat. If that is no longer the winner, or
        is or was held, the challenger is dropped, and the answer is None: `get` again. A winner of another chip keeps
        its place there. Raises `LeaseLostError`.
        """
        with self._database.write() as session:
            job = leases.renew(session, lease)
            incumbent = present(session, job)
            beaten = replaces if replaces is not None and replaces.key.chip == job.chip else None
            if incumbent is not None:
                if beaten is None or beaten.id != incumbent.id or beaten.held or incumbent.held:
                    adopt(job, incumbent)
                    return None
                incumbent.replaced_at = now(session)
                session.flush()
            row = WinnerRow(
                key=job.key,
                chip=job.chip,
                artifact=artifacts.intern(session, challenger.artifact, challenger.compiler_version),
                seconds=challenger.seconds,
                job_id=job.id,
                trial=challenger.trial,
                created_at=now(session),
                schedule=challenger.schedule,
                evidence=dict(challenger.evidence),
            )
            session.add(row)
            session.flush()
            adopt(job, row)
            job.best_seconds = row.seconds
            return _record(row)

    def withdraw(self, lease: Lease, winner: Winner) -> None:
        """Stop serving a kernel that has failed a check: held or not, and on every chip. Raises `LeaseLostError`."""
        with self._database.write() as session:
            key_id = leases.renew(session, lease).key_id
            wins = update(WinnerRow).filter_by(key_id=key_id, artifact_sha256=winner.artifact, replaced_at=None)
            session.execute(wins.values(replaced_at=now(session)))
            bests = update(JobRow).filter_by(key_id=key_id, best_artifact=winner.artifact)
            session.execute(bests.values(best_artifact=None, best_seconds=None, best_schedule=None))

    def hold(self, winner: Winner, held: bool = True) -> bool:
        """Keep a winner in place, or let it be challenged again. False if it has been replaced already."""
        with self._database.write() as session:
            row = session.get(WinnerRow, winner.id, with_for_update={"of": WinnerRow})
            if row is None or row.replaced_at is not None:
                return False
            row.held = held
            return True


def present(session: Session, job: JobRow) -> WinnerRow | None:
    """The winner for the job's key on the job's chip."""
    query = select(WinnerRow).where(WinnerRow.key == job.key, WinnerRow.chip == job.chip)
    return session.scalar(query.where(WinnerRow.replaced_at.is_(None)).with_for_update(of=WinnerRow))


def adopt(job: JobRow, winner: WinnerRow) -> None:
    """Make a winner the job's best. If it is already, the job may have a fresher time for it."""
    if job.best_artifact != winner.artifact_sha256:
        job.best_artifact = winner.artifact_sha256
        job.best_seconds = winner.seconds
        job.best_schedule = winner.schedule


def _record(row: WinnerRow) -> Winner:
    return Winner(
        id=row.id,
        key=row.key.value(row.chip),
        artifact=row.artifact_sha256,
        compiler_version=row.artifact.compiler_version,
        schedule=row.schedule,
        seconds=row.seconds,
        evidence=row.evidence,
        job=row.job_id,
        trial=row.trial,
        held=row.held,
        created_at=moment(row.created_at),
    )
