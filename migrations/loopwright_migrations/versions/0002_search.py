"""A job's search settings and why it ended, a trial's time relative to the default's, and how long it took."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("search", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("ending", sa.Text))
    op.add_column("trials", sa.Column("relative_time", sa.Double))
    op.add_column("trials", sa.Column("duration_seconds", sa.Double))
