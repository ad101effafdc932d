"""Many jobs at once: all of them or none, and none that has been done before."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from loopwright_store import jobs, workers
from loopwright_store.database import Database
from loopwright_store.key import Hardware, Key
from loopwright_store.models.jobs import JobRow
from loopwright_store.models.kernels import KeyRow
from loopwright_store.records import LIVE_STATES, Job, JobRequest


@dataclass(frozen=True, slots=True)
class Batches:
    _database: Database

    def submit(
        self, requests: Sequence[JobRequest], *, again: bool = False, most_queued: int | None = None
    ) -> tuple[list[Job], int]:
        """A job for each request, and how many of them are new. Raises `QueueFullError`, and then queues none.

        An equal job that is live is shared. Unless `again`, so is one that succeeded with at least this budget, and
        whose kernel is not revoked.
        """
        with self._database.write() as session:
            known, rows, added = _usable_jobs(session, requests), [], 0
            fleet = workers.known_hardware(session)
            for request in requests:
                others = known[request.key.problem]
                equals = [row for row in others if jobs.has_hints_of(row, request) and _is_for(row, request.key, fleet)]
                if (row := _stand_in(request, equals, again)) is None:
                    row, added = jobs.submit(session, request, most_queued), added + 1
                    others.insert(0, row)
                elif row.state in LIVE_STATES:
                    jobs.share(session, row, request)
                rows.append(row)
            return [jobs.job_record(row) for row in rows], added


def _usable_jobs(session: Session, requests: Sequence[JobRequest]) -> dict[str, list[JobRow]]:
    """By problem, newest first."""
    key_ids = select(KeyRow.id).where(KeyRow.problem.in_({request.key.problem for request in requests}))
    # States are tested below: in SQL, the planner might walk all jobs in a state instead of these keys'.
    may_do = or_(JobRow.finished_at.is_(None), JobRow.best_artifact.is_not(None))
    query = select(JobRow).where(JobRow.key_id.in_(key_ids), may_do).order_by(JobRow.serial.desc())
    found = defaultdict(list)
    for row in session.scalars(query.with_for_update(of=JobRow)):
        if row.state in (*LIVE_STATES, "succeeded"):
            found[row.key.problem].append(row)
    return found


def _is_for(row: JobRow, wanted: Key, fleet: Sequence[Hardware]) -> bool:
    """A key is open while no worker lives. It then means those that are gone, or else whatever has run its job."""
    key = row.key.value(None)
    if meanings := [wanted.settled_by(hardware) for hardware in fleet if wanted.fits(hardware)]:
        return key in (wanted, *meanings)
    return key == wanted or (row.attempt > 0 and wanted.could_become(key))


def _stand_in(request: JobRequest, equals: Sequence[JobRow], again: bool) -> JobRow | None:
    live = [row for row in equals if row.state in LIVE_STATES]
    ample = [row for row in (live if again else equals) if row.budget_seconds >= request.budget_seconds]
    return next(iter(ample or live), None)
