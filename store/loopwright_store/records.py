"""The values that go into the store and come out of it. Every schedule here is under canonical names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from loopwright_store.key import Hardware, Key

JobState: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Outcome: TypeAlias = Literal["measured", "wrong", "crashed", "timed_out", "refused"]
Ending: TypeAlias = Literal["budget", "converged", "exhausted"]
Basis: TypeAlias = Literal["measured", "estimated", "rated"]
WinnerState: TypeAlias = Literal["present", "replaced", "revoked"]

LIVE_STATES: Final = ("queued", "running")

FIRST_TRIALS: Final = 4
"""How many trials a job may make ahead of its priority, in search of a first kernel."""

Item = TypeVar("Item")


def awaits_first_kernel(has_kernel: bool, trials: int) -> bool:
    return not has_kernel and trials < FIRST_TRIALS


@dataclass(frozen=True, slots=True)
class Page(Generic[Item]):
    """`next` is the `cursor` that gives the page after this one, or None on the last."""

    items: tuple[Item, ...]
    next: int | None


@dataclass(frozen=True, slots=True)
class Operator:
    """`source` is the first text that was seen with this id."""

    id: str
    name: str
    source: str
    canonical_source: str


@dataclass(frozen=True, slots=True)
class JobRequest:
    """`source` is the caller's own text, `inputs` the bytes of an `.npz`. Higher priorities run first."""

    key: Key
    source: str
    budget_seconds: float
    priority: int = 0
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    inputs: bytes | None = field(default=None, repr=False)
    name: str | None = None
    """What `source` calls the operator, since its id leaves that out. By default, the name that it was added under."""
    search: Mapping[str, Any] = field(default_factory=dict)
    """The search's settings that differ from their defaults."""
    weights: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    """For each size that is a range, how much each of its values matters. A shared job takes the latest."""
    owner: str | None = None
    """The id of the token that asks. A shared job stays with its first owner."""
    starts: tuple[str, ...] = ()
    """Schedules to try first. Nothing about them is trusted."""


@dataclass(frozen=True, slots=True)
class Best:
    """A job's best kernel: the last winner that it promoted, or else the one that it found in place."""

    artifact: str
    seconds: float
    schedule: str


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    key: Key
    name: str
    source: str
    state: JobState
    priority: int
    budget_seconds: float
    spent_seconds: float
    """The time under a lease, over all attempts, as of the last write."""
    ranges: Mapping[str, tuple[float, float]]
    has_inputs: bool
    search: Mapping[str, Any]
    weights: Mapping[str, Mapping[int, float]]
    owner: str | None
    starts: tuple[str, ...]
    attempt: int
    worker: str | None
    trials: int
    failures: Mapping[str, int]
    """Its trials that gave no time, counted by outcome."""
    best: Best | None
    plain_seconds: float | None
    default_seconds: float | None
    error: str | None
    ending: Ending | None
    """Why its search ended, once it has."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    memory_bytes: int
    """What it needs, if a worker has left it to one that has that much. Otherwise 0."""

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def awaits_first_kernel(self) -> bool:
        return awaits_first_kernel(self.best is not None, self.trials)

    @property
    def remaining_seconds(self) -> float:
        return max(self.budget_seconds - self.spent_seconds, 0.0)


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write to a job. `job` is as it was when claimed: its key is settled, with the claimant's chip."""

    job: Job
    seconds: float


@dataclass(frozen=True, slots=True)
class TrialResult:
    """Only a `measured` trial has `seconds`. `binary` is a hash of the code, by which repeats are known.

    `knobs` hold the chosen values as text. A number there is a rank, as revision 0001 stored them.
    """

    schedule: str
    knobs: Mapping[str, int | str]
    outcome: Outcome
    seconds: float | None = None
    detail: str | None = None
    binary: str | None = None
    compiler_version: str | None = None
    relative_time: float | None = None
    """As a multiple of the default schedule's. Unlike `seconds`, it is free of the machine's drift."""
    duration_seconds: float | None = None
    """How long it took to compile, check and time."""

    def __post_init__(self) -> None:
        if (self.outcome == "measured") != (self.seconds is not None):
            raise ValueError(f"a trial has a time if and only if it was measured: {self.outcome}, {self.seconds}")


@dataclass(frozen=True, slots=True)
class Trial:
    """`number` counts from 1 within the job. `elapsed_seconds` is the time that the job had spent when it ended."""

    job: str
    number: int
    elapsed_seconds: float
    result: TrialResult


class TrialPoint(NamedTuple):
    """As much of a trial as a chart needs. A job may have very many."""

    number: int
    elapsed_seconds: float
    outcome: Outcome
    seconds: float | None
    relative_time: float | None
    knob: str | None
    """The value of the one knob that was asked for."""


@dataclass(frozen=True, slots=True)
class Challenger:
    """A verified kernel. `artifact` is the bytes of its `.lwk`; `evidence` says, in JSON, how it was checked."""

    artifact: bytes = field(repr=False)
    compiler_version: str
    schedule: str
    seconds: float
    evidence: Mapping[str, Any] = field(default_factory=dict)
    trial: int | None = None


@dataclass(frozen=True, slots=True)
class Winner:
    """The best kernel for a key on the chip `key.chip`. `artifact` is a SHA-256. A held winner is never replaced."""

    id: int
    key: Key
    artifact: str
    compiler_version: str
    schedule: str
    seconds: float
    evidence: Mapping[str, Any]
    job: str
    trial: int | None
    held: bool
    created_at: datetime
    state: WinnerState = field(default="present", compare=False)
    signature: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Precedent:
    """A present winner, as the knobs of its trial."""

    key: Key
    knobs: Mapping[str, int | str]


@dataclass(frozen=True, slots=True)
class Peak:
    """Of f32 arithmetic, and of reading. `bandwidths` are bytes a second, by the bytes that are read over and over."""

    basis: Basis
    operations_per_second: float
    bandwidths: Mapping[int, float]

    def bytes_per_second(self, footprint: int) -> float:
        """The most that data of this size can hope for. Less data fits a nearer cache, so it rounds down."""
        start = max((size for size in self.bandwidths if size <= footprint), default=0)
        return max(rate for size, rate in self.bandwidths.items() if size >= start)


@dataclass(frozen=True, slots=True)
class Worker:
    id: str
    hardware: Hardware
    host: str
    alive: bool
    job: str | None
    started_at: datetime
    heartbeat_at: datetime
    memory_bytes: int
    """The most that a job may use there."""
