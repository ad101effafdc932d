"""A space of schedules. Which knobs there are depends on how the earlier ones are set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loopwright_tuner.draft import Chooser, Knob


@dataclass(frozen=True, slots=True)
class Point:
    schedule: str
    knobs: tuple[Knob, ...]
    ranks: dict[str, int]


def identity(ranks: Mapping[str, int]) -> frozenset[tuple[str, int]]:
    return frozenset([(name, rank) for name, rank in ranks.items() if rank])


class Space:
    def __init__(self, write: Callable[[Chooser], str]) -> None:
        self._write = write
        self._points: dict[frozenset[tuple[str, int]], Point] = {}

    def point(self, ranks: Mapping[str, int]) -> Point:
        """A knob that `ranks` leave out, or set past its last option, takes the model's choice."""
        key = identity(ranks)
        if key not in self._points:
            taken: dict[Knob, int] = {}

            def choose(knob: Knob) -> int:
                rank = ranks.get(knob.name, 0)
                taken[knob] = rank if rank < knob.count else 0
                return taken[knob]

            schedule = self._write(choose)
            self._points[key] = Point(schedule, tuple(taken), {knob.name: rank for knob, rank in taken.items()})
        return self._points[key]
