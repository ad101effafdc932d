"""What a user can say about a job's search."""

from dataclasses import dataclass, fields
from typing import Any, Final, Literal, TypeAlias, get_args

SamplerName: TypeAlias = Literal["guided", "tpe", "random"]

SAMPLERS: Final[tuple[SamplerName, ...]] = get_args(SamplerName)
LARGEST_SEED: Final = 2**32 - 1


@dataclass(frozen=True, slots=True)
class Settings:
    """Raises TypeError or ValueError. Without a `seed`, each search draws its own."""

    sampler: SamplerName = "guided"
    seed: int | None = None
    stop_early: bool = True

    def __post_init__(self) -> None:
        if self.sampler not in SAMPLERS:
            raise ValueError(f"there is no sampler {self.sampler!r}; choose one of {', '.join(SAMPLERS)}")
        if self.seed is not None and type(self.seed) is not int:
            raise TypeError(f"the seed must be an int or None, not {self.seed!r}")
        if self.seed is not None and not 0 <= self.seed <= LARGEST_SEED:
            raise ValueError(f"the seed must be between 0 and {LARGEST_SEED}")
        if not isinstance(self.stop_early, bool):
            raise TypeError(f"stop_early must be True or False, not {self.stop_early!r}")

    @property
    def changes(self) -> dict[str, Any]:
        """Those that differ from the defaults, which is how a job stores them."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
