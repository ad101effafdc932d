"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _create_operators_and_keys()
    _create_blobs()
    _create_jobs()
    _create_trials()
    _create_winners()
    _create_workers()


def _create_operators_and_keys() -> None:
    op.create_table(
        "operators",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("canonical_source", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_operators"),
    )
    op.create_table(
        "keys",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("problem", sa.Text, nullable=False),
        sa.Column("operator_id", sa.Text, sa.ForeignKey("operators.id", name="fk_keys_operator_id"), nullable=False),
        sa.Column("sizes", sa.JSON, nullable=False),
        sa.Column("constant", sa.JSON, nullable=False),
        sa.Column("numerics", sa.Text, nullable=False),
        sa.Column("isa", sa.Text, nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_keys"),
        sa.UniqueConstraint("problem", "isa", "threads", name="uq_keys_problem_isa_threads"),
    )
    op.create_index("ix_keys_operator_id", "keys", ["operator_id"])


def _create_blobs() -> None:
    op.create_table(
        "artifacts",
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("compiler_version", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_artifacts"),
    )
    op.create_table(
        "samples",
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_samples"),
    )


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        sa.Column("serial", SERIAL, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("operator_id", sa.Text, sa.ForeignKey("operators.id", name="fk_jobs_operator_id"), nullable=False),
        sa.Column("key_id", SERIAL, sa.ForeignKey("keys.id", name="fk_jobs_key_id"), nullable=False),
        sa.Column("chip", sa.Text),
        sa.Column("queue", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("budget_seconds", sa.Double, nullable=False),
        sa.Column("spent_seconds", sa.Double, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("lost_leases", sa.Integer, nullable=False),
        sa.Column("worker_id", sa.Text),
        sa.Column("renewed_at", sa.Double),
        sa.Column("expires_at", sa.Double),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("best_artifact", sa.Text, sa.ForeignKey("artifacts.sha256", name="fk_jobs_best_artifact")),
        sa.Column("best_seconds", sa.Double),
        sa.Column("best_schedule", sa.Text),
        sa.Column("plain_seconds", sa.Double),
        sa.Column("default_seconds", sa.Double),
        sa.Column("error", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("finished_at", sa.Double),
        sa.Column("ranges", sa.JSON, nullable=False),
        sa.Column("sample", sa.Text, sa.ForeignKey("samples.sha256", name="fk_jobs_sample")),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("serial", name="pk_jobs"),
        sa.UniqueConstraint("id", name="uq_jobs_id"),
        sqlite_autoincrement=True,
    )
    live = sa.text("state IN ('queued', 'running')")
    op.create_index("uq_jobs_live_request", "jobs", ["request"], unique=True, sqlite_where=live, postgresql_where=live)
    op.create_index("ix_jobs_turn", "jobs", ["state", "queue", sa.text("priority DESC"), "serial"])
    op.create_index("ix_jobs_state_serial", "jobs", ["state", "serial"])
    op.create_index("ix_jobs_operator_id_serial", "jobs", ["operator_id", "serial"])
    op.create_index("ix_jobs_key_id_serial", "jobs", ["key_id", "serial"])


def _create_trials() -> None:
    op.create_table(
        "trials",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", name="fk_trials_job_id"), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("key_id", SERIAL, sa.ForeignKey("keys.id", name="fk_trials_key_id"), nullable=False),
        sa.Column("chip", sa.Text, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("elapsed_seconds", sa.Double, nullable=False),
        sa.Column("binary_hash", sa.Text),
        sa.Column("compiler_version", sa.Text),
        sa.Column("knobs", sa.JSON, nullable=False),
        sa.Column("schedule", sa.Text, nullable=False),
        sa.Column("detail", sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_trials"),
        sa.UniqueConstraint("job_id", "number", name="uq_trials_job_id_number"),
    )
    op.create_index("ix_trials_key_id_chip_id", "trials", ["key_id", "chip", "id"])


def _create_winners() -> None:
    artifact = sa.ForeignKey("artifacts.sha256", name="fk_winners_artifact_sha256")
    op.create_table(
        "winners",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("key_id", SERIAL, sa.ForeignKey("keys.id", name="fk_winners_key_id"), nullable=False),
        sa.Column("chip", sa.Text, nullable=False),
        sa.Column("artifact_sha256", sa.Text, artifact, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", name="fk_winners_job_id"), nullable=False),
        sa.Column("trial", sa.Integer),
        sa.Column("held", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("replaced_at", sa.Double),
        sa.Column("schedule", sa.Text, nullable=False),
        sa.Column("evidence", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_winners"),
        sqlite_autoincrement=True,
    )
    present = sa.text("replaced_at IS NULL")
    op.create_index(
        "uq_winners_present", "winners", ["key_id", "chip"], unique=True, sqlite_where=present, postgresql_where=present
    )
    op.create_index("ix_winners_key_id_id", "winners", ["key_id", "id"])


def _create_workers() -> None:
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("isa", sa.Text, nullable=False),
        sa.Column("chip", sa.Text, nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("heartbeat_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
