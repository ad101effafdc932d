"""What a fleet needs of jobs; and on PostgreSQL, the schema of Procrastinate 3.10."""

from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _extend_jobs()
    op.create_index("ix_trials_job_id_outcome_number", "trials", ["job_id", "outcome", "number"])
    _count_failures()
    _create_idempotency_keys()
    if op.get_bind().dialect.name == "postgresql":
        _create_queue()


def _extend_jobs() -> None:
    op.add_column("jobs", sa.Column("weights", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("owner", sa.Text))
    op.add_column("jobs", sa.Column("starts", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("failures", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("urgent", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("delivery", SERIAL))
    op.add_column("jobs", sa.Column("queued_at", sa.Double, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("loss", sa.Text))
    op.execute("UPDATE jobs SET urgent = true WHERE state = 'queued' AND best_artifact IS NULL")
    op.drop_index("ix_jobs_turn", "jobs")
    turn = (sa.text("urgent DESC"), sa.text("priority DESC"), "queued_at")
    op.create_index("ix_jobs_turn", "jobs", ["state", "queue", *turn, "serial"])
    op.create_index("ix_jobs_sample", "jobs", ["sample"])
    op.create_index("ix_jobs_owner_state", "jobs", ["owner", "state"])
    op.create_index("ix_jobs_operator_id_state_serial", "jobs", ["operator_id", "state", "serial"])


def _count_failures() -> None:
    counts = "SELECT job_id, outcome, count(*) FROM trials WHERE outcome != 'measured' GROUP BY job_id, outcome"
    failures: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for job_id, outcome, count in op.get_bind().execute(sa.text(counts)):
        failures[job_id][outcome] = count
    jobs = sa.table("jobs", sa.column("id"), sa.column("failures", sa.JSON))
    for job_id, by_outcome in failures.items():
        op.execute(jobs.update().where(jobs.c.id == job_id).values(failures=by_outcome))


def _create_idempotency_keys() -> None:
    op.create_table(
        "idempotency_keys",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", name="fk_idempotency_keys_job_id"), nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_idempotency_keys"),
    )


def _create_queue() -> None:
    """The script comes from the pinned release. docs/database.md says what to do before that pin moves."""
    from procrastinate.schema import SchemaManager

    # With no parameters, the driver takes many statements, and leaves their percent signs alone.
    op.get_bind().exec_driver_sql(SchemaManager.get_schema(), execution_options={"no_parameters": True})
