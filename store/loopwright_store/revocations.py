"""Artifacts and compiler versions that may never be served again."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, or_, select, update
from sqlalchemy.orm import Session

from loopwright_store import succession
from loopwright_store.database import Database, now
from loopwright_store.errors import StoreError
from loopwright_store.models.base import moment, storable
from loopwright_store.models.jobs import JobRow
from loopwright_store.models.kernels import ArtifactRow, RevocationRow, WinnerRow
from loopwright_store.records import Page
from loopwright_store.succession import IS_PRESENT, IS_REVOKED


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
            return revoke(session, reason, artifact=sha256)

    def revoke_version(self, compiler_version: str, reason: str) -> Revocation:
        """All that it has made, and all that it will."""
        with self._database.write() as session:
            return revoke(session, reason, compiler_version=compiler_version)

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


def revoke(
    session: Session,
    reason: str,
    *,
    artifact: str | None = None,
    compiler_version: str | None = None,
    fall_back: bool = True,
) -> Revocation:
    subject = {"artifact_sha256": artifact, "compiler_version": compiler_version}
    if row := session.scalar(select(RevocationRow).filter_by(**subject)):
        return _record(row)
    which = ArtifactRow.sha256 == artifact if artifact else ArtifactRow.compiler_version == compiler_version
    artifacts = select(ArtifactRow.sha256).where(which)
    has_won = WinnerRow.artifact_sha256.in_(artifacts)
    losers = session.execute(select(WinnerRow.id, WinnerRow.key_id, WinnerRow.chip).where(IS_PRESENT, has_won)).all()
    row = RevocationRow(**subject, reason=storable(reason), unseated=len(losers), created_at=now(session))
    session.add(row)
    session.flush()

    succession.unseat(session, has_won)
    key_ids = select(WinnerRow.key_id).where(has_won)
    if fall_back:
        former = _former_winners(session, WinnerRow.key_id.in_(key_ids))
        # With none before it, a winner that was rolled back from is still better than none.
        heirs = [
            succession.predecessor(loser.id, rows) or rows[0]
            for loser in losers
            if (rows := former.get((loser.key_id, loser.chip)))
        ]
        if heirs:
            session.execute(update(WinnerRow), [{"id": heir.id, "replaced_at": None} for heir in heirs])
    jobs = update(JobRow).where(JobRow.key_id.in_(key_ids), JobRow.best_artifact.in_(artifacts))
    session.execute(jobs.values(best_artifact=None, best_seconds=None, best_schedule=None))
    return _record(row)


def _former_winners(session: Session, which: ColumnElement[bool]) -> dict[tuple[int, str], list[Any]]:
    """Those that may be served again, by key and chip, oldest first."""
    columns = WinnerRow.id, WinnerRow.key_id, WinnerRow.chip, WinnerRow.replaced_at
    found = defaultdict(list)
    for row in session.execute(select(*columns).join(ArtifactRow).where(which, ~IS_REVOKED).order_by(WinnerRow.id)):
        found[row.key_id, row.chip].append(row)
    return found


def _find(session: Session, compiler_version: object, sha256: str | None) -> Revocation | None:
    """A version's comes first, since it says that no other kernel of that compiler will do either."""
    either = or_(RevocationRow.compiler_version == compiler_version, RevocationRow.artifact_sha256 == (sha256 or ""))
    rows = session.scalars(select(RevocationRow).where(either))
    return next(map(_record, sorted(rows, key=lambda row: row.compiler_version is None)), None)


def _record(row: RevocationRow) -> Revocation:
    return Revocation(row.artifact_sha256, row.compiler_version, row.reason, row.unseated, moment(row.created_at))
