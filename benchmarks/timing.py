"""Times contenders in turn, so that all meet the same drift of the machine and none meets another's threads."""

import statistics
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final, TypeAlias

from benchmarks.suite import BenchmarkError

Call: TypeAlias = Callable[[], object]
Turn: TypeAlias = Callable[[Call], float]
"""Warms a call up, and gives the seconds that one takes."""

_HOPELESS: Final = 2.5
_HEATS: Final = 2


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
    _times(call, warm_seconds, 1)
    return statistics.median(_times(call, seconds, 3))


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
    """Wait until the process's other threads sleep. A library's pool spins for up to 0.2 s after its last call."""
    deadline, quiet = time.monotonic() + patience_seconds, 0
    while quiet < 2:
        if time.monotonic() > deadline:
            raise BenchmarkError("a library's threads never stop spinning; unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")
        time.sleep(0.001)
        quiet = 0 if _another_thread_runs() else quiet + 1


def _another_thread_runs() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(task.name) != threading.get_native_id():
                return True
    return False
