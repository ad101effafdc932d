"""One queued job, run by a process that is no worker, and takes no other."""

from collections.abc import Callable
from typing import Final

from loopwright_runtime.cuda.target import AnyTarget
from loopwright_store import Store
from loopwright_workers.jobs.attempt import hardware_of
from loopwright_workers.jobs.stint import Stint
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.loop import Toolchain

_LEASE_SECONDS: Final = 5.0
"""Short, since whoever kills this process and tries again has to wait this long."""


def run_errand(
    store: Store, job_id: str, target: AnyTarget, should_stop: Callable[[], bool], pulse: Callable[[], None]
) -> bool:
    """False if the job is not there to be taken. Once `should_stop`, it is handed back with the budget that is left."""
    lease = store.queue.claim(hardware_of(target), job_id=job_id, lease_seconds=_LEASE_SECONDS)
    if lease is None:
        return False
    stint = Stint(store, lease, None, target, should_stop, pulse)
    with Rig() as rig:
        stint.run(rig, Toolchain())
    stint.settle()
    return True
