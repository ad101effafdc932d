"""One job, run in the calling process and recorded in the database."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.target import Target


@dataclass(frozen=True, slots=True)
class Progress:
    """Where a job stands. `waiting` means that an equal job is running elsewhere."""

    phase: Literal["waiting", "starting", "searching", "confirming"]
    elapsed_seconds: float
    budget_seconds: float
    outcomes: Mapping[str, int]
    """This run's trials, counted by outcome: measured, wrong, crashed, timed_out or refused."""
    best_seconds: float | None
    default_seconds: float | None

    @property
    def trials(self) -> int:
        return sum(self.outcomes.values())


@dataclass(frozen=True, slots=True)
class TuningResult:
    job: str
    artifact: Artifact
    schedule: str
    """In the caller's names."""
    seconds: float
    default_seconds: float | None
    """None if the default schedule failed, or the job ended before it was timed."""
    plain_seconds: float | None
    """None if plain loops were not timed. With `plain_cut_off`, they took longer than this."""
    plain_cut_off: bool
    outcomes: Mapping[str, int]
    earlier_trials: int
    """The trials of earlier jobs that this one went on from."""
    elapsed_seconds: float
    ending: Literal["budget", "exhausted", "cancelled", "interrupted"]
    operations: int
    bytes_moved: int

    @property
    def trials(self) -> int:
        return sum(self.outcomes.values())


def tune_here(
    source: str,
    *,
    sizes: Mapping[str, int],
    target: Target,
    budget_seconds: float,
    database_url: str,
    constant: Iterable[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
    time_plain_loops: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> TuningResult:
    """Tune an operator on this machine, going on from what the database holds for it.

    `on_progress` is called on the calling thread, after each trial and at least every half second, but never while a
    kernel is being timed. Ctrl-C ends the job and returns the best so far, with `ending` "interrupted"; before the
    first kernel it raises KeyboardInterrupt. Raises OperatorError, TargetError or TuningError.
    """
    raise NotImplementedError
