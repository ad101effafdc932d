"""The tables. A change here needs a revision in `loopwright_migrations`.

Times are seconds since the epoch by the database's clock, which every dialect can add and compare.
"""

from datetime import UTC, datetime
from typing import Any, Final

from sqlalchemy import (
    JSON,
    BigInteger,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    UniqueConstraint,
    literal_column,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from loopwright_store.key import Key
from loopwright_store.records import LIVE_STATES, Ending, JobState, Outcome

# SQLite numbers rows by itself only in a column declared as INTEGER, which has 64 bits there.
_SERIAL: Final = BigInteger().with_variant(Integer(), "sqlite")
_LIVE: Final = text("state IN ('queued', 'running')")
_PRESENT: Final = text("replaced_at IS NULL")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def storable(message: str | None) -> str | None:
    """A message from a crashed process may hold lone surrogates and NULs, which databases refuse."""
    return message and message.encode(errors="backslashreplace").decode().replace("\0", r"\0")


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {str: Text, float: Double, JobState: Text, Ending: Text, Outcome: Text}  # noqa: RUF012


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

    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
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


class SampleRow(Base):
    """Sample inputs, apart from their jobs so that a heartbeat does not rewrite them."""

    __tablename__ = "samples"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    data: Mapped[bytes] = mapped_column(deferred=True)


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index("uq_jobs_live_request", "request", unique=True, sqlite_where=_LIVE, postgresql_where=_LIVE),
        Index(None, "state", "serial"),
        Index(None, "operator_id", "serial"),
        Index(None, "key_id", "serial"),
        {"sqlite_autoincrement": True},
    )

    serial: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    request: Mapped[str]  # A digest of the key, the ranges, the sample inputs and the search's settings.
    operator_id: Mapped[str] = mapped_column(ForeignKey("operators.id"))
    key_id: Mapped[int] = mapped_column(_SERIAL, ForeignKey("keys.id"))
    chip: Mapped[str | None]
    queue: Mapped[str | None]  # The instruction set, once the key is settled.
    state: Mapped[JobState]
    priority: Mapped[int]
    budget_seconds: Mapped[float]
    spent_seconds: Mapped[float] = mapped_column(default=0.0)
    attempt: Mapped[int] = mapped_column(default=0)
    lost_leases: Mapped[int] = mapped_column(default=0)
    worker_id: Mapped[str | None]
    renewed_at: Mapped[float | None]
    expires_at: Mapped[float | None]
    trials: Mapped[int] = mapped_column(default=0)
    best_artifact: Mapped[str | None] = mapped_column(ForeignKey("artifacts.sha256"))
    best_seconds: Mapped[float | None]
    best_schedule: Mapped[str | None]
    plain_seconds: Mapped[float | None]
    default_seconds: Mapped[float | None]
    error: Mapped[str | None]
    created_at: Mapped[float]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]
    ranges: Mapped[dict[str, list[float]]] = mapped_column(JSON)
    sample: Mapped[str | None] = mapped_column(ForeignKey("samples.sha256"))
    name: Mapped[str]
    source: Mapped[str]
    search: Mapped[dict[str, Any]] = mapped_column(JSON, server_default="{}")
    ending: Mapped[Ending | None]

    key: Mapped[KeyRow] = relationship(lazy="joined", innerjoin=True)


class TrialRow(Base):
    __tablename__ = "trials"
    __table_args__ = (UniqueConstraint("job_id", "number"), Index(None, "key_id", "chip", "id"))

    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    number: Mapped[int]
    key_id: Mapped[int] = mapped_column(_SERIAL, ForeignKey("keys.id"))
    chip: Mapped[str]
    outcome: Mapped[Outcome]
    seconds: Mapped[float | None]
    elapsed_seconds: Mapped[float]
    binary_hash: Mapped[str | None]
    compiler_version: Mapped[str | None]
    knobs: Mapped[dict[str, int | str]] = mapped_column(JSON)
    schedule: Mapped[str]
    detail: Mapped[str | None]
    relative_time: Mapped[float | None]
    duration_seconds: Mapped[float | None]


class WinnerRow(Base):
    """Every kernel that has won. For each key and chip, the one not yet replaced is the present winner."""

    __tablename__ = "winners"
    __table_args__ = (
        Index("uq_winners_present", "key_id", "chip", unique=True, sqlite_where=_PRESENT, postgresql_where=_PRESENT),
        Index(None, "key_id", "id"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    key_id: Mapped[int] = mapped_column(_SERIAL, ForeignKey("keys.id"))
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


class WorkerRow(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    isa: Mapped[str]
    chip: Mapped[str]
    threads: Mapped[int]
    host: Mapped[str]
    started_at: Mapped[float]
    heartbeat_at: Mapped[float]
    expires_at: Mapped[float]


TURN: Final = (JobRow.priority.desc(), JobRow.serial)
"""The order in which queued jobs are taken."""

Index("ix_jobs_turn", JobRow.state, JobRow.queue, *TURN)

# Spelled out in the SQL, not bound: only then can the planner see that the partial index applies.
IS_LIVE: Final = JobRow.state.in_([literal_column(f"'{state}'") for state in LIVE_STATES])
