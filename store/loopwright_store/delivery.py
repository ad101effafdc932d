"""Which job a worker gets next. A job's own row always has the last word on its state."""

from sqlalchemy import ColumnElement, Select, exists, select
from sqlalchemy.orm import Session

from loopwright_store.key import Hardware
from loopwright_store.models.jobs import TURN, JobRow, WorkerRow
from loopwright_store.models.kernels import KeyRow


class Delivery:
    """Straight from the table of jobs, as in SQLite. Call its methods inside a `write`."""

    def follow(self, session: Session, row: JobRow) -> None:
        """Hear that a job is new, or that its state, turn or hardware has changed."""

    def fetch(self, session: Session, hardware: Hardware, worker: str | None) -> JobRow | None:
        """Lock the queued job whose turn it is on this hardware. The caller starts it in the same transaction."""
        return session.scalar(next_in_turn(hardware, worker).with_for_update(of=JobRow))

    def ended(self) -> tuple[ColumnElement[int], ColumnElement[bool]] | None:
        """If deliveries have a table: its primary key, and what tells those that have ended."""
        return None


def next_in_turn(hardware: Hardware, worker: str | None) -> Select[JobRow]:
    fits = (JobRow.state == "queued", JobRow.queue == hardware.isa, KeyRow.threads <= hardware.threads)
    return select(JobRow).join(KeyRow).where(*fits, ~is_too_large_for(worker)).order_by(*TURN).limit(1)


def is_too_large_for(worker: str | None) -> ColumnElement[bool]:
    return exists().where(WorkerRow.id == worker, WorkerRow.memory_bytes < JobRow.memory_bytes)
