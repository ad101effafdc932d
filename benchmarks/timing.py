"""Times contenders in turn, so that all meet the same drift of the machine and none meets another's threads."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, TypeAlias

from benchmarks.suite import BenchmarkError

Call: TypeAlias = Callable[[], object]
Turn: TypeAlias = Callable[[Call], float]
"""Warms a call up, and gives the seconds that one takes."""

_HOPELESS: Final = 2.5
_HEATS: Final = 2
_THREADS: Final = Path("/proc/self/task")


def race(ours: Mapping[str, Call], peers: Mapping[str, Call], turn: Turn, rounds: int) -> dict[str, list[float]]:
    """Each contender's time in each round. A peer far behind the best peer in every heat sits out the other rounds."""
    calls = {**ours, **peers}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(rounds):
        if number == _HEATS:
            calls = {name: call for name, call in calls.items() if name not in _hopeless(peers, times)}
        for name in reversed(calls) if number % 2 else calls:
            times[name].append(turn(calls[name]))
    return times


def _hopeless(peers: Collection[str], times: Mapping[str, list[float]]) -> set[str]:
    return {name for name in peers if min(times[name]) > _HOPELESS * min(max(times[other]) for other in peers)}


def host_turn(call: Call, warm_seconds: float = 0.025, seconds: float = 0.05) -> float:
    """The median call, which leaves out the moments when the system took a core away."""
    wait_for_quiet()
    call()  # Any thread that it starts must exist before the cores are dealt out.
    with _own_core():
        _times(call, warm_seconds, 0)
        return statistics.median(_times(call, seconds, 3))


@contextmanager
def _own_core() -> Iterator[None]:
    """Keep the other threads off the caller's core.

    Linux may wake a worker there and leave it for a whole turn. A library that spins at its barriers then takes 8 ms
    for any call, which it would not in steady use.
    """
    cores, others = os.sched_getaffinity(0), _other_threads()
    mine = {min(cores)}

    def deal(caller: set[int], rest: set[int]) -> None:
        os.sched_setaffinity(0, caller)
        for thread in others:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, rest)

    deal(mine, cores - mine or mine)
    try:
        yield
    finally:
        deal(cores, cores)


def _times(call: Call, seconds: float, least: int) -> list[float]:
    times: list[float] = []
    start = last = time.perf_counter()
    while len(times) < least or last - start < seconds:
        call()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    return times


def wait_for_quiet(patience_seconds: float = 10) -> None:
    """Wait until the process's other threads sleep. A library's pool spins for a while after its last call."""
    deadline, quiet = time.monotonic() + patience_seconds, 0
    while quiet < 2:
        if time.monotonic() > deadline:
            raise BenchmarkError("a library's threads never stop spinning; unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")
        time.sleep(0.001)
        quiet = 0 if any(map(_is_running, _other_threads())) else quiet + 1


def _other_threads() -> set[int]:
    return {int(task.name) for task in _THREADS.iterdir()} - {threading.get_native_id()}


def _is_running(thread: int) -> bool:
    try:
        return (_THREADS / str(thread) / "stat").read_text().rpartition(")")[2].split()[0] == "R"
    except (FileNotFoundError, ProcessLookupError):  # It has just ended.
        return False
