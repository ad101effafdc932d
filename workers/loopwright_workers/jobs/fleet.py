"""Workers as child processes of the service. Run as a module, this is one of them."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import Error, ServiceError
from loopwright_runtime.host import tuning_target
from loopwright_store import DatabaseError, Store
from loopwright_workers import logs
from loopwright_workers.jobs.attempt import hardware_of
from loopwright_workers.jobs.worker import run_worker
from loopwright_workers.processes import describe_exit, die_with_parent, spawn

_MODULE: Final = "loopwright_workers.jobs.fleet"
_WATCH_SECONDS: Final = 1.0
_SHUTDOWN_SECONDS: Final = 5.0

_log: Final = logging.getLogger("loopwright.worker")


@contextmanager
def local_workers(database_url: str | None, target: AnyTarget, count: int) -> Iterator[None]:
    """Keep `count` workers running, and replace any that dies. Their hardware is registered before the block starts.

    On leaving the block they hand their jobs back and exit. They also exit when this process is killed.
    """
    if count == 0:
        yield
        return
    hardware = hardware_of(target)
    try:
        with Store(database_url) as store:
            url, ids = store.url, [store.workers.register(hardware).id for _ in range(count)]
    except DatabaseError as error:
        raise ServiceError(str(error)) from error
    stopping = threading.Event()
    supervisor = threading.Thread(target=_supervise, args=(url, target, ids, stopping), name="workers", daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stopping.set()
        supervisor.join()


def _supervise(url: str, target: AnyTarget, ids: list[str], stopping: threading.Event) -> None:
    """This one thread starts them all, since a child is tied to the life of the thread that started it."""
    processes: dict[str, subprocess.Popen[bytes]] = {}
    while True:
        for worker_id in ids:
            if worker_id in processes and (status := processes[worker_id].poll()) is not None:
                del processes[worker_id]
                _retire(url, worker_id, status)
            if worker_id not in processes:
                try:
                    processes[worker_id] = _start(url, target, worker_id)
                except OSError as error:  # Whatever took the memory or the processes may give them back.
                    _log.warning("cannot start a worker: %s", error, extra={"worker": worker_id})
        if stopping.wait(_WATCH_SECONDS):
            break
    for process in processes.values():
        process.terminate()
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    for worker_id, process in processes.items():
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()
        if status := process.wait():
            _retire(url, worker_id, status)


def _start(url: str, target: AnyTarget, worker_id: str) -> subprocess.Popen[bytes]:
    settings = json.dumps([target.isa.name, target.threads, target.device if isinstance(target, GpuTarget) else None])
    # The URL may hold a password, and anyone can read a command line.
    return spawn(
        _MODULE, [worker_id, settings, str(_log.getEffectiveLevel())], environment={"LOOPWRIGHT_DATABASE_URL": url}
    )


def _retire(url: str, worker_id: str, status: int) -> None:
    """Free its job now, not when the lease runs out."""
    fate = f"was {describe_exit(status)}" if status < 0 else describe_exit(status)
    _log.warning("the worker %s", fate, extra={"worker": worker_id})
    try:
        with Store(url) as store:
            store.workers.retire(worker_id, fate)
    except DatabaseError as error:
        _log.warning("%s", error, extra={"worker": worker_id})


def _main(worker_id: str, settings: str, log_level: str) -> None:
    die_with_parent(signal.SIGTERM)
    logs.configure()
    _log.setLevel(int(log_level))
    try:
        run_worker(os.environ["LOOPWRIGHT_DATABASE_URL"], tuning_target(*json.loads(settings)), worker_id=worker_id)
    except Error as error:
        _log.error("%s", error, extra={"worker": worker_id})
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
