"""What the tuning loop tells its caller, and asks of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from loopwright_runtime.artifact import Artifact
from loopwright_workers.outcomes import Outcome

Knobs: TypeAlias = Mapping[str, str]
Ending: TypeAlias = Literal["budget", "converged", "exhausted"]
Phase: TypeAlias = Literal["waiting", "starting", "searching", "confirming"]


@dataclass(frozen=True, slots=True)
class Entry:
    """A compiled candidate. Its schedule is in the task's names; one that did not come from the search has no knobs."""

    schedule: str
    artifact: Artifact
    knobs: Knobs = field(default_factory=dict)
    build_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Trial:
    """`binary` is the SHA-256 of its object code, if it compiled. `relative_time` is a multiple of the default's."""

    schedule: str
    knobs: Knobs
    outcome: Outcome
    binary: str | None
    relative_time: float | None
    duration_seconds: float


@dataclass(slots=True)
class Status:
    """Where a job stands. A time is that of one call."""

    phase: Phase = "starting"
    outcomes: dict[str, int] = field(default_factory=dict)
    best: Entry | None = None
    best_seconds: float | None = None
    default_seconds: float | None = None
    plain_seconds: float | None = None
    plain_cut_off: bool = False


class Recorder(Protocol):
    """What a contest tells of its trials and its winners."""

    def record(self, trial: Trial) -> None:
        """A trial has ended."""

    def publish(self, entry: Entry, seconds: float, evidence: Mapping[str, Any]) -> Entry | None:
        """This kernel has passed every check, and replaces the winner.

        If someone else has replaced the winner meanwhile, nothing is published, and the answer is the kernel to beat.
        """

    def withdraw(self) -> None:
        """The winner has been shown to be wrong, and must be served no longer."""


class Reporter(Recorder, Protocol):
    """Whatever its methods raise ends the job at once, and passes through. That is how a job is cancelled."""

    def pulse(self, status: Status) -> float:
        """Called several times a second. Gives the job's budget in seconds, which may have grown."""
