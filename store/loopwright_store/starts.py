"""Schedules that come from elsewhere, for jobs to try first."""

from dataclasses import dataclass

from sqlalchemy import select

from loopwright_store import keys
from loopwright_store.database import Database
from loopwright_store.models.jobs import JobRow
from loopwright_store.models.kernels import KeyRow, WinnerRow
from loopwright_store.records import JobRequest


@dataclass(frozen=True, slots=True)
class Starts:
    _database: Database

    def untried(self, request: JobRequest) -> tuple[str, ...]:
        """Its starts that have never won for its key, and are in no job but those that failed or were cancelled."""
        is_key = keys.is_key(request.key)
        with self._database.read() as session:
            known = set(session.scalars(select(WinnerRow.schedule).join(KeyRow).where(is_key)))
            for state, starts in session.execute(select(JobRow.state, JobRow.starts).join(KeyRow).where(is_key)):
                if state not in ("failed", "cancelled"):
                    known.update(starts)
        return tuple(start for start in request.starts if start not in known)
