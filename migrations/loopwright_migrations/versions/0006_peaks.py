"""The peak rates of the workers' hardware."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "peaks",
        sa.Column("isa", sa.Text, nullable=False),
        sa.Column("chip", sa.Text, nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("basis", sa.Text, nullable=False),
        sa.Column("operations_per_second", sa.Double, nullable=False),
        sa.Column("bandwidths", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("isa", "chip", "threads", name="pk_peaks"),
    )
