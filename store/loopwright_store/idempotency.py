"""Keys that make it safe to submit a job again when the answer was lost."""

from sqlalchemy.orm import Session

from loopwright_store.database import now
from loopwright_store.errors import IdempotencyError
from loopwright_store.key import Key, digest
from loopwright_store.models.jobs import IdempotencyRow, JobRow
from loopwright_store.records import JobRequest


def recall(session: Session, idempotency_key: str, request: JobRequest, sample: str | None) -> JobRow | None:
    """The job that this owner got with this key before. Raises `IdempotencyError` if it was for another request."""
    row = session.get(IdempotencyRow, digest(request.owner, idempotency_key))
    if row is None:
        return None
    if row.request != _digest(request, sample) or not _could_be_one(row.job.key.value(None), request.key):
        raise IdempotencyError(f"this idempotency key was used for another request, in job {row.job_id}; use a new key")
    return row.job


def remember(session: Session, idempotency_key: str, request: JobRequest, sample: str | None, job: JobRow) -> None:
    name = digest(request.owner, idempotency_key)
    session.add(IdempotencyRow(id=name, request=_digest(request, sample), job_id=job.id, created_at=now(session)))


def _digest(request: JobRequest, sample: str | None) -> str:
    """All but the hardware: what `cpu` means can change between tries, as workers come and go."""
    weights = {name: sorted(pairs.items()) for name, pairs in request.weights.items()}
    wishes = (dict(request.ranges), dict(request.search), request.starts, weights)
    return digest(request.key.problem, float(request.budget_seconds), request.priority, sample, *wishes)


def _could_be_one(first: Key, second: Key) -> bool:
    families = (first.isa.partition(":")[0], second.isa.partition(":")[0])
    isas_agree = first.isa in (second.isa, families[1]) or second.isa == families[0]
    return isas_agree and (first.threads == second.threads or None in (first.threads, second.threads))
