"""After an upgrade, giving the new compiler each schedule that an older one built."""

import re
from dataclasses import dataclass
from typing import Final

from sqlalchemy import or_, select

from loopwright_store import jobs
from loopwright_store.database import Database
from loopwright_store.key import Hardware
from loopwright_store.models.jobs import JobRow, SampleRow
from loopwright_store.models.kernels import KeyRow, WinnerRow
from loopwright_store.records import Job, JobRequest
from loopwright_store.succession import IS_PRESENT

REBUILD_PRIORITY: Final = -500

_BUDGET_SECONDS: Final = 10.0


@dataclass(frozen=True, slots=True)
class Rebuilds:
    _database: Database

    def queue_next(self, hardware: Hardware, compiler_version: str) -> Job | None:
        """For an idle worker: queue a job for the latest winner that only older compilers have seen, if it fits.

        The job checks the winner again, and tries its schedule first. One at a time, so that an upgrade never floods
        the queue. A held winner waits for its release.
        """
        checked_by = WinnerRow.checked_by
        with self._database.read() as session:
            # As two ranges, which are empty once all are checked, it lets the database skip most of the index.
            differs = or_(checked_by < compiler_version, checked_by > compiler_version)
            versions = session.scalars(select(checked_by).where(IS_PRESENT, differs).distinct())
            older = [version for version in versions if _rank(version) < _rank(compiler_version)]
        if not older:
            return None
        query = select(WinnerRow).join(KeyRow).where(IS_PRESENT, ~WinnerRow.held, checked_by.in_(older))
        query = query.where(KeyRow.isa == hardware.isa, KeyRow.threads <= hardware.threads)
        with self._database.write() as session:
            winner = session.scalar(query.order_by(WinnerRow.id.desc()).limit(1))
            if winner is None:
                return None
            winner.checked_by = compiler_version
            found_by = jobs.job_record(row := session.scalars(select(JobRow).filter_by(id=winner.job_id)).one())
            request = JobRequest(
                found_by.key,
                found_by.source,
                min(found_by.budget_seconds, _BUDGET_SECONDS),
                REBUILD_PRIORITY,
                found_by.ranges,
                session.scalar(select(SampleRow.data).where(SampleRow.sha256 == row.sample)),
                found_by.name,
                weights=found_by.weights,
                starts=(winner.schedule,),
            )
            return jobs.job_record(jobs.submit(session, request))


def _rank(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)]
