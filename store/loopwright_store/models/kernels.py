"""The tables of what is served: operators, keys, artifacts, winners and revocations."""

from typing import Any, Final

from sqlalchemy import (
    JSON,
    ForeignKey,
    Index,
    UniqueConstraint,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from loopwright_store.key import Key
from loopwright_store.models.base import SERIAL, Base

_PRESENT: Final = text("replaced_at IS NULL")


def _index_of_present(name: str, *columns: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, sqlite_where=_PRESENT, postgresql_where=_PRESENT)


class OperatorRow(Base):
    __tablename__ = "operators"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    source: Mapped[str]
    canonical_source: Mapped[str]
    created_at: Mapped[float]


class KeyRow(Base):
    __tablename__ = "keys"
    __table_args__ = (UniqueConstraint("problem", "isa", "threads"), Index(None, "operator_id"), Index(None, "outline"))

    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    problem: Mapped[str]
    operator_id: Mapped[str] = mapped_column(ForeignKey("operators.id"))
    sizes: Mapped[dict[str, Any]] = mapped_column(JSON)
    constant: Mapped[list[str]] = mapped_column(JSON)
    numerics: Mapped[str]
    isa: Mapped[str]
    threads: Mapped[int]  # 0 while open: NULLs would escape the unique constraint.
    outline: Mapped[str] = mapped_column(server_default="")  # With its ranges blank. Without any, it is `problem`.

    def value(self, chip: str | None) -> Key:
        threads = self.threads or None
        return Key(self.operator_id, self.sizes, self.isa, threads, tuple(self.constant), self.numerics, chip)


class SpreadRow(Base):
    """Each set of sizes that some key of an operator ranges over. They say under which outlines to look."""

    __tablename__ = "spreads"

    operator_id: Mapped[str] = mapped_column(ForeignKey("operators.id"), primary_key=True)
    names: Mapped[str] = mapped_column(primary_key=True)  # Sorted, with spaces between.


class ArtifactRow(Base):
    __tablename__ = "artifacts"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    compiler_version: Mapped[str]
    created_at: Mapped[float]
    data: Mapped[bytes] = mapped_column(deferred=True)


class WinnerRow(Base):
    """Every kernel that has won. For each key and chip, the one not yet replaced is the present winner.

    A key has at most one held winner, which is a present one. A revoked artifact is never present.
    """

    __tablename__ = "winners"
    __table_args__ = (
        _index_of_present("uq_winners_present", "key_id", "chip", unique=True),
        _index_of_present("ix_winners_present_id", "id"),
        _index_of_present("ix_winners_present_held", "held", "id"),
        _index_of_present("ix_winners_present_operator", "operator_id", "id"),
        _index_of_present("ix_winners_present_operator_held", "operator_id", "held", "id"),
        _index_of_present("ix_winners_present_checked_by", "checked_by", "id"),
        Index(None, "artifact_sha256"),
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
    operator_id: Mapped[str] = mapped_column(server_default="")  # The key's, so that one index serves a list of them.
    checked_by: Mapped[str] = mapped_column(server_default="")  # The newest compiler to be given its schedule.


class RevocationRow(Base):
    """Of one artifact, or of all that a version of the compiler makes. It outlives the artifact's bytes."""

    __tablename__ = "revocations"

    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    artifact_sha256: Mapped[str | None] = mapped_column(unique=True)
    compiler_version: Mapped[str | None] = mapped_column(unique=True)
    reason: Mapped[str]
    unseated: Mapped[int]
    created_at: Mapped[float]


class MissRow(Base):
    """A job that a miss queued, for as long as it is live or recent."""

    __tablename__ = "misses"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    kin: Mapped[str] = mapped_column(index=True)
    widened: Mapped[list[str]] = mapped_column(JSON)  # The sizes that were given a range wider than the miss's.
