"""Artifacts and compiler versions that may never be served again."""

import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Final

from sqlalchemy import ColumnElement, Select, func, or_, select, update
from sqlalchemy.orm import Session

from loopwright_store import succession
from loopwright_store.database import Database, now
from loopwright_store.errors import StoreError
from loopwright_store.models.base import moment, storable
from loopwright_store.models.jobs import JobRow
from loopwright_store.models.kernels import ArtifactRow, RevocationRow, WinnerRow
from loopwright_store.records import Page
from loopwright_store.succession import IS_PRESENT, IS_REVOKED

_BATCH_KEYS = 2000
_PAUSE_SECONDS: Final = 0.11
"""SQLite's writers form no line: each looks again at least every 0.1 s."""


@dataclass(frozen=True, slots=True)
class Revocation:
    """Of an artifact or of a compiler version. `unseated` counts the present winners that it put out of service."""

    artifact: str | None
    compiler_version: str | None
    reason: str
    unseated: int
    created_at: datetime

    def __str__(self) -> str:
        subject = f"artifact {self.artifact}" if self.artifact else f"compiler's version {self.compiler_version}"
        return f"the {subject} is revoked: {self.reason}"


class RevokedError(StoreError):
    """A kernel cannot be served, since it or its compiler's version is revoked."""

    def __init__(self, revocation: Revocation) -> None:
        self.is_version = revocation.compiler_version is not None
        super().__init__(f"{revocation}; upgrade the workers" if self.is_version else str(revocation))


@dataclass(frozen=True, slots=True)
class Revocations:
    """Where a present winner is revoked, the one before it takes its place. Revoking again changes nothing."""

    _database: Database

    def revoke_artifact(self, sha256: str, reason: str) -> Revocation | None:
        """None if no such artifact is stored."""
        with self._database.write() as session:
            if session.get(ArtifactRow, sha256) is None:
                return None
            return revoke_artifact(session, sha256, reason)

    def revoke_version(self, compiler_version: str, reason: str) -> Revocation:
        """All that it has made, and all that it will.

        That may be every winner, so they go a batch at a time while others write. The revocation is stored last, with
        the removal of what has won meanwhile: a revoked artifact is never present, wherever this is cut short.
        """
        is_its = ArtifactRow.compiler_version == compiler_version
        with self._database.read() as session:
            if known := _find(session, compiler_version, None):
                return known
            latest = session.scalar(select(func.max(WinnerRow.id))) or 0
            waiting = sorted(set(session.scalars(_keys_won_by(is_its))))
        remaining, unseated = _keys_won_by(is_its).where(or_(IS_PRESENT, WinnerRow.id > latest)), 0
        while True:
            with self._database.write() as session:
                unseated += _remove(session, is_its, waiting[:_BATCH_KEYS])
                waiting = waiting[_BATCH_KEYS:]
                if not waiting:
                    unseated += _remove(session, is_its, set(session.scalars(remaining)))
                    row = RevocationRow(compiler_version=compiler_version, unseated=unseated)
                    return _find(session, compiler_version, None) or _add(session, row, reason)
            time.sleep(_PAUSE_SECONDS)

    def of(self, sha256: str) -> Revocation | None:
        """Why an artifact is revoked, if it is."""
        version = select(ArtifactRow.compiler_version).where(ArtifactRow.sha256 == sha256).scalar_subquery()
        with self._database.read() as session:
            return _find(session, version, sha256)

    def check(self, compiler_version: str, sha256: str | None = None) -> None:
        """Raise `RevokedError` if this version, or this artifact of it, could not be promoted."""
        with self._database.read() as session:
            check(session, compiler_version, sha256)

    def page(self, *, cursor: int | None = None, limit: int = 100) -> Page[Revocation]:
        """Newest first."""
        query = select(RevocationRow).order_by(RevocationRow.id.desc()).limit(limit + 1)
        if cursor is not None:
            query = query.where(RevocationRow.id < cursor)
        with self._database.read() as session:
            rows = session.scalars(query).all()
            return Page(tuple(map(_record, rows[:limit])), rows[limit - 1].id if len(rows) > limit else None)


def check(session: Session, compiler_version: str, sha256: str | None) -> None:
    if revocation := _find(session, compiler_version, sha256):
        raise RevokedError(revocation)


def revoke_artifact(session: Session, sha256: str, reason: str, *, fall_back: bool = True) -> Revocation:
    if row := session.scalar(select(RevocationRow).filter_by(artifact_sha256=sha256)):
        return _record(row)
    is_it = ArtifactRow.sha256 == sha256
    key_ids = set(session.scalars(_keys_won_by(is_it)))
    unseated = _remove(session, is_it, key_ids, fall_back=fall_back)
    return _add(session, RevocationRow(artifact_sha256=sha256, unseated=unseated), reason)


def _add(session: Session, row: RevocationRow, reason: str) -> Revocation:
    row.reason, row.created_at = storable(reason) or "", now(session)
    session.add(row)
    return _record(row)


def _keys_won_by(is_bad: ColumnElement[bool]) -> Select[int]:
    return select(WinnerRow.key_id).join(ArtifactRow).where(is_bad)


def _remove(session: Session, is_bad: ColumnElement[bool], key_ids: Collection[int], *, fall_back: bool = True) -> int:
    """Take some artifacts out of service for these keys, and count the present winners among them."""
    columns = WinnerRow.id, WinnerRow.key_id, WinnerRow.chip, WinnerRow.replaced_at, WinnerRow.artifact_sha256
    query = select(*columns, is_bad.label("is_bad"), IS_REVOKED.label("is_revoked")).join(ArtifactRow)
    rows = session.execute(query.where(WinnerRow.key_id.in_(key_ids)).order_by(WinnerRow.id)).all()
    losers = [row for row in rows if row.is_bad and row.replaced_at is None]
    succession.unseat(session, WinnerRow.id.in_([loser.id for loser in losers]))

    former = defaultdict(list)
    for row in rows:
        if fall_back and not (row.is_bad or row.is_revoked):
            former[row.key_id, row.chip].append(row)
    # With none before it, a winner that was rolled back from is still better than none.
    heirs = [
        (succession.predecessor(loser.id, others) or others[0]).id
        for loser in losers
        if (others := former[loser.key_id, loser.chip])
    ]
    connection = session.connection()
    connection.execute(update(WinnerRow).where(WinnerRow.id.in_(heirs)).values(replaced_at=None))

    is_best = JobRow.best_artifact.in_({row.artifact_sha256 for row in rows if row.is_bad})
    jobs = update(JobRow).where(JobRow.key_id.in_(key_ids), is_best)
    connection.execute(jobs.values(best_artifact=None, best_seconds=None, best_schedule=None))
    return len(losers)


def _find(session: Session, compiler_version: object, sha256: str | None) -> Revocation | None:
    """A version's comes first, since it says that no other kernel of that compiler will do either."""
    either = or_(RevocationRow.compiler_version == compiler_version, RevocationRow.artifact_sha256 == (sha256 or ""))
    rows = session.scalars(select(RevocationRow).where(either))
    return next(map(_record, sorted(rows, key=lambda row: row.compiler_version is None)), None)


def _record(row: RevocationRow) -> Revocation:
    return Revocation(row.artifact_sha256, row.compiler_version, row.reason, row.unseated, moment(row.created_at))
