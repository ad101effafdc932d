"""Changes to a job's state or to its place in the queue. All go through here, so that its delivery follows."""

from sqlalchemy.orm import Session

from loopwright_store.database import database_of, now
from loopwright_store.models.jobs import JobRow
from loopwright_store.records import LIVE_STATES, JobState, awaits_first_kernel


def move(session: Session, row: JobRow, state: JobState) -> None:
    """Call it inside a `write`, with the row locked, and after any change of its priority or key.

    A job that comes back to the queue goes behind its equals.
    """
    if state == "queued" and row.state == "running":
        row.worker_id = None
        row.queued_at = now(session)
        row.urgent = awaits_first_kernel(row.best_artifact is not None, row.trials)
    elif state not in LIVE_STATES:
        row.finished_at = now(session)
    row.state = state
    database_of(session).delivery.follow(session, row)
