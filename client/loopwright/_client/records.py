"""The service's answers, as users see them. A newer service may add members, which are ignored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Self

from loopwright._client.key import Span
from loopwright_runtime.errors import ServiceError


@dataclass(frozen=True, slots=True)
class _Record:
    operator: str
    """The operator's id."""
    sizes: Mapping[str, Span] = field(hash=False)
    target: str
    threads: int | None
    constant: tuple[str, ...]
    numerics: str
    created_at: datetime = field(repr=False)

    @classmethod
    def _read(cls, answer: Mapping[str, Any]) -> Self:
        try:
            values = {each.name: answer.get(each.name) for each in fields(cls)} | {
                "sizes": {name: _span(size) for name, size in answer["sizes"].items()},
                "constant": tuple(answer["constant"]),
                "created_at": datetime.fromisoformat(answer["created_at"]),
            }
        except (AttributeError, KeyError, TypeError, ValueError):
            kind = cls.__name__.lower()
            raise ServiceError(f"the answer describes no {kind}; is the URL that of a Loopwright service?") from None
        return cls(**values)  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Job(_Record):
    """A tuning job, as it was when the service answered."""

    id: str
    name: str
    state: str
    """`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
    trials: int
    artifact: str | None
    """The hash of the best kernel so far, if there is one."""
    seconds: float | None
    """The time of one call of that kernel."""
    schedule: str | None = field(repr=False)
    default_seconds: float | None = field(repr=False)
    budget_seconds: float = field(repr=False)
    spent_seconds: float = field(repr=False)
    waiting: str | None
    """Why a queued job cannot start."""
    error: str | None

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")


@dataclass(frozen=True, slots=True)
class Winner(_Record):
    """A kernel that the service serves for a key, or once did. Its sizes are those that it was tuned for."""

    artifact: str
    seconds: float
    schedule: str = field(repr=False)
    state: str
    """`present`, `replaced` or `revoked`."""
    held: bool
    """Whether a rollback holds it, so that no faster kernel takes its place."""
    compiler_version: str
    job: str
    signature: str | None = field(repr=False)


def job_from(answer: Mapping[str, Any]) -> Job:
    return Job._read({**answer, **(answer.get("best") or {})})


def winner_from(answer: Mapping[str, Any]) -> Winner:
    return Winner._read({"state": "present", **answer})


def _span(size: Any) -> Span:
    return size if isinstance(size, int) else (size["min"], size["max"])
