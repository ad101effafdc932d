"""The tables of the work: jobs, trials and workers."""

from typing import Any, Final

from sqlalchemy import (
    JSON,
    BigInteger,
    ForeignKey,
    Index,
    UniqueConstraint,
    false,
    literal_column,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from loopwright_store.models.base import SERIAL, Base
from loopwright_store.models.kernels import KeyRow
from loopwright_store.records import LIVE_STATES, Basis, Ending, JobState, Outcome

PRIORITY_LIMIT: Final = 500_000_000
"""Priorities are cut to this on either side, so that they fit a queue's 32 bits together with `urgent`."""

_LIVE: Final = text("state IN ('queued', 'running')")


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
        Index(None, "operator_id", "state", "serial"),
        Index(None, "key_id", "serial"),
        Index(None, "owner", "state"),
        Index(None, "sample"),
        {"sqlite_autoincrement": True},
    )

    serial: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    request: Mapped[str]  # A digest of the key, the ranges, the sample inputs, the search's settings and the starts.
    operator_id: Mapped[str] = mapped_column(ForeignKey("operators.id"))
    key_id: Mapped[int] = mapped_column(SERIAL, ForeignKey("keys.id"))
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
    weights: Mapped[dict[str, list[tuple[int, float]]]] = mapped_column(JSON, server_default="{}")
    owner: Mapped[str | None]
    starts: Mapped[list[str]] = mapped_column(JSON, server_default="[]")
    failures: Mapped[dict[str, int]] = mapped_column(JSON, server_default="{}")
    urgent: Mapped[bool] = mapped_column(server_default=false())  # It awaited a first kernel when last queued.
    queued_at: Mapped[float] = mapped_column(server_default="0")
    loss: Mapped[str | None]  # How the worker of this attempt ended, if that is known.
    delivery: Mapped[int | None] = mapped_column(SERIAL)  # Its id in Procrastinate.
    memory_bytes: Mapped[int] = mapped_column(BigInteger, server_default="0")  # Set by a worker that had less.

    key: Mapped[KeyRow] = relationship(lazy="joined", innerjoin=True)


class IdempotencyRow(Base):
    __tablename__ = "idempotency_keys"

    id: Mapped[str] = mapped_column(primary_key=True)  # A digest of the owner and the key.
    request: Mapped[str]
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    created_at: Mapped[float]

    job: Mapped[JobRow] = relationship(lazy="joined", innerjoin=True)


class TrialRow(Base):
    __tablename__ = "trials"
    __table_args__ = (
        UniqueConstraint("job_id", "number"),
        Index(None, "key_id", "chip", "id"),
        Index(None, "job_id", "outcome", "number"),
    )

    id: Mapped[int] = mapped_column(SERIAL, primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    number: Mapped[int]
    key_id: Mapped[int] = mapped_column(SERIAL, ForeignKey("keys.id"))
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
    memory_bytes: Mapped[int] = mapped_column(BigInteger, server_default="0")


class PeakRow(Base):
    __tablename__ = "peaks"

    isa: Mapped[str] = mapped_column(primary_key=True)
    chip: Mapped[str] = mapped_column(primary_key=True)
    threads: Mapped[int] = mapped_column(primary_key=True)
    basis: Mapped[Basis]
    operations_per_second: Mapped[float]
    bandwidths: Mapped[list[tuple[int, float]]] = mapped_column(JSON)


TURN: Final = (JobRow.urgent.desc(), JobRow.priority.desc(), JobRow.queued_at, JobRow.serial)
"""The order in which queued jobs are taken."""

Index("ix_jobs_turn", JobRow.state, JobRow.queue, *TURN)

# Spelled out in the SQL, not bound: only then can the planner see that the partial index applies.
IS_LIVE: Final = JobRow.state.in_([literal_column(f"'{state}'") for state in LIVE_STATES])
