"""How a trial ends. Only a kernel that passed its checks has a time."""

from dataclasses import dataclass
from typing import ClassVar, Final, Literal, TypeAlias

OutcomeName: TypeAlias = Literal["measured", "wrong", "crashed", "timed_out", "refused"]

REQUIRED_GAIN: Final = 0.03
"""A challenger must take this much less time than the winner to replace it."""


@dataclass(frozen=True, slots=True)
class Measured:
    """`seconds` is the median of `samples` timings of one call.

    `ratio` is its time over the winner's, both taken just now, or 1 if there is no winner. `pairs` counts the rounds in
    which the two were timed in turn: none if it was too slow to be worth a race.
    """

    name: ClassVar[OutcomeName] = "measured"
    seconds: float
    samples: int
    ratio: float = 1.0
    pairs: int = 0
    wins: bool = False


@dataclass(frozen=True, slots=True)
class Wrong:
    """It computed a wrong value, left one unwritten, or wrote outside its results."""

    name: ClassVar[OutcomeName] = "wrong"
    detail: str


@dataclass(frozen=True, slots=True)
class Crashed:
    """A process that `was_killed` from outside, as when memory runs out, says nothing about the kernel in it."""

    name: ClassVar[OutcomeName] = "crashed"
    detail: str
    was_killed: bool = False


@dataclass(frozen=True, slots=True)
class TimedOut:
    name: ClassVar[OutcomeName] = "timed_out"
    detail: str


@dataclass(frozen=True, slots=True)
class Refused:
    """The compiler gave no kernel: the schedule is illegal or, if `internal`, the compiler has a bug."""

    name: ClassVar[OutcomeName] = "refused"
    cause: str
    internal: bool = False

    @property
    def detail(self) -> str:
        return f"{'internal compiler error' if self.internal else 'schedule error'}: {self.cause}"


Failure: TypeAlias = Wrong | Crashed | TimedOut | Refused
Outcome: TypeAlias = Measured | Failure
