"""Random nests of ranges with conditions, small enough to list every point of."""

from dataclasses import dataclass

from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval
from tests.compiler.ir.raw import VARIABLES, Sampler, built, expression, parse, raw_value

SIZES = ("n", "d")

_RANGES = {
    "n": [("0", "4"), ("1", "4"), ("-2", "2"), ("3", "6")],
    "d": [("0", "3"), ("1", "3"), ("-2", "1"), ("-3", "-1"), ("2", "2")],
    "x": [("0", "n - 1"), ("-3", "2"), ("0", "3"), ("n", "n + 2"), ("-n", "d"), ("0", "(n + 1) // 2"), ("1", "n // d")],
    "y": [("0", "d - 1"), ("0", "x"), ("x - 1", "x + 1"), ("-2", "1"), ("0", "min(2, n - 2 * x)"), ("1", "d")],
    "z": [("0", "1"), ("-1", "1"), ("y", "x"), ("0", "y % 3"), ("max(y - 1, 0)", "y")],
}


@dataclass
class Space:
    """Ranges include both ends. `sizes` lists the values of the two outer variables, and `points` those of all."""

    ranges: dict
    conditions: list
    sizes: list
    points: list

    def facts(self, names=tuple(VARIABLES)):
        facts = Facts()
        for name in names:
            first, last = map(built, self.ranges[name])
            facts = facts.inside(VARIABLES[name], first, last + 1)
        return facts.assume(*map(built, self.conditions)) if len(names) == len(VARIABLES) else facts

    def loops(self):
        return {VARIABLES[name]: Interval(*map(built, ends)) for name, ends in self.ranges.items() if name not in SIZES}


def _listed(ranges, names):
    points = [{}]
    for name in names:
        first, last = ranges[name]
        points = [{**at, name: n} for at in points for n in range(raw_value(first, at), raw_value(last, at) + 1)]
    return points


def random_space(pick):
    """Has a point. Of a great many points, it lists a sample."""
    while True:
        ranges = {name: tuple(map(parse, pick.choice(options))) for name, options in _RANGES.items()}
        conditions = [Sampler(pick).condition(pick.choice([1, 1, 2])) for _ in range(pick.choice([0, 1, 1, 2]))]
        points = [at for at in _listed(ranges, VARIABLES) if all(raw_value(test, at) for test in conditions)]
        if points:
            return Space(ranges, conditions, _listed(ranges, SIZES), pick.sample(points, min(len(points), 120)))


def given(*conditions):
    return Facts().assume(*map(expression, conditions))
