"""What requests may hold."""

import base64
from math import isfinite
from typing import Annotated, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from loopwright_runtime import library
from loopwright_runtime.cuda.target import ARCHITECTURES
from loopwright_runtime.names import as_identifier
from loopwright_runtime.numerics import DEFAULT_NUMERICS, NUMERICS
from loopwright_runtime.sizes import MOST_SEEN_VALUES, Size, read_size
from loopwright_runtime.target import INSTRUCTION_SETS
from loopwright_service import limits
from loopwright_store import JobState, Outcome

GPU_TARGETS: Final = ("cuda", *ARCHITECTURES)
TARGETS: Final = ("cpu", *INSTRUCTION_SETS, *GPU_TARGETS)

_INT64_MAX: Final = (1 << 63) - 1


def _ordered(bounds: list[float]) -> list[float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"a range is [low, high], but {bounds[0]} is above {bounds[1]}")
    return bounds


def _bound(value: object) -> float:
    # Integers stay integers: a float cannot hold every bound of an i64.
    if (type(value) is int and -_INT64_MAX - 1 <= value <= _INT64_MAX) or (type(value) is float and isfinite(value)):
        return value
    raise ValueError("a bound is a finite float, or an integer of up to 64 bits")


def _size(value: object) -> Size:
    if isinstance(value, str | list):
        raise ValueError('must be a whole number, or a range such as {"min": 1, "max": 512}')
    return read_size(value)


def _trimmed(text: object) -> object:
    return text.strip() if isinstance(text, str) else text


