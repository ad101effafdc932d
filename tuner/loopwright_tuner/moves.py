"""The points near a point."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from loopwright_tuner.draft import Knob
from loopwright_tuner.space import Point, Values


@dataclass(frozen=True, slots=True)
class Move:
    """A point that has not been written yet, as changes to one that has."""

    origin: Point
    departures: Values
    """What to ask the space for. The knobs that are left out follow the model, and so adapt to the changed ones."""
    values: Values
    """What it will come to, unless a change alters the options of later knobs."""

    @staticmethod
    def staying_at(point: Point) -> "Move":
        return Move(point, point.departures, point.values)

    def with_option(self, knob: Knob, rank: int) -> "Move":
        change = {knob.name: knob.options[rank]}
        others = {name: value for name, value in self.departures.items() if name != knob.name}
        return Move(self.origin, others | change if rank else others, {**self.values, **change})

    def steps(self) -> Iterator["Move"]:
        """Every change of one more knob."""
        for knob, present in self.origin.ranks.items():
            if self.values[knob.name] == knob.options[present]:
                yield from (self.with_option(knob, rank) for rank in range(knob.count) if rank != present)

    def crossed_with(self, other: Point, pick: random.Random) -> "Move":
        """Takes about half of another point's values."""
        move = self
        for knob in self.origin.knobs:
            if (value := other.values.get(knob.name)) in knob.options and pick.random() < 0.5:
                move = move.with_option(knob, knob.options.index(value))
        return move
