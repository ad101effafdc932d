"""A space of schedules. It is a tree: which knob comes next, and with what options, depends on the earlier choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final, TypeAlias

from loopwright_tuner.draft import Chooser, Knob
from loopwright_tuner.options import likeness

Values: TypeAlias = Mapping[str, str]
"""An option for each of some knobs, by name."""

Identity: TypeAlias = frozenset[tuple[str, str]]

_LEAST_LIKENESS: Final = 0.1


def identity(values: Values) -> Identity:
    return frozenset(values.items())


@dataclass(frozen=True)
class Point:
    schedule: str
    ranks: Mapping[Knob, int]

    @property
    def knobs(self) -> tuple[Knob, ...]:
        return tuple(self.ranks)

    @cached_property
    def values(self) -> Values:
        return {knob.name: knob.options[rank] for knob, rank in self.ranks.items()}

    @cached_property
    def departures(self) -> Values:
        """The values that are not the model's choice."""
        return {knob.name: knob.options[rank] for knob, rank in self.ranks.items() if rank}


class Space:
    """Remembers the part of the tree that has been walked, since writing a schedule takes many milliseconds."""

    def __init__(self, write: Callable[[Chooser], str]) -> None:
        self._write = write
        self._tree: dict[tuple[int, ...], Knob | Point] = {}
        self.written = 0
        self.weights: dict[str, float] = {}
        """For every knob seen so far."""
        self.best_ranks: dict[tuple[str, str], int] = {}
        """For every knob and option seen so far, the best rank that the model has given it."""

    def walk(self, chooser: Chooser) -> Point:
        """The chooser is asked once for each knob on the way."""
        path: tuple[int, ...] = ()
        while isinstance(node := self._tree.get(path), Knob):
            path += (chooser(node),)
        return node or self._extend(path, chooser)

    def nearest(self, values: Values) -> Point:
        """Each knob takes the option most like its value. Without one, or any like it, it takes the model's choice."""

        def choose(knob: Knob) -> int:
            if (wanted := values.get(knob.name)) is None:
                return 0
            likenesses = [likeness(option, wanted) for option in knob.options]
            return likenesses.index(best) if (best := max(likenesses)) >= _LEAST_LIKENESS else 0

        return self.walk(choose)

    def _extend(self, known: tuple[int, ...], chooser: Chooser) -> Point:
        ranks: dict[Knob, int] = {}

        def choose(knob: Knob) -> int:
            # If a rule uses a name twice, the same question has the same answer, and another question is a new knob.
            while knob not in ranks and any(other.name == knob.name for other in ranks):
                knob = replace(knob, name=f"{knob.name}_")
            if knob not in ranks:
                self._note(tuple(ranks.values()), knob)
                ranks[knob] = known[len(ranks)] if len(ranks) < len(known) else chooser(knob)
            return ranks[knob]

        point = Point(self._write(choose), ranks)
        self._tree[tuple(ranks.values())] = point
        self.written += 1
        return point

    def _note(self, path: tuple[int, ...], knob: Knob) -> None:
        self._tree[path] = knob
        self.weights.setdefault(knob.name, knob.weight)
        for rank, option in enumerate(knob.options):
            self.best_ranks[knob.name, option] = min(rank, self.best_ranks.get((knob.name, option), rank))
