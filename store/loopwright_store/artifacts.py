"""Artifacts, by the SHA-256 of their bytes. They enter the store with the winners that they belong to."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from loopwright_store.database import Database, now
from loopwright_store.models.kernels import ArtifactRow


@dataclass(frozen=True, slots=True)
class Artifacts:
    _database: Database

    def get(self, sha256: str) -> bytes | None:
        """Revoked or not: `revocations.of` tells."""
        with self._database.read() as session:
            return session.scalar(select(ArtifactRow.data).where(ArtifactRow.sha256 == sha256))


def intern(session: Session, sha256: str, data: bytes, compiler_version: str) -> None:
    if session.get(ArtifactRow, sha256) is None:
        session.add(ArtifactRow(sha256=sha256, compiler_version=compiler_version, created_at=now(session), data=data))
        session.flush()
