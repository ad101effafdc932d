"""The best kernel for each key and chip, and those that came before it."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import ColumnElement, Select, and_, bindparam, false, or_, select
from sqlalchemy.orm import Session

from loopwright_store import artifacts, keys, leases, revocations, succession
from loopwright_store.database import Database, now
from loopwright_store.key import Key
from loopwright_store.models.access import SignatureRow
from loopwright_store.models.base import moment
from loopwright_store.models.jobs import JobRow, TrialRow
from loopwright_store.models.kernels import ArtifactRow, KeyRow, OperatorRow, WinnerRow
from loopwright_store.paging import Filter, newest_first
from loopwright_store.records import Challenger, Lease, Page, Precedent, Winner
from loopwright_store.succession import IS_PRESENT, IS_REVOKED


def _selection(is_revoked: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    """Plain columns: making objects of them would cost a resolve more than its query does."""
    winner, key = WinnerRow.__table__.c, KeyRow.__table__.c
    return (
        select(*winner, key.outline, key.sizes, key.isa, key.threads, key.constant, key.numerics)
        .add_columns(ArtifactRow.compiler_version, SignatureRow.signature, is_revoked.label("is_revoked"))
        .join_from(WinnerRow, KeyRow)
        .join_from(WinnerRow, ArtifactRow)
        .outerjoin(SignatureRow, SignatureRow.artifact == WinnerRow.artifact_sha256)
    )


_ALL: Final = _selection(IS_REVOKED)
_PRESENT: Final = _selection(false()).where(IS_PRESENT)
_UNDER_OUTLINES: Final = _PRESENT.where(KeyRow.outline.in_(bindparam("outlines", expanding=True)))
_OUTLINES_STEP: Final = 4


@dataclass(frozen=True, slots=True)
class Winners:
    _database: Database

    def get(self, key: Key) -> Winner | None:
        """The held winner, or else the one on the key's own chip, or else the latest on another."""
        return next(iter(self.matching(key)), None)

    def matching(self, key: Key) -> tuple[Winner, ...]:
        """The present winners of a key, or of all that an open key could become, in that order."""
        with self._database.read() as session:
            return _ranked(key, map(_record, session.execute(_PRESENT.where(keys.could_settle(key)))))

    def covering(self, key: Key) -> tuple[Winner, ...]:
        """Those and the winners of ranges that cover its sizes: held ones first, then the narrowest, then by chip."""
        return self.covering_each([key])[0]

    def covering_each(self, wanted: Sequence[Key]) -> list[tuple[Winner, ...]]:
        """For any number of keys, in two queries."""
        return covering(self._database.query, wanted) if wanted else []

    def history(self, key: Key) -> tuple[Winner, ...]:
        """Every winner that the key has had, on any chip, latest first."""
        with self._database.read() as session:
            query = _ALL.where(keys.could_settle(key)).order_by(WinnerRow.id.desc())
            return tuple(map(_record, session.execute(query)))

    def history_page(self, key: Key, *, cursor: int | None = None, limit: int = 100) -> Page[Winner]:
        return self._page(_ALL.where(keys.could_settle(key)), cursor, limit)

    def page(
        self,
        *,
        operator: str | None = None,
        held: bool | None = None,
        target: str | None = None,
        name: str | None = None,
        cursor: int | None = None,
        limit: int = 100,
    ) -> Page[Winner]:
        """The present winners of all keys, latest first. `name` is any part of their operator's, in either case."""
        query = _PRESENT if target is None else _PRESENT.where(keys.is_for(target))
        if name is not None:
            named = select(OperatorRow.id).where(OperatorRow.name.icontains(name, autoescape=True))
            query = query.where(WinnerRow.operator_id.in_(named))
        return self._page(query, cursor, limit, (WinnerRow.operator_id, operator), (WinnerRow.held, held))

    def numbered(self, winner_id: int) -> Winner | None:
        """Present or not."""
        rows = self._database.query(_ALL.where(WinnerRow.id == winner_id))
        return _record(rows[0]) if rows else None

    def precedents(self, key: Key, *, same_operator: bool, limit: int) -> tuple[Precedent, ...]:
        """The latest present winners on the key's instruction set: of its operator, or else of all the others."""
        is_same = WinnerRow.operator_id == key.operator
        query = (
            select(KeyRow, WinnerRow.chip, TrialRow.knobs)
            .join_from(WinnerRow, KeyRow)
            .outerjoin(TrialRow, and_(TrialRow.job_id == WinnerRow.job_id, TrialRow.number == WinnerRow.trial))
            .where(IS_PRESENT, KeyRow.isa == key.isa, is_same if same_operator else ~is_same)
        )
        with self._database.read() as session:
            rows = session.execute(query.order_by(WinnerRow.id.desc()).limit(limit))
            return tuple(Precedent(row.value(chip), knobs or {}) for row, chip, knobs in rows)

    def promote(self, lease: Lease, challenger: Challenger, *, replaces: Winner | None) -> Winner | None:
        """Store a kernel as the winner for the job's key and chip, and as the job's best.

        `replaces` is what `get` gave for the job's key, and the challenger beat. If that is no longer the winner, or
        was held, or the key is held on any chip, the challenger is dropped, and the answer is None: `get` again. A
        winner of another chip keeps its place there. Raises `LeaseLostError` or `RevokedError`.
        """
        sha256 = hashlib.sha256(challenger.artifact).hexdigest()
        with self._database.write() as session:
            job = leases.renew(session, lease)
            revocations.check(session, challenger.compiler_version, sha256)
            beaten = replaces if replaces is not None and replaces.key.chip == job.chip else None
            if incumbent := present(session, job):
                if beaten is None or beaten.id != incumbent.id or beaten.held or incumbent.held:
                    adopt(job, incumbent)
                    return None
                succession.unseat(session, WinnerRow.id == incumbent.id)
            artifacts.intern(session, sha256, challenger.artifact, challenger.compiler_version)
            row = WinnerRow(
                key_id=job.key_id,
                operator_id=job.operator_id,
                chip=job.chip,
                artifact_sha256=sha256,
                checked_by=challenger.compiler_version,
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
            return record_of(session, row.id)

    def withdraw(self, lease: Lease, winner: Winner) -> None:
        """Revoke a kernel that has failed a check, held or not. Raises `LeaseLostError`.

        No earlier winner takes its place, since it may well have the same fault. The job goes on to find one.
        """
        with self._database.write() as session:
            job = leases.renew(session, lease)
            revocations.revoke_artifact(session, winner.artifact, f"it failed a check in job {job.id}", fall_back=False)

    def _page(self, query: Select[*tuple[Any, ...]], cursor: int | None, limit: int, *filters: Filter) -> Page[Winner]:
        if cursor is not None:
            query = query.where(WinnerRow.id < cursor)
        with self._database.read() as session:
            rows = session.execute(newest_first(query, WinnerRow.id, filters).limit(limit + 1)).all()
            return Page(tuple(map(_record, rows[:limit])), rows[limit - 1].id if len(rows) > limit else None)


def covering(run: keys.Run, wanted: Sequence[Key]) -> list[tuple[Winner, ...]]:
    outlines_of = keys.outlines(run, wanted)
    outlines = [*{outline for each in outlines_of for outline in each}]
    # With few different lengths, the database keeps a plan for each.
    outlines += [""] * (-len(outlines) % _OUTLINES_STEP)
    under: dict[str, list[Winner]] = defaultdict(list)
    for row in run(_UNDER_OUTLINES, {"outlines": outlines}):
        under[row.outline].append(_record(row))
    found = (
        (key, [each for outline in own for each in under[outline]])
        for key, own in zip(wanted, outlines_of, strict=True)
    )
    return [
        _ranked(key, (each for each in near if key.could_become(each.key) and each.key.covers(key)))
        for key, near in found
    ]


def present(session: Session, job: JobRow) -> WinnerRow | None:
    """The held winner of the job's key, or else the one on the job's chip."""
    query = select(WinnerRow).where(WinnerRow.key_id == job.key.id, IS_PRESENT)
    query = query.where(or_(WinnerRow.held, WinnerRow.chip == job.chip))
    return session.scalar(query.order_by(WinnerRow.held.desc()).limit(1))


def adopt(job: JobRow, winner: WinnerRow) -> None:
    """Make a winner the job's best. If it is already, the job may have a fresher time for it."""
    if job.best_artifact != winner.artifact_sha256:
        job.best_artifact = winner.artifact_sha256
        job.best_seconds = winner.seconds
        job.best_schedule = winner.schedule


def record_of(session: Session, winner_id: int) -> Winner:
    return _record(session.execute(_ALL.where(WinnerRow.id == winner_id)).one())


def _ranked(key: Key, winners: Iterable[Winner]) -> tuple[Winner, ...]:
    return tuple(
        sorted(winners, key=lambda each: (not each.held, each.key.breadth, each.key.chip != key.chip, -each.id))
    )


def _record(row: Any) -> Winner:
    return Winner(
        id=row.id,
        key=Key(row.operator_id, row.sizes, row.isa, row.threads, row.constant, row.numerics, row.chip),
        artifact=row.artifact_sha256,
        compiler_version=row.compiler_version,
        schedule=row.schedule,
        seconds=row.seconds,
        evidence=row.evidence,
        job=row.job_id,
        trial=row.trial,
        held=row.held,
        created_at=moment(row.created_at),
        state="present" if row.replaced_at is None else "revoked" if row.is_revoked else "replaced",
        signature=row.signature,
    )
