"""Artifacts, by the SHA-256 of their bytes. They enter the store with the winners that they belong to."""

import hashlib
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from loopwright_store.database import Database, now
from loopwright_store.models.kernels import ArtifactRow


@dataclass(frozen=True, slots=True)
class Artifacts:
    _database: Database

    def get(self, sha256: str) -> bytes | None:
        with self._database.read() as session:
            return session.scalar(select(ArtifactRow.data).where(ArtifactRow.sha256 == sha256))


def intern(session: Session, data: bytes, compiler_version: str) -> ArtifactRow:
    sha256 = hashlib.sha256(data).hexdigest()
    row = session.get(ArtifactRow, sha256)
    if row is None:
        row = ArtifactRow(sha256=sha256, compiler_version=compiler_version, created_at=now(session), data=data)
        session.add(row)
        session.flush()
    return row
