"""What answers hold. Every schedule here is in the caller's names."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from loopwright_service.requests import SearchSettings
from loopwright_store import Ending, JobState, Outcome, WinnerState


class Tensor(BaseModel):
    name: str
    dtype: str
    rank: int


class Remark(BaseModel):
    line: int
    column: int
    detail: str


class Operator(BaseModel):
    id: str = Field(description="A hash of the structure. Spacing, comments and local names do not change it.")
    name: str
    docstring: str | None
    source: str
    sizes: dict[str, int | None] = Field(description="Every size, with its default if it has one.")
    inputs: list[Tensor]
    results: list[Tensor]
    warnings: list[Remark]


class Range(BaseModel):
    """Both ends are included."""

    min: int
    max: int


class Keyed(BaseModel):
    """What identifies a kernel. Until a worker settles it, a job's target may be `cpu` or `cuda`."""

    operator: str
    sizes: dict[str, int | Range]
    target: str
    chip: str | None
    threads: int | None = Field(description="Null until a worker settles it. For a GPU, 1.")
    constant: list[str]
    numerics: str


class Best(BaseModel):
    artifact: str = Field(description="The SHA-256 of the `.lwk` file.")
    seconds: float
    schedule: str
    signature: str | None = Field(default=None, description="Over the hash and the key, if the workers sign.")


class Weights(BaseModel):
    values: list[int]
    weights: list[float]


class Job(Keyed, SearchSettings):
    id: str
    name: str
    source: str = Field(description="The text whose names the schedules use.")
    state: JobState
    waiting: str | None = Field(description="Why a queued job cannot start, when no worker fits it.")
    error: str | None
    ending: Ending | None = Field(description="Why its search ended. `converged`: nothing had improved for long.")
    priority: int
    budget_seconds: float
    spent_seconds: float
    ranges: dict[str, list[int | float]]
    weights: dict[str, Weights] = Field(description="For each range of sizes that has them, the values seen most.")
    has_inputs: bool
    attempt: int
    worker: str | None
    trials: int
    failures: dict[str, int] = Field(description="The trials that gave no time, counted by outcome.")
    best: Best | None
    plain_seconds: float | None
    default_seconds: float | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Trial(BaseModel):
    number: int
    outcome: Outcome
    seconds: float | None
    detail: str | None
    schedule: str
    relative_time: float | None = Field(description="Its time as a multiple of the default schedule's, free of drift.")
    knobs: dict[str, int | str] = Field(description="The value that the search chose for each knob.")
    elapsed_seconds: float = Field(description="The time that the job had spent when the trial ended.")


class _Stored(Keyed, Best):
    held: bool = Field(description="Whether a rollback keeps it in place.")
    compiler_version: str
    evidence: dict[str, Any] = Field(description="How it was checked and timed.")
    job: str = Field(description="The id of the job that found it.")
    created_at: datetime


class Kernel(_Stored):
    """Its key is the one that it is stored under, whose ranges may be wider than the sizes that were asked for."""

    match: Literal["exact", "compatible"] = Field(description="Whether it was tuned on the chip model that is wanted.")
    tuning: str | None = Field(description="With `exact_sizes`, the id of the live job for those sizes.")


class Winner(_Stored):
    state: WinnerState


class Revocation(BaseModel):
    artifact: str | None
    compiler_version: str | None
    reason: str
    unseated: int = Field(description="How many present winners it put out of service.")
    created_at: datetime


class Miss(BaseModel):
    job: str = Field(description="The id of the job that looks for this kernel.")
    state: JobState
    waiting: str | None
    error: str | None


class Worker(BaseModel):
    id: str
    target: str
    chip: str
    threads: int
    host: str
    job: str | None
    started_at: datetime
    heartbeat_at: datetime


class _Page(BaseModel):
    next: str | None = Field(description="The `cursor` for the next page; null on the last.")


class Jobs(_Page):
    items: list[Job]


class Trials(_Page):
    items: list[Trial]


class Winners(_Page):
    items: list[Winner]


class Revocations(_Page):
    items: list[Revocation]


class Workers(_Page):
    items: list[Worker]


class Health(BaseModel):
    status: Literal["ok"]
