"""Cuts ranges of sizes into parts that each get a variant, and picks the sizes at which each part is timed."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final, TypeAlias

from loopwright_compiler import Problem
from loopwright_compiler.schedule.variants import Box, condition_text, holds, share_out, write_branches
from loopwright_compiler.variants import as_sizes
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.sizes import SizeRange, ends

MOST_CELLS: Final = 6

_CUTS: Final = (8, 32, *[128 * 8**step for step in range(14)])
"""Tiles and threads make small sizes differ most. Beyond a few tiles for each thread, only the caches do."""

_SEEN_SHARE: Final = 0.8
"""Of all calls, those that are taken to have the values seen most, if there are any."""

_HOT_SHARE: Final = 0.2
_COSTLY_OPERATIONS: Final = 5e8

Point: TypeAlias = Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Probe:
    """A value for each ranged size, and the share of all calls that it stands for."""

    sizes: tuple[tuple[str, int], ...]
    weight: float


@dataclass(frozen=True, slots=True)
class Part:
    """It serves the sizes within `bounds` that no earlier part does. `problem` is None if the operator accepts none."""

    bounds: Box
    problem: Problem | None
    probes: tuple[Probe, ...] = ()

    @property
    def name(self) -> str:
        return condition_text(self.bounds)

    @property
    def weight(self) -> float:
        return sum(probe.weight for probe in self.probes)


def divide(problem: Problem) -> list[Part]:
    """Single points come first, and the last part takes what is left. Only the ranges and their weights decide."""
    demands = {name: _Demand.of(span) for name, span in problem.ranges.items()}
    points = _points_apart(problem, demands)
    singles: list[Box] = [{name: (value, value) for name, value in point.items()} for point in points]
    shares, _ = share_out({name: ends(span) for name, span in problem.ranges.items()}, [*singles, *_cells(problem)])
    parts: list[Part] = []
    for bounds in [share for share in shares if share is not None]:
        parts.append(Part(bounds, None))
        with suppress(OperatorError):
            parts[-1] = Part(bounds, problem.at(as_sizes(bounds)))
    return parts


def with_probes(problem: Problem, parts: Sequence[Part]) -> list[Part]:
    """The weights of all their probes add up to 1. A part in which no accepted size is found gets none."""
    demands = {name: _Demand.of(span) for name, span in problem.ranges.items()}
    found: list[tuple[list[Point], float]] = []
    for place, part in enumerate(parts):
        weight = math.prod(demand.within(*part.bounds[name]) for name, demand in demands.items())
        nearest = [problem.accepted_near(point, part.bounds) for point in _spread(part, demands)]
        earlier = [other.bounds for other in parts[:place]]
        found.append(([p for p in nearest if p and not any(holds(bounds, p) for bounds in earlier)], weight))
        if all(low == high for low, high in part.bounds.values()):
            demands = {name: demand.without(part.bounds[name][0], weight) for name, demand in demands.items()}
    total = sum(weight for points, weight in found if points)
    return [
        replace(part, probes=_merged(points, weight / total) if points and weight else ())
        for part, (points, weight) in zip(parts, found, strict=True)
    ]


def join(parts: Sequence[Part], schedules: Iterable[str]) -> str:
    """One schedule, from one for each part."""
    conditions = [*[part.bounds for part in parts[:-1]], {}]
    return write_branches(zip(conditions, schedules, strict=True))


@dataclass(frozen=True, slots=True)
class _Demand:
    """How often each value of a size is called for. Apart from those `seen`, every doubling is as likely as another."""

    span: SizeRange
    seen: Mapping[int, float]
    per_doubling: float

    @staticmethod
    def of(span: SizeRange) -> "_Demand":
        total = sum(span.weights.values())
        seen = {value: _SEEN_SHARE * weight / total for value, weight in span.weights.items()}
        return _Demand(span, seen, (1 - sum(seen.values())) / _doublings(span.min, span.max))

    def within(self, low: int, high: int) -> float:
        seen = sum(share for value, share in self.seen.items() if low <= value <= high)
        return seen + self.per_doubling * _doublings(low, high)

    def without(self, value: int, share: float) -> "_Demand":
        return replace(self, seen={**self.seen, value: max(self.seen.get(value, 0) - share, 0)})

    def quantile(self, low: int, high: int, fraction: float) -> int:
        wanted, first = fraction * self.within(low, high), low
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.within(first, middle) < wanted else (low, middle)
        return low


def _doublings(low: int, high: int) -> float:
    """A size of 0 leaves nothing to time."""
    return math.log1p((high + 1 - max(low, 1)) / max(low, 1)) / math.log(2)


def _points_apart(problem: Problem, demands: Mapping[str, _Demand]) -> list[Point]:
    """Those that are called for most, and a lone range's 1, at which a whole loop goes."""
    hot = [[value for value, share in demand.seen.items() if share >= _HOT_SHARE] for demand in demands.values()]
    points: list[Point] = [dict(zip(demands, values, strict=True)) for values in itertools.product(*hot)]
    points = [p for p in points if math.prod(demands[name].seen[value] for name, value in p.items()) >= _HOT_SHARE]
    one = dict.fromkeys(demands, 1)
    if len(demands) == 1 and one not in points and all(1 in span for span in problem.ranges.values()):
        points.insert(0, one)
    return [point for point in points if 0 not in point.values() and problem.accepts(point)]


def _cells(problem: Problem) -> list[Box]:
    """A grid over the ranges. While it has too many cells, the cut whose neighbours are closest goes."""
    edges = {
        name: [span.min - 1, *[cut for cut in _CUTS if 2 * span.min <= cut <= span.max // 4], span.max]
        for name, span in problem.ranges.items()
    }
    while math.prod(len(own) - 1 for own in edges.values()) > MOST_CELLS:
        cuts = [(own, place) for own in edges.values() for place in range(1, len(own) - 1)]
        own, place = min(cuts, key=lambda cut: _doublings(cut[0][cut[1] - 1] + 1, cut[0][cut[1] + 1]))
        del own[place]
    sides = [[(before + 1, last) for before, last in itertools.pairwise(own)] for own in edges.values()]
    return [dict(zip(edges, cell, strict=True)) for cell in itertools.product(*sides)]


def _spread(part: Part, demands: Mapping[str, _Demand]) -> list[Point]:
    """Evenly through the demand, and each size in another order, so that they are not all small together."""
    try:
        count = 0 if part.problem is None else 2 if part.problem.operations > _COSTLY_OPERATIONS else 3
    except OperatorError:
        return []
    return [
        {
            name: demand.quantile(*part.bounds[name], ((step + place) % count + 0.5) / count)
            for place, (name, demand) in enumerate(demands.items())
        }
        for step in range(count)
    ]


def _merged(points: Sequence[Point], weight: float) -> tuple[Probe, ...]:
    keys = [tuple(point.items()) for point in points]
    return tuple([Probe(key, weight * keys.count(key) / len(keys)) for key in dict.fromkeys(keys)])
