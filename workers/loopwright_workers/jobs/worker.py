"""A worker: takes the jobs for its hardware, one at a time."""

import errno
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from loopwright_compiler import COMPILER_VERSION
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import ServiceError
from loopwright_store import (
    DatabaseError,
    DatabaseUnavailableError,
    Lease,
    LeaseLostError,
    RevokedError,
    Store,
    UnknownSchemaError,
    Worker,
)
from loopwright_workers.jobs.attempt import hardware_of
from loopwright_workers.jobs.outages import Outages
from loopwright_workers.jobs.signals import stop_requests
from loopwright_workers.jobs.stint import Stint, job_log
from loopwright_workers.jobs.surveyor import Surveyor
from loopwright_workers.memory import usable_memory
from loopwright_workers.trials.cores import Cores
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.loop import Toolchain

_POLL_SECONDS: Final = 0.15
_HEARTBEAT_SECONDS: Final = 3.0
_REBUILD_SECONDS: Final = 60.0
_DISK_FULL: Final = (errno.ENOSPC, errno.EDQUOT)

_log: Final = logging.getLogger("loopwright.worker")


def run_worker(
    database_url: str | None, target: AnyTarget, *, worker_id: str | None = None, toolchain: Toolchain | None = None
) -> None:
    """Work until SIGTERM or SIGINT, then hand the present job back and return. Call it on the main thread.

    Logs to the `loopwright.worker` logger. Raises TargetError if this machine cannot run `target`, and ServiceError for
    trouble that waiting cannot cure. Without a URL, the environment names the database.
    """
    hardware, toolchain = hardware_of(target), toolchain or Toolchain()
    _require_lock_folder(toolchain)
    try:
        with stop_requests(signal.SIGTERM, signal.SIGINT) as should_stop:
            outages = Outages(should_stop)
            with outages.insist(partial(Store, database_url)) as store:
                worker = outages.insist(partial(store.workers.register, hardware, worker_id, usable_memory()))
                _log.info("takes jobs for %s, on %s", hardware.isa, _describe(target), extra={"worker": worker.id})
                try:
                    _Shift(store, worker, target, toolchain, should_stop, outages).run()
                finally:
                    outages.insist(partial(store.workers.retire, worker.id))
    except DatabaseUnavailableError as error:
        _log.warning("stopping without the database; any job goes on elsewhere when its lease runs out: %s", error)
    except DatabaseError as error:
        raise ServiceError(str(error)) from error


def _require_lock_folder(toolchain: Toolchain) -> None:
    try:
        Cores(Path(toolchain.lock_folder())).close()
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise ServiceError(
                f"cannot keep the locks of this host's workers in {toolchain.lock_folder()}: {error.strerror}; "
                "set LOOPWRIGHT_LOCK_FOLDER to a folder that they can all write to"
            ) from None


def _describe(target: AnyTarget) -> str:
    if isinstance(target, GpuTarget):
        return f"GPU {target.device} ({target.chip})"
    return f"up to {target.threads} threads"


class _Shift:
    def __init__(
        self,
        store: Store,
        worker: Worker,
        target: AnyTarget,
        toolchain: Toolchain,
        should_stop: Callable[[], bool],
        outages: Outages,
    ) -> None:
        self._store = store
        self._worker = worker
        self._target = target
        self._toolchain = toolchain
        self._should_stop = should_stop
        self._outages = outages
        self._health_file = os.environ.get("LOOPWRIGHT_HEALTH_FILE")
        self._surveyor = Surveyor(store, worker.hardware, target, toolchain.lock_folder())
        self._lease: Lease | None = None
        self._next_heartbeat = self._next_rebuild = 0.0

    def run(self) -> None:
        while self._lease is not None or not self._should_stop():
            try:
                self._round()
            except RevokedError as error:
                self._stand_down(error)
            except UnknownSchemaError:
                raise
            except (DatabaseError, OSError) as error:
                self._outages.wait_after(error)  # First, since handing the job back waits for the outage's end.
                self._abandon(error)

    def _round(self) -> None:
        """Each job has processes of its own, which are warm by the time that it comes."""
        Cores(Path(self._toolchain.lock_folder())).close()  # Take no job that a full disk would keep from running.
        with Rig() as rig:
            while self._lease is None:
                if self._should_stop():
                    self._surveyor.make_way()
                    return
                self._lease = self._outages.insist(self._look_for_job)
            self._surveyor.make_way(self._lease.job)
            stint = Stint(self._store, self._lease, self._worker, self._target, self._should_stop, self._show_life)
            stint.run(rig, self._toolchain)
        # The processes are gone by now, so nothing waits with us if the database is away.
        self._lease = self._outages.insist(stint.settle)
        self._next_heartbeat = 0.0  # It may have handed the job back because its compiler is revoked.
        self._outages.end()

    def _look_for_job(self) -> Lease | None:
        now = time.monotonic()
        if now >= self._next_heartbeat:
            self._store.check()
            self._store.revocations.check(COMPILER_VERSION)
            self._show_life()
        if lease := self._store.queue.claim(self._worker.hardware, worker=self._worker.id):
            return lease
        self._outages.end()
        if now >= self._next_rebuild and not self._store.rebuilds.queue_next(self._worker.hardware, COMPILER_VERSION):
            self._next_rebuild = now + _REBUILD_SECONDS
        self._surveyor.use_idle_time()
        time.sleep(_POLL_SECONDS)
        return None

    def _stand_down(self, error: RevokedError) -> None:
        """Leave all jobs to others. A revocation is for ever, so it does not exit only to be started again."""
        _log.error("takes no more jobs: %s", error, extra={"worker": self._worker.id})
        self._surveyor.make_way()
        self._outages.insist(partial(self._store.workers.retire, self._worker.id))
        while not self._should_stop():
            time.sleep(_POLL_SECONDS)

    def _abandon(self, error: Exception) -> None:
        """An outage is not the job's doing. Anything else may be, so it counts as a crash, of which it may have few."""
        lease, self._lease = self._lease, None
        if lease is None:
            return
        log = job_log(lease, self._worker)
        log.warning("leaving the job: %s", error)
        try:
            if isinstance(error, DatabaseUnavailableError) or getattr(error, "errno", None) in _DISK_FULL:
                self._outages.insist(partial(self._store.queue.release, lease))
            else:
                self._next_heartbeat = 0.0
                self._store.workers.retire(self._worker.id, f"could not go on: {error}")
        except LeaseLostError as lost:
            log.warning("a late write was refused: %s", lost)
        except DatabaseError as failure:
            log.warning("the job stays until its lease runs out: %s", failure)

    def _show_life(self) -> None:
        """During a job too: after a long outage, the worker may have been struck off the list."""
        if time.monotonic() < self._next_heartbeat:
            return
        self._store.workers.heartbeat(self._worker)
        self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
        if self._health_file:
            with suppress(OSError):  # The file stays old, which is the right answer.
                Path(self._health_file).touch()
