"""`lw.tune`: a whole job in this process, recorded in the embedded database."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loopwright._arguments import by_name
from loopwright._budget import budget_seconds
from loopwright._building import pose
from loopwright._targets import target_to_tune
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.numerics import DEFAULT_NUMERICS
from loopwright_runtime.sizes import GivenSize
from loopwright_tuner.settings import SamplerName, Settings


@dataclass(frozen=True, slots=True)
class TuneResult:
    """The best kernel known when a job ended, whether this job or an earlier one found it."""

    kernel: Kernel
    schedule: str = field(repr=False)
    seconds: float
    """The time of one call. For a range, the weighted geometric mean over the sizes at which it was timed."""
    default_seconds: float | None
    """The same for the default schedule, if it was timed."""
    trials: int
    """The number of candidates that this job tried."""
    outcomes: Mapping[str, int]
    """Those trials by outcome: `measured`, `wrong`, `crashed`, `timed_out` or `refused`."""
    interrupted: bool
    """Whether Ctrl-C ended the job."""
    ending: str
    """Why it ended: `budget`, `converged` (nothing improved for long), `exhausted`, `cancelled` or `interrupted`."""
    job: str
    """The job's id in the database."""


def tune(
    source: str,
    sizes: Mapping[str, GivenSize] | None = None,
    target: str = "cpu",
    budget: float | str = 30,
    constant: Iterable[str] = (),
    *,
    threads: int | None = None,
    device: int | None = None,
    numerics: str = DEFAULT_NUMERICS,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    sampler: SamplerName = "guided",
    seed: int | None = None,
    stop_early: bool = True,
) -> TuneResult:
    """Search for the fastest correct kernel on this machine for `budget` seconds, going on from earlier jobs.

    A size is a number, or a range such as `(1, 512)`. With `numerics="fixed"`, every candidate gives the same bits.

    Candidates are checked and timed on random inputs. `ranges` gives the lowest and highest value of some, and `inputs`
    (arrays by name, or the path of an `.npz` file) gives others whole. Ctrl-C returns the best so far.

    With the target "cuda", `device` is the number of the GPU to tune on: by default the current one, or else the first.

    `sampler` is `guided`, our own, or Optuna's `tpe` or `random`, and `seed` fixes its draws. With `stop_early`, the
    job ends before its budget does once nothing has improved for long.
    """
    problem, seconds = pose(source, sizes, constant, numerics), budget_seconds(budget)
    machine = target_to_tune(target, threads, device)
    problem.require_all_sizes()
    bounds = by_name(ranges, "ranges must map names to bounds, such as {'X': (0.1, 10)}")
    settings = Settings(sampler, seed, stop_early)

    # These take a second to import, and a mistake in the request should not wait for that.
    from loopwright_workers.checking import load_samples
    from loopwright_workers.jobs.here import tune_here

    if isinstance(inputs, str | os.PathLike):
        samples = load_samples(Path(inputs).read_bytes())
    else:
        samples = by_name(inputs, "inputs must be the path of an .npz file, or map names to arrays")
    result = tune_here(
        problem.operator.source,
        sizes=problem.given_sizes,
        target=machine,
        budget_seconds=seconds,
        database_url=None,
        constant=problem.constant,
        numerics=numerics,
        ranges=bounds,
        inputs=samples,
        settings=settings,
    )
    return TuneResult(
        kernel=Kernel(result.artifact),
        schedule=result.schedule,
        seconds=result.seconds,
        default_seconds=result.default_seconds,
        trials=result.trials,
        outcomes=dict(result.outcomes),
        interrupted=result.ending == "interrupted",
        ending=result.ending,
        job=result.job,
    )
