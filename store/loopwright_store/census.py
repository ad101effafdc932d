"""Counts of jobs, for monitoring."""

from dataclasses import dataclass

from sqlalchemy import func, select

from loopwright_store.database import Database, now
from loopwright_store.models.jobs import JobRow
from loopwright_store.models.kernels import KeyRow


@dataclass(frozen=True, slots=True)
class Backlog:
    jobs: int
    oldest_seconds: float


@dataclass(frozen=True, slots=True)
class Census:
    _database: Database

    def states(self) -> dict[str, int]:
        """Read from an index alone."""
        with self._database.read() as session:
            rows = session.execute(select(JobRow.state, func.count()).group_by(JobRow.state))
            return dict(rows.all())

    def backlogs(self) -> dict[str, Backlog]:
        """The queued jobs, by the instruction set that they wait for, or by its family while any would do."""
        query = select(KeyRow.isa, func.count(), func.min(JobRow.created_at)).select_from(JobRow).join(KeyRow)
        with self._database.read() as session:
            rows = session.execute(query.where(JobRow.state == "queued").group_by(KeyRow.isa)).all()
            time = now(session)
            return {isa: Backlog(count, time - oldest) for isa, count, oldest in rows}
