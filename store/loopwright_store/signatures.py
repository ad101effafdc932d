"""The signatures that travel beside artifacts. An artifact is built for one key, so it has one signature."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import select

from loopwright_store.database import Database
from loopwright_store.models.access import SignatureRow
from loopwright_store.models.kernels import ArtifactRow


@dataclass(frozen=True, slots=True)
class Signatures:
    _database: Database

    def put(self, artifact: str, signature: str) -> None:
        with self._database.write() as session:
            session.merge(SignatureRow(artifact=artifact, signature=signature))

    def of(self, artifacts: Iterable[str]) -> dict[str, str]:
        """By hash, for those that are signed."""
        query = select(SignatureRow.artifact, SignatureRow.signature).where(SignatureRow.artifact.in_(set(artifacts)))
        return {row.artifact: row.signature for row in self._database.query(query)}

    def get(self, artifact: str) -> str | None:
        return self.of([artifact]).get(artifact)

    def all(self) -> dict[str, str | None]:
        """Every stored artifact's hash, with its signature if it has one."""
        query = select(ArtifactRow.sha256, SignatureRow.signature)
        with self._database.read() as session:
            rows = session.execute(query.outerjoin(SignatureRow, SignatureRow.artifact == ArtifactRow.sha256))
            return {row.sha256: row.signature for row in rows}
