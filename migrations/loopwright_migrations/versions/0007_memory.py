"""The memory that a worker has, and that a job needs."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for table in "jobs", "workers":
        op.add_column(table, sa.Column("memory_bytes", sa.BigInteger, nullable=False, server_default="0"))
