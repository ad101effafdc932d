"""The fleet: who tunes, on what, and whether they are still there."""

import secrets
import socket
from dataclasses import asdict, dataclass
from typing import Final

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from loopwright_store import jobs
from loopwright_store.database import Database, now
from loopwright_store.key import Hardware
from loopwright_store.models.base import moment, storable
from loopwright_store.models.jobs import JobRow, WorkerRow
from loopwright_store.records import Worker

SILENCE_SECONDS: Final = 20.0
"""A worker that sends no heartbeat for this long is taken to be gone."""


@dataclass(frozen=True, slots=True)
class Workers:
    _database: Database

    def register(self, hardware: Hardware, worker_id: str | None = None, memory_bytes: int = 0) -> Worker:
        """Announce a worker, and settle the jobs that waited for one.

        A parent may register for its child, which then does so again under the same id.
        """
        with self._database.write() as session:
            jobs.settle(session, hardware)
            time = now(session)
            # Of the workers that are gone only the hardware is of use, and this one has the same.
            session.execute(delete(WorkerRow).filter_by(**asdict(hardware)).where(WorkerRow.expires_at <= time))
            row = WorkerRow(
                id=worker_id or secrets.token_hex(6),
                **asdict(hardware),
                host=socket.gethostname(),
                started_at=time,
                heartbeat_at=time,
                expires_at=time + SILENCE_SECONDS,
                memory_bytes=memory_bytes,
            )
            session.merge(row)
            return _record(row, time, job=None)

    def heartbeat(self, worker: Worker) -> None:
        """Send one every few seconds while idle. A worker that was given up for gone is registered again."""
        with self._database.write_locked_rows() as session:
            known = touch(session, worker.id)
        if not known:
            self.register(worker.hardware, worker.id, worker.memory_bytes)

    def retire(self, worker_id: str, reason: str | None = None) -> None:
        """Mark a worker as gone. A job that it still held can be taken over at once, which counts as a lost lease.

        `reason` says what became of the worker, such as "was killed by signal 9", for the error of such a job.
        """
        with self._database.write() as session:
            held = update(JobRow).filter_by(state="running", worker_id=worker_id)
            session.execute(held.values(expires_at=0.0, loss=func.coalesce(storable(reason), JobRow.loss)))
            session.execute(update(WorkerRow).filter_by(id=worker_id).values(expires_at=0.0))

    def all(self) -> tuple[Worker, ...]:
        """Living workers and those that are gone, oldest first."""
        with self._database.read() as session:
            time = now(session)
            running = session.execute(select(JobRow.worker_id, JobRow.id).filter_by(state="running"))
            job_of = {row.worker_id: row.id for row in running}
            rows = session.scalars(select(WorkerRow).order_by(WorkerRow.started_at, WorkerRow.id))
            return tuple(_record(row, time, job_of.get(row.id)) for row in rows)


def known_hardware(session: Session) -> list[Hardware]:
    """Of the living workers, and of those that are gone."""
    return [
        Hardware(*row) for row in session.execute(select(WorkerRow.isa, WorkerRow.chip, WorkerRow.threads).distinct())
    ]


def touch(session: Session, worker_id: str) -> bool:
    row = session.get(WorkerRow, worker_id, with_for_update=True)
    if row is not None:
        row.heartbeat_at = now(session)
        row.expires_at = row.heartbeat_at + SILENCE_SECONDS
    return row is not None


def _record(row: WorkerRow, time: float, job: str | None) -> Worker:
    hardware = Hardware(row.isa, row.chip, row.threads)
    alive = row.expires_at > time
    return Worker(
        row.id, hardware, row.host, alive, job, moment(row.started_at), moment(row.heartbeat_at), row.memory_bytes
    )
