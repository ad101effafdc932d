"""The tables of what is served: operators, keys, artifacts and winners."""

from typing import Any, Final

from sqlalchemy import (
    JSON,
    ForeignKey,
    Index,
    UniqueConstraint,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from loopwright_store.key import Key
from loopwright_store.models.base import SERIAL, Base

_PRESENT: Final = text("replaced_at IS NULL")


class OperatorRow(Base):
    __tablename__ = "operators"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    source: Mapped[str]
    canonical_source: Mapped[str]
    created_at: Mapped[float]


class KeyRow(Base):
    __tablename__ = "keys"
    __table_args__ = (UniqueConstraint("problem", "isa", "threads"), Index(None, "operator_id"))

    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    problem: Mapped[str]
    operator_id: Mapped[str] = mapped_column(ForeignKey("operators.id"))
    sizes: Mapped[dict[str, int]] = mapped_column(JSON)
    constant: Mapped[list[str]] = mapped_column(JSON)
    numerics: Mapped[str]
    isa: Mapped[str]
    threads: Mapped[int]  # 0 while open: NULLs would escape the unique constraint.

    def value(self, chip: str | None) -> Key:
        threads = self.threads or None
        return Key(self.operator_id, self.sizes, self.isa, threads, tuple(self.constant), self.numerics, chip)


class ArtifactRow(Base):
    __tablename__ = "artifacts"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    compiler_version: Mapped[str]
    created_at: Mapped[float]
    data: Mapped[bytes] = mapped_column(deferred=True)


class WinnerRow(Base):
    """Every kernel that has won. For each key and chip, the one not yet replaced is the present winner."""

    __tablename__ = "winners"
    __table_args__ = (
        Index("uq_winners_present", "key_id", "chip", unique=True, sqlite_where=_PRESENT, postgresql_where=_PRESENT),
        Index(None, "key_id", "id"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    key_id: Mapped[int] = mapped_column(SERIAL, ForeignKey("keys.id"))
    chip: Mapped[str]
    artifact_sha256: Mapped[str] = mapped_column(ForeignKey("artifacts.sha256"))
    seconds: Mapped[float]
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    trial: Mapped[int | None]
    held: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[float]
    replaced_at: Mapped[float | None]
    schedule: Mapped[str]
    evidence: Mapped[dict[str, Any]] = mapped_column(JSON)

    key: Mapped[KeyRow] = relationship(lazy="joined", innerjoin=True)
    artifact: Mapped[ArtifactRow] = relationship(lazy="joined", innerjoin=True)
