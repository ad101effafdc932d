"""`loopwright tune`."""

import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import cast

from loopwright._building import pose
from loopwright._cli import files, hints, summary
from loopwright._cli.failures import INTERRUPTED, UsageError
from loopwright._cli.progress import progress_display
from loopwright._targets import target_to_tune
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.sizes import Size
from loopwright_tuner.settings import SamplerName, Settings


@dataclass(frozen=True, slots=True)
class Request:
    file: Path
    sizes: dict[str, Size]
    target: str
    threads: int | None
    device: int | None
    budget_seconds: float
    constant: list[str]
    numerics: str
    ranges: dict[str, tuple[float, float]]
    inputs: Path | None
    out: Path
    settings: Settings


def run(request: Request, *, as_json: bool) -> None:
    source = files.read_text(request.file, OperatorError)
    problem = pose(source, request.sizes, request.constant, request.numerics)
    problem.require_all_sizes()
    target = target_to_tune(request.target, request.threads, request.device)
    given = hints.read(problem, request.ranges, request.inputs)
    files.check_writable(request.out, sources=[path for path in (request.file, request.inputs) if path])

    # This takes a second to import, and a mistake in the request should not wait for that.
    from loopwright_workers.jobs.here import tune_here

    signal.signal(signal.SIGTERM, _as_ctrl_c)
    with progress_display(summary.title(problem, target)) as show:
        result = tune_here(
            source,
            sizes=problem.given_sizes,
            target=target,
            budget_seconds=request.budget_seconds,
            database_url=None,
            constant=problem.constant,
            numerics=problem.numerics,
            ranges=given.ranges,
            inputs=given.samples,
            settings=request.settings,
            time_plain_loops=summary.shows_plain_loops(problem, target),
            on_progress=show,
        )
    result.artifact.save(request.out)
    if as_json:
        print(json.dumps(summary.document(problem, target, result, request.out), indent=2))
    else:
        print(summary.text(problem, target, result, request.out))
    if result.ending == "interrupted":
        sys.exit(INTERRUPTED)


def settings(sampler: str, seed: int | None, stop_early: bool) -> Settings:
    try:
        return Settings(cast("SamplerName", sampler), seed, stop_early)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _as_ctrl_c(_: int, frame: FrameType | None) -> None:
    handler = signal.getsignal(signal.SIGINT)  # A shell starts background commands with it ignored.
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)
