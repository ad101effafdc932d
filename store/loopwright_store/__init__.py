"""Tables, queries and the job queue. Plain values go in, and frozen records come out.

A worker's round:

    worker = store.workers.register(hardware)            # While idle: store.workers.heartbeat(worker)
    lease = store.queue.claim(hardware, worker=worker.id)
    earlier = store.trials.history(lease.job.key)
    winner = store.winners.get(lease.job.key)            # Its bytes: store.artifacts.get(winner.artifact)
    job = store.queue.heartbeat(lease)                   # Every second; stop unless job.state is "running".
    trial = store.trials.add(lease, TrialResult(...))
    winner = store.winners.promote(lease, Challenger(...), replaces=winner)
    store.queue.finish(lease)                            # Or finish(lease, error), or release(lease).

To tune in the caller's own process: `store.operators.add`, then `store.queue.submit_and_claim`.
"""

from loopwright_store.errors import (
    DatabaseError,
    DatabaseUnavailableError,
    IdempotencyError,
    JobCancelledError,
    LeaseLostError,
    QueueFullError,
    StoreError,
    UnknownSchemaError,
)
from loopwright_store.key import DEFAULT_NUMERICS, Hardware, Key, KeySize
from loopwright_store.location import home
from loopwright_store.misses import EarlierMiss
from loopwright_store.queue import LEASE_SECONDS, LOST_LEASE_LIMIT
from loopwright_store.records import (
    Best,
    Challenger,
    Ending,
    Job,
    JobRequest,
    JobState,
    Lease,
    Operator,
    Outcome,
    Page,
    Peak,
    Precedent,
    Trial,
    TrialPoint,
    TrialResult,
    Winner,
    WinnerState,
    Worker,
)
from loopwright_store.revocations import Revocation, RevokedError
from loopwright_store.schema import Migration, examine, migrate
from loopwright_store.store import Store

__all__ = [
    "DEFAULT_NUMERICS",
    "LEASE_SECONDS",
    "LOST_LEASE_LIMIT",
    "Best",
    "Challenger",
    "DatabaseError",
    "DatabaseUnavailableError",
    "EarlierMiss",
    "Ending",
    "Hardware",
    "IdempotencyError",
    "Job",
    "JobCancelledError",
    "JobRequest",
    "JobState",
    "Key",
    "KeySize",
    "Lease",
    "LeaseLostError",
    "Migration",
    "Operator",
    "Outcome",
    "Page",
    "Peak",
    "Precedent",
    "QueueFullError",
    "Revocation",
    "RevokedError",
    "Store",
    "StoreError",
    "Trial",
    "TrialPoint",
    "TrialResult",
    "UnknownSchemaError",
    "Winner",
    "WinnerState",
    "Worker",
    "examine",
    "home",
    "migrate",
]
