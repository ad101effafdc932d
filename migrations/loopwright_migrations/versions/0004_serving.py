"""Ranges of sizes, holds, revocations, and the jobs that misses queue."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _outline_keys()
    _index_winners()
    op.create_table(
        "revocations",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("artifact_sha256", sa.Text),
        sa.Column("compiler_version", sa.Text),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("unseated", sa.Integer, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_revocations"),
        sa.UniqueConstraint("artifact_sha256", name="uq_revocations_artifact_sha256"),
        sa.UniqueConstraint("compiler_version", name="uq_revocations_compiler_version"),
    )
    job = sa.ForeignKey("jobs.id", name="fk_misses_job_id", ondelete="CASCADE")
    op.create_table(
        "misses",
        sa.Column("job_id", sa.Text, job, nullable=False),
        sa.Column("kin", sa.Text, nullable=False),
        sa.Column("widened", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("job_id", name="pk_misses"),
    )
    op.create_index("ix_misses_kin", "misses", ["kin"])


def _outline_keys() -> None:
    op.add_column("keys", sa.Column("outline", sa.Text, nullable=False, server_default=""))
    op.execute("UPDATE keys SET outline = problem")
    op.create_index("ix_keys_outline", "keys", ["outline"])
    op.create_table(
        "spreads",
        sa.Column("operator_id", sa.Text, sa.ForeignKey("operators.id", name="fk_spreads_operator_id"), nullable=False),
        sa.Column("names", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("operator_id", "names", name="pk_spreads"),
    )


def _index_winners() -> None:
    op.add_column("winners", sa.Column("operator_id", sa.Text, nullable=False, server_default=""))
    op.add_column("winners", sa.Column("checked_by", sa.Text, nullable=False, server_default=""))
    op.execute(
        """UPDATE winners SET
            operator_id = (SELECT operator_id FROM keys WHERE keys.id = winners.key_id),
            checked_by = (SELECT compiler_version FROM artifacts WHERE artifacts.sha256 = winners.artifact_sha256),
            held = held AND replaced_at IS NULL"""
    )
    op.create_index("ix_winners_artifact_sha256", "winners", ["artifact_sha256"])
    present = sa.text("replaced_at IS NULL")
    for name, columns in (
        ("id", ["id"]),
        ("held", ["held", "id"]),
        ("operator", ["operator_id", "id"]),
        ("operator_held", ["operator_id", "held", "id"]),
        ("checked_by", ["checked_by", "id"]),
    ):
        op.create_index(
            f"ix_winners_present_{name}", "winners", columns, sqlite_where=present, postgresql_where=present
        )
