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

from loopwright_store.errors import DatabaseError, JobCancelledError, LeaseLostError, StoreError, UnknownSchemaError
from loopwright_store.key import DEFAULT_NUMERICS, Hardware, Key
from loopwright_store.location import home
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
    Precedent,
    Trial,
    TrialResult,
    Winner,
    Worker,
)
from loopwright_store.store import Store

__all__ = [
    "DEFAULT_NUMERICS",
    "LEASE_SECONDS",
    "LOST_LEASE_LIMIT",
    "Best",
    "Challenger",
    "DatabaseError",
    "Ending",
    "Hardware",
    "Job",
    "JobCancelledError",
    "JobRequest",
    "JobState",
    "Key",
    "Lease",
    "LeaseLostError",
    "Operator",
    "Outcome",
    "Page",
    "Precedent",
    "Store",
    "StoreError",
    "Trial",
    "TrialResult",
    "UnknownSchemaError",
    "Winner",
    "Worker",
    "home",
]
