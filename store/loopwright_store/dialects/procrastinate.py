"""Delivery through Procrastinate, on our own connection, so that a job and its message commit together.

Our workers fetch for themselves instead of running its worker, whose fetch would commit before our claim: the lease
then serves as its sweep of stalled jobs, with a cap on attempts, and nothing can fall between the two.
"""

from dataclasses import asdict, dataclass
from typing import Any, Final

from procrastinate import SyncPsycopgConnector
from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job
from procrastinate.manager import JobManager
from procrastinate.sql import queries
from sqlalchemy import BigInteger, ColumnElement, CursorResult, Text, cast, column, select, table, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from loopwright_store.delivery import Delivery, is_too_large_for
from loopwright_store.key import Hardware
from loopwright_store.models.jobs import PRIORITY_LIMIT, JobRow

_TASK: Final = "loopwright.tune"
_STATUS: Final = {"queued": "todo", "running": "doing"}
_END_STATUS: Final = {"succeeded": "succeeded", "failed": "failed", "cancelled": "aborted"}
_URGENT: Final = 2 * PRIORITY_LIMIT + 1

_MANAGER: Final = JobManager(SyncPsycopgConnector())
_MESSAGES: Final = table("procrastinate_jobs", column("id", BigInteger), column("status"))
_READ: Final = text(
    "SELECT status::text, queue_name, priority, scheduled_at IS NOT NULL FROM procrastinate_jobs"
    " WHERE id = :id AND args ->> 'job' = :job AND status IN ('todo', 'doing')"
)
# Procrastinate has no call that takes one given job, or that changes one which waits.
_AMEND: Final = text(
    "UPDATE procrastinate_jobs SET status = CAST(:status AS procrastinate_job_status), queue_name = :queue,"
    " priority = :priority, scheduled_at = NULL, abort_requested = false WHERE id = :id"
)


@dataclass(frozen=True, slots=True)
class _Message:
    status: str
    queue: str
    priority: int
    is_postponed: bool = False


class Procrastinate(Delivery):
    def follow(self, session: Session, row: JobRow) -> None:
        found = session.execute(_READ, {"id": row.delivery, "job": row.id}).first()
        message = None if found is None else _Message(*found)
        if row.state in _END_STATUS:
            if message is not None and message.status == "todo" and row.state == "cancelled":
                _call(session, "cancel_job", job_id=row.delivery, abort=False, delete_job=False)
            elif message is not None:
                _call(session, "finish_job", job_id=row.delivery, status=_END_STATUS[row.state], delete_job=False)
            return
        due = _Message(_STATUS[row.state], _queue(row.key.isa, row.key.threads), row.priority + _URGENT * row.urgent)
        if message is not None and (message.status, due.status) == ("doing", "todo"):
            # A retry would keep its id, and with it the place at the front.
            _call(session, "finish_job", job_id=row.delivery, status="aborted", delete_job=True)
            message = None
        if message is None:
            row.delivery = _defer(session, row.id, due)
            message = _Message("todo", due.queue, due.priority)
        if message != due:
            session.execute(_AMEND, {"id": row.delivery, **asdict(due)})

    def fetch(self, session: Session, hardware: Hardware, worker: str | None) -> JobRow | None:
        # Someone may have edited Procrastinate's tables. Mending the head of the line means that no job is stranded.
        if (head := super().fetch(session, hardware, worker)) is None:
            return None
        self.follow(session, head)
        is_beyond_us = JobRow.state == "queued", JobRow.queue == hardware.isa, is_too_large_for(worker)
        if session.scalar(select(JobRow.id).where(*is_beyond_us).limit(1)):
            return head  # Procrastinate could not pass over that job.
        queues = [_queue(hardware.isa, threads) for threads in range(1, hardware.threads + 1)]
        while (message := _call(session, "fetch_job", queues=queues, worker_id=None).one()).id is not None:
            named = select(JobRow).filter_by(id=str(message.args.get("job")), delivery=message.id)
            row = session.scalar(named.with_for_update(of=JobRow))
            if row is None:
                _call(session, "finish_job", job_id=message.id, status="aborted", delete_job=False)
            elif row.state == "queued" and row.queue == hardware.isa and row.key.threads <= hardware.threads:
                return row
            else:
                self.follow(session, row)
        return None

    def ended(self) -> tuple[ColumnElement[int], ColumnElement[bool]]:
        return _MESSAGES.c.id, cast(_MESSAGES.c.status, Text).not_in(_STATUS.values())


def _queue(isa: str, threads: int) -> str:
    """A worker serves its instruction set at each thread count up to its own. Open keys wait where none listens."""
    return f"{isa}/{threads or 'any'}"


def _defer(session: Session, job_id: str, message: _Message) -> int | None:
    job = Job(
        queue=message.queue,
        priority=message.priority,
        task_name=_TASK,
        task_kwargs={"job": job_id},
        lock=None,
        queueing_lock=None,
    )
    try:
        return _MANAGER.defer_job(job, connection=session.connection().connection.driver_connection).id
    except ConnectorException as error:
        raise DBAPIError(None, None, error.__cause__ or error) from error


def _call(session: Session, query: str, **arguments: object) -> CursorResult[Any]:
    """Run one of Procrastinate's own queries. Its methods for them would use another connection."""
    return session.connection().exec_driver_sql(queries[query], arguments)
