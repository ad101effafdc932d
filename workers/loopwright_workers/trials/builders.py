"""Compiling candidates ahead of their trials, on every core."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Final

from loopwright_runtime.artifact import Artifact
from loopwright_workers.memory import usable_memory
from loopwright_workers.outcomes import Failure, Refused, TimedOut
from loopwright_workers.task import Task
from loopwright_workers.trials import compiling
from loopwright_workers.trials.compiling import Compile, Compiler
from loopwright_workers.trials.process import ProcessDiedError, TrialProcess

_MEMORY_BYTES: Final = 4 << 30


@dataclass(frozen=True, slots=True)
class Build:
    schedule: str
    result: Artifact | Failure
    seconds: float


@dataclass(frozen=True, slots=True)
class _Order:
    schedule: str
    started: float
    limit_seconds: float
    is_retry: bool


class Builders:
    """Processes that each compile one schedule at a time. One starts at once, and more as they are needed."""

    def __init__(self) -> None:
        self._idle = [_start()]
        self._busy: dict[TrialProcess, _Order] = {}
        self._compiler: tuple[Compile, Task] | None = None
        self._paused_seconds = 0.0

    @property
    def pending(self) -> int:
        return len(self._busy)

    def assign(self, compile: Compile, task: Task) -> None:
        self._compiler = compile, task
        for process in self._idle:
            process.send(Compiler, compile, task)

    def reserve(self, count: int) -> None:
        """Have at least this many processes, so that they are warm when they are needed."""
        assert self._compiler is not None
        while len(self._idle) + len(self._busy) < count:
            self._idle.insert(0, _start())
            self._idle[0].send(Compiler, *self._compiler)

    def submit(self, schedule: str, limit_seconds: float, *, is_retry: bool = False) -> None:
        while self._idle and not self._idle[-1].is_alive:
            self._idle.pop().close()
        self.reserve(self.pending + 1)
        process = self._idle.pop()
        self._busy[process] = _Order(schedule, self._clock(), limit_seconds, is_retry)
        process.send(Compiler.build, schedule)

    def collect(self, timeout: float) -> list[Build]:
        """The builds that have ended, waiting up to `timeout` for one. A process that died or overran is dropped."""
        ready = wait([process.connection for process in self._busy], timeout)
        builds = []
        for process, order in list(self._busy.items()):
            seconds = self._clock() - order.started
            result: Artifact | Failure
            if process.connection in ready:
                try:
                    result = process.receive()
                    self._idle.append(process)
                except ProcessDiedError as error:
                    result = Refused(str(error), internal=True)
                    process.close()
                    if error.was_killed and not order.is_retry:  # From outside, so not for what it was compiling.
                        del self._busy[process]
                        self.submit(order.schedule, order.limit_seconds, is_retry=True)
                        continue
            elif seconds > order.limit_seconds:
                result = TimedOut(f"compiling took more than {order.limit_seconds:.3g} s")
                process.close()
            else:
                continue
            del self._busy[process]
            builds.append(Build(order.schedule, result, seconds))
        return builds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the cores to someone else. The time does not count against any build."""
        started = time.monotonic()
        processes = (*self._idle, *self._busy)  # An idle one may still be starting.
        for process in processes:
            process.pause()
        try:
            yield
        finally:
            for process in processes:
                process.resume()
            self._paused_seconds += time.monotonic() - started

    def close(self) -> None:
        for process in (*self._idle, *self._busy):
            process.close()
        self._idle.clear()
        self._busy.clear()

    def _clock(self) -> float:
        return time.monotonic() - self._paused_seconds


def _start() -> TrialProcess:
    return TrialProcess(compiling.__name__, min(_MEMORY_BYTES, usable_memory()))
