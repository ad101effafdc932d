"""What all share that change a key's winner: a job's promotion, a rollback and a revocation."""

from collections.abc import Iterable
from typing import Any, Final

from sqlalchemy import ColumnElement, exists, or_, update
from sqlalchemy.orm import Session

from loopwright_store.database import now
from loopwright_store.models.kernels import ArtifactRow, RevocationRow, WinnerRow

IS_PRESENT: Final = WinnerRow.replaced_at.is_(None)

IS_REVOKED: Final = or_(
    exists().where(RevocationRow.artifact_sha256 == ArtifactRow.sha256),
    exists().where(RevocationRow.compiler_version == ArtifactRow.compiler_version),
)
"""For a query that has the artifacts' table."""


def unseat(session: Session, which: ColumnElement[bool]) -> None:
    """These winners are no longer present, and so no longer held."""
    change = update(WinnerRow).where(IS_PRESENT, which).values(replaced_at=now(session), held=False)
    session.execute(change, execution_options={"synchronize_session": False})


def predecessor(winner_id: int, others: Iterable[Any]) -> Any | None:
    """Of the rows that won before this one, the last to be replaced.

    Stored times are never compared, but each winner beat the one that it replaced. A winner that was rolled back
    from has been replaced earlier than the one that took its place, so it is passed over.
    """
    earlier = (row for row in others if row.id < winner_id)
    return max(earlier, key=lambda row: (row.replaced_at or 0.0, row.id), default=None)
