"""Finding a worker's peak rates while it has nothing else to do. No job ever waits for that."""

import json
import logging
import math
import subprocess
import tempfile
import time
from dataclasses import replace
from typing import IO, Final

from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_store import Hardware, Job, Peak, Store
from loopwright_workers.processes import describe_exit, spawn

_IDLE_SECONDS: Final = 2.0
"""By then the processes for the next job have started, and the cores are quiet."""
_RETRY_SECONDS: Final = 600.0

_log: Final = logging.getLogger("loopwright.worker")


class Surveyor:
    """For the worker's own thread count, and those of the jobs that it has had: once, unless the machine was busy."""

    def __init__(self, store: Store, hardware: Hardware, target: AnyTarget, lock_folder: str) -> None:
        self._store = store
        self._hardware = hardware
        self._device = target.device if isinstance(target, GpuTarget) else None
        self._lock_folder = lock_folder
        self._due = {hardware.threads: 0.0}
        self._idle_since: float | None = None
        self._survey: tuple[int, subprocess.Popen[bytes], IO[bytes]] | None = None

    def use_idle_time(self) -> None:
        """Call it again and again. It never waits."""
        self._idle_since = self._idle_since or time.monotonic()
        if self._survey is not None:
            self._collect(*self._survey)
        elif time.monotonic() - self._idle_since >= _IDLE_SECONDS:
            self._start()

    def make_way(self, job: Job | None = None) -> None:
        if job is not None and job.key.threads:
            self._due.setdefault(job.key.threads, 0.0)
        if self._survey is not None:
            _, process, output = self._survey
            process.kill()
            process.wait()
            output.close()
        self._survey = self._idle_since = None

    def _start(self) -> None:
        if threads := next((threads for threads, due in self._due.items() if due <= time.monotonic()), None):
            settings = json.dumps([self._hardware.isa, threads, self._device])
            try:
                output = tempfile.TemporaryFile()  # noqa: SIM115
                process = spawn("loopwright_workers.peaks", [settings, self._lock_folder], output=output)
            except OSError as error:
                self._give_up(threads, str(error))
            else:
                self._survey = threads, process, output

    def _collect(self, threads: int, process: subprocess.Popen[bytes], output: IO[bytes]) -> None:
        if (status := process.poll()) is None:
            return
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
        # Its libraries may print before the answer and after it.
        answer = next((line for line in lines if line.startswith('{"basis"')), None)
        if status or answer is None:
            self._give_up(threads, f"{describe_exit(status)}: {''.join(lines[-1:])}")
        else:
            found = json.loads(answer)
            peak = Peak(found["basis"], found["operations_per_second"], dict(found["bandwidths"]))
            self._store.peaks.add(replace(self._hardware, threads=threads), peak)
            self._due[threads] = time.monotonic() + _RETRY_SECONDS if peak.basis == "estimated" else math.inf
        self.make_way()

    def _give_up(self, threads: int, cause: str) -> None:
        _log.warning("cannot measure this machine's peak rates, so the dashboard may show no roofline: %s", cause)
        self._due[threads] = math.inf