Name = Annotated[str, Field(min_length=1, max_length=256)]
Identifier = Annotated[str, AfterValidator(as_identifier)]
Count = Annotated[int, Field(ge=0, le=_INT64_MAX)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), BeforeValidator(_trimmed), AfterValidator(str.lower)]
Bound = Annotated[int | float, BeforeValidator(_bound)]
Range = Annotated[list[Bound], Field(min_length=2, max_length=2), AfterValidator(_ordered)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class WeightedRange(Body):
    """Both ends are included."""

    min: Count
    max: Count
    values: list[Count] | None = Field(None, max_length=MOST_SEEN_VALUES, description="Those that are seen most.")
    weights: list[Annotated[float, Field(ge=0)]] | None = Field(None, description="How often each of them is seen.")


GivenSize = Annotated[Size, PlainValidator(_size, json_schema_input_type=Count | WeightedRange)]
Source = Annotated[str, AfterValidator(library.expand)]


class NewOperator(Body):
    source: Source = Field(description="The operator's text, or `lib:NAME`.")


class SearchSettings(BaseModel):
    sampler: Literal["guided", "tpe", "random"] = Field("guided", description="What proposes the candidates.")
    seed: int | None = Field(None, ge=0, lt=1 << 32, description="Fixes the sampler's random draws.")
    stop_early: bool = Field(True, description="Whether to end before the budget once nothing has improved for long.")


class KernelKey(Body):
    """What identifies a kernel."""

    source: Source | None = Field(None, description="The operator's text, or `lib:NAME`.")
    operator: Name | None = Field(None, description="Instead of `source`, the id of a posted operator.")
    sizes: dict[Identifier, GivenSize] = Field({}, description="A number or a range for each size without a default.")
    target: str = Field(
        "cpu", description="An instruction set, or `cpu` or `cuda` for the workers' own.", examples=[*TARGETS]
    )
    chip: Name | None = Field(None, description="The chip model whose kernels are preferred; by default the workers'.")
    threads: int | None = Field(None, ge=1, le=limits.THREADS, description="For CPUs; by default the workers'.")
    constant: list[Identifier] = Field([], description="Inputs that stay the same between calls, and may be repacked.")
    numerics: str = Field(
        DEFAULT_NUMERICS, description="With `fixed`, all kernels give the same bits.", examples=[*NUMERICS]
    )

    @field_validator("target")
    @classmethod
    def _known_target(cls, target: str) -> str:
        if target not in TARGETS:
            raise ValueError(f"cannot tune for {target!r}; choose one of {', '.join(TARGETS)}")
        return target

    @field_validator("numerics")
    @classmethod
    def _known_numerics(cls, numerics: str) -> str:
        if numerics not in NUMERICS:
            raise ValueError(f"{numerics!r} is not supported; give {' or '.join(map(repr, NUMERICS))}")
        return numerics

    @model_validator(mode="after")
    def _one_operator(self) -> Self:
        if (self.source is None) == (self.operator is None):
            raise ValueError("give exactly one of source (an operator's text) and operator (a posted operator's id)")
        return self

    @model_validator(mode="after")
    def _one_thread_drives_a_gpu(self) -> Self:
        if self.target in GPU_TARGETS:
            # 1 passes, so that the key in an answer can be sent back as it is.
            if self.threads not in (None, 1):
                raise ValueError(f"threads counts a CPU's threads, and means nothing for {self.target}; leave it out")
            self.threads = 1
        return self


class NewJob(KernelKey, SearchSettings):
    budget_seconds: float = Field(limits.DEFAULT_BUDGET_SECONDS, gt=0, le=limits.BUDGET_SECONDS)
    priority: int = Field(0, ge=-limits.PRIORITY, le=limits.PRIORITY, description="Higher runs first.")
    ranges: dict[Identifier, Range] = Field({}, description="The lowest and highest test value, by input.")
    inputs: bytes | None = Field(None, description="Sample inputs to check and time on: an `.npz` file in base64.")

    @field_validator("inputs", mode="before")
    @classmethod
    def _decoded(cls, text: object) -> bytes | None:
        if text is None:
            return None
        if isinstance(text, str):
            try:
                # The base64 command wraps its lines.
                return base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
            except ValueError:
                pass
        raise ValueError("give the bytes of an .npz file as a string in base64")


class WantedKernel(NewJob):
    """The budget, priority, ranges, inputs and the search's settings are for the job that a miss queues."""

    wait_seconds: float = Field(0, ge=0, le=limits.WAIT_SECONDS, description="On a miss, how long to wait.")
    queue: bool = Field(True, description="If false, nothing is queued, and a miss is a 404.")
    exact_sizes: bool = Field(False, description="Have these very sizes tuned, even if a range serves them meanwhile.")


class HistoryPage(KernelKey):
    cursor: str | None = Field(None, pattern="^[0-9]{1,18}$", description="The `next` of the page before.")
    limit: int = Field(limits.DEFAULT_PAGE_ITEMS, ge=1, le=limits.PAGE_ITEMS)

    @property
    def position(self) -> int | None:
        return None if self.cursor is None else int(self.cursor)


class Rollback(KernelKey):
    artifact: Sha256 | None = Field(None, description="One of the key's winners; by default that before the present.")


class NewRevocation(Body):
    artifact: Sha256 | None = None
    compiler_version: Annotated[Name, BeforeValidator(_trimmed)] | None = None
    reason: str = Field(min_length=1, max_length=1000, description="Shown to all who ask for it later.")

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if (self.artifact is None) == (self.compiler_version is None):
            raise ValueError("give exactly one of artifact (a SHA-256) and compiler_version")
        return self


class Paging(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cursor: int | None = Field(None, ge=0, le=_INT64_MAX, description="The `next` of the page before.")
    limit: int = Field(limits.DEFAULT_PAGE_ITEMS, ge=1, le=limits.PAGE_ITEMS)


class JobFilter(Paging):
    id: list[Name] | None = Field(None, max_length=100, description="Only these jobs. Repeat it for several.")
    state: JobState | None = None
    target: Name | None = Field(None, description="An instruction set, or `cpu` or `cuda` for all of that kind.")
    name: Name | None = Field(None, description="Any part of the operator's name, in either case.")
    operator: Name | None = Field(None, description="An operator's id.")


class KernelFilter(Paging):
    operator: Name | None = Field(None, description="An operator's id.")
    held: bool | None = None


class TrialFilter(Paging):
    outcome: Outcome | None = None
