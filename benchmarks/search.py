"""Measures the search: its samplers against each other, what it gains from similar jobs, its pace and its memory.

A case is a name from examples/suite.toml, with other sizes if wanted: matmul:M=127,K=509. Samplers can only differ
where the default schedule is well behind the best, so each case's heading says how far behind it is.
"""

import argparse
import math
import shutil
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from benchmarks.search_jobs import Job, Times, Win, race_side_by_side, tune
from benchmarks.suite import BenchmarkError, Case, select
from loopwright_tuner.settings import SAMPLERS, SamplerName, Settings

CASES: Final = ("adaptive_pool:BC=61,H=61,W=53,OH=5,OW=9", "depthwise:C=67,H=29,W=13")
PARTS: Final = ("pace", "samplers", "similar")

_EARLY_SHARE: Final = 0.25
_WARM_SHARE: Final = 0.5
_AS_GOOD: Final = 1.05
"""A kernel has reached a time once it is this close to it. A job does not replace a winner for much less."""


@dataclass(frozen=True)
class Plan:
    folder: Path
    parts: Sequence[str]
    seeds: range
    budget_seconds: float
    long_seconds: float


def pace(cases: Iterable[Case], folder: Path, budget_seconds: float) -> Iterator[str]:
    yield f"## Pace and memory, in jobs of {budget_seconds:g} s\n"
    yield _heading("Case", "Trials", "Median trial, s", "Peak memory, MiB", "Default's share of the speed")
    jobs = []
    for case in cases:
        jobs.append(job := tune(case, folder / f"pace-{len(jobs)}.db", budget_seconds, Settings(seed=0)))
        yield _row(case.name, *_pace_of([job]), f"{1 / _ratio(case, job.wins[0], job.wins[-1]):.2f}")
    yield _row("all", *_pace_of(jobs), "")


def _pace_of(jobs: Sequence[Job]) -> tuple[int, str, int]:
    durations = [seconds for job in jobs for seconds in job.durations]
    return len(durations), f"{statistics.median(durations):.2f}", max(job.peak_bytes for job in jobs) >> 20


def _ratio(case: Case, first: Win, second: Win) -> float:
    times = race_side_by_side(case, [first, second])
    return times[first.kernel] / times[second.kernel]


def compare(case: Case, plan: Plan) -> Iterator[str]:
    """Jobs of one seed run one after another, so that a drift of the machine falls on all samplers alike."""
    samplers = SAMPLERS if "samplers" in plan.parts else SAMPLERS[:1]
    cold: dict[SamplerName, list[Job]] = {sampler: [] for sampler in samplers}
    for seed in plan.seeds:
        for sampler in samplers:
            settings = Settings(sampler, seed, stop_early=False)
            cold[sampler].append(tune(case, plan.folder / f"{sampler}-{seed}.db", plan.budget_seconds, settings))
    warm: list[Job] = []
    if "similar" in plan.parts:
        first, database = _similar(case), plan.folder / "long.db"
        long = tune(first, database, plan.long_seconds, Settings(seed=0, stop_early=False))
        for seed in plan.seeds:
            copy = shutil.copy(database, plan.folder / f"warm-{seed}.db")
            warm.append(tune(case, Path(copy), _WARM_SHARE * plan.budget_seconds, Settings(seed=seed)))
    wins = [win for job in (*cold["guided"], *warm) for win in job.wins]
    times = race_side_by_side(case, [*wins, *[job.wins[-1] for jobs in cold.values() for job in jobs]])

    yield f"## {case.name}\n"
    yield f"The default schedule has {min(times.values()) / times[wins[0].kernel]:.2f} of the best kernel's speed.\n"
    yield from _samplers(cold, times, plan.budget_seconds)
    if warm:
        yield _second_shape(first, cold["guided"], warm, times)
        yield _settling(first, long, plan.long_seconds)


def _samplers(cold: Mapping[SamplerName, Sequence[Job]], times: Times, budget_seconds: float) -> Iterator[str]:
    best = min(times.values())
    yield _heading(f"Sampler, for {budget_seconds:g} s", "Trials", "Time over the best", "By seed", "Spread")
    for sampler, jobs in cold.items():
        ratios = [times[job.wins[-1].kernel] / best for job in jobs]
        trials = statistics.median(len(job.durations) for job in jobs)
        mean, each = statistics.geometric_mean(ratios), " ".join(f"{ratio:.2f}" for ratio in ratios)
        yield _row(sampler, f"{trials:g}", f"{mean:.3f}", each, f"{max(ratios) / min(ratios) - 1:.1%}")


def _second_shape(first: Case, cold: Sequence[Job], warm: Sequence[Job], times: Times) -> str:
    goal = _AS_GOOD * statistics.median(times[job.wins[-1].kernel] for job in cold)

    def needed(jobs: Sequence[Job]) -> str:
        counts = [min((win.trial for win in job.wins if times[win.kernel] <= goal), default=math.inf) for job in jobs]
        return f"{statistics.median(counts):g} (by seed: {' '.join(f'{count:g}' for count in counts)})"

    return (
        f"\nTrials to come within {_AS_GOOD - 1:.0%} of the guided jobs' median result: {needed(cold)} from an empty"
        f" database, and {needed(warm)} after `{first.name}`."
    )


def _settling(case: Case, job: Job, budget_seconds: float) -> str:
    moment = _EARLY_SHARE * budget_seconds
    early = [job.wins[0], *[win for win in job.wins if win.seconds <= moment]][-1]
    trials, median, mebibytes = _pace_of([job])
    return (
        f"\nIn that job, the best kernel after {moment:g} s takes {_ratio(case, early, job.wins[-1]):.2f}"
        f" times as long as the best after {budget_seconds:g} s. It made {trials} trials, with a median of"
        f" {median} s, in {mebibytes} MiB."
    )


def _similar(case: Case) -> Case:
    """Each size but the smallest grows by about a fifth, and is odd."""
    sizes = {name: size if size < 8 else size * 6 // 5 | 1 for name, size in case.sizes.items()}
    return replace(case, name=f"{case.operator}:{','.join(f'{name}={n}' for name, n in sizes.items())}", sizes=sizes)


def _heading(*titles: str) -> str:
    return f"{_row(*titles)}\n|{'---|' * len(titles)}"


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default {' and '.join(CASES)}, and the suite for the pace")
    parser.add_argument("--part", action="append", choices=PARTS, dest="parts", help="run only this; repeatable")
    parser.add_argument("--seeds", type=_positive, default=5, help="jobs for each sampler (%(default)s)")
    parser.add_argument("--budget", type=_positive, default=8, help="seconds for each of those (%(default)s)")
    parser.add_argument("--long", type=_positive, default=60, help="seconds for the similar shape (%(default)s)")
    parser.add_argument("--pace", type=_positive, default=5, help="seconds for each job of the pace (%(default)s)")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    try:
        cases = select(arguments.cases or CASES, "cpu")
        if "pace" in parts:
            with tempfile.TemporaryDirectory() as folder:
                _print(pace(cases if arguments.cases else select(["suite"], "cpu"), Path(folder), arguments.pace))
        for case in cases if {*parts} - {"pace"} else ():
            with tempfile.TemporaryDirectory() as folder:
                plan = Plan(Path(folder), parts, range(arguments.seeds), arguments.budget, arguments.long)
                _print(compare(case, plan))
    except BenchmarkError as error:
        parser.error(str(error))


def _print(lines: Iterable[str]) -> None:
    print(*lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
