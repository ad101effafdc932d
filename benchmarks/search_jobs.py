"""Tuning jobs as the search's benchmark needs them: each in a database of its own, with its winners kept for a race."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final, TypeAlias

import numpy as np

from benchmarks.suite import Case
from benchmarks.timing import host_turn, race
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.host import host_target
from loopwright_runtime.kernel import Kernel
from loopwright_store import Store
from loopwright_tuner.settings import Settings
from loopwright_workers.jobs.here import Progress, tune_here

_ROUNDS: Final = 21
_MOST_TRIALS: Final = 1_000_000


@dataclass(frozen=True)
class Win:
    """A winner, with the number of its trial, and how long its job had run when it won."""

    kernel: bytes
    trial: int
    seconds: float


@dataclass(frozen=True)
class Job:
    wins: Sequence[Win]
    durations: Sequence[float]
    """How long each trial took to compile, check and time."""
    peak_bytes: int


Times: TypeAlias = Mapping[bytes, float]


def tune(case: Case, database: Path, budget_seconds: float, settings: Settings) -> Job:
    peaks = [0]

    def watch(_: Progress) -> None:
        peaks.append(_peak_bytes())

    Path("/proc/self/clear_refs").write_text("5")  # Starts this process's peak afresh.
    with Store(database) as store:
        result = tune_here(
            case.source,
            sizes=case.sizes,
            constant=case.constant,
            ranges=case.ranges,
            target=host_target(),
            budget_seconds=budget_seconds,
            database_url=store.url,
            settings=settings,
            on_progress=watch,
        )
        job, trials = store.jobs.get(result.job), store.trials.page(result.job, limit=_MOST_TRIALS).items
        assert job is not None
        wins = []
        for winner in reversed(store.winners.history(job.key)):
            seconds = (winner.created_at - job.created_at).total_seconds()
            wins.append(Win(store.artifacts.get(winner.artifact) or b"", winner.trial or 1, seconds))
    return Job(wins, [trial.result.duration_seconds or 0 for trial in trials], max(peaks))


def _peak_bytes() -> int:
    """The sum of the peaks of this process and its children, which is at least the peak of their sum."""
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in _read(path).split()]
    lines = [line for pid in ("self", *children) for line in _read(Path(f"/proc/{pid}/status")).splitlines()]
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM:"))


def _read(path: Path) -> str:
    with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
        return path.read_text()
    return ""


def race_side_by_side(case: Case, wins: Iterable[Win]) -> Times:
    """The seconds of one call of each kernel, into the same result, as tuning times it."""
    inputs = case.inputs()
    constants = {name: inputs[name] for name in case.constant}
    varying = {name: array for name, array in inputs.items() if name not in constants}
    codes = list(dict.fromkeys(win.kernel for win in wins))
    kernels = [Kernel(Artifact.from_bytes(code)).bind(**constants) for code in codes]
    out = kernels[0](**varying)
    calls = {str(place): partial(kernel, **varying, out=out) for place, kernel in enumerate(kernels)}
    times = np.array([*race(calls, {}, partial(host_turn, warm_seconds=0.004, seconds=0.002), _ROUNDS).values()])
    # Many short rounds, each compared within itself, since the machine's speed changes from one second to the next.
    pace = np.exp(np.log(times).mean(axis=0))
    return dict(zip(codes, np.median(times / pace, axis=1) * np.median(pace), strict=True))
