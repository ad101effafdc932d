"""The sizes at which a kernel for a range is checked: wherever its code may take another path."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Final, TypeAlias

from loopwright_compiler import Problem, specialize
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.language import parse_operator
from loopwright_compiler.schedule.state import Schedule, Split
from loopwright_compiler.schedule.steps import apply_steps
from loopwright_compiler.schedule.variants import Box
from loopwright_compiler.variants import as_sizes, served_branches
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import OperatorError, ScheduleError

_SHORT_PERIOD: Final = 16
"""Each remainder of a tile this short may have code of its own. No vector's mask has more cases that differ."""

_RANDOM_POINTS: Final = 2

Point: TypeAlias = Mapping[str, int]


def sizes_to_check(artifact: Artifact, seed: int) -> list[tuple[Box, list[Point]]]:
    """Each variant's bounds, with accepted values of the artifact's ranged sizes in and beside them."""
    manifest, draw = artifact.manifest, random.Random(seed)
    whole, constant = manifest.size_ranges, [tensor.name for tensor in manifest.inputs if tensor.constant]
    sizes = {**manifest.fixed_sizes, **as_sizes(whole)}
    problem = specialize(parse_operator(artifact.operator), sizes, constant, manifest.numerics)
    variants: list[tuple[Box, list[Point]]] = []
    for bounds, branch in served_branches(problem, artifact.schedule):
        box, periods = {**whole, **bounds}, dict[str, set[int]]()
        # The operator may accept none of these sizes, and another release's schedule may be refused by now.
        with suppress(OperatorError, ScheduleError), deep_recursion():
            periods = _periods(apply_steps(problem.at(as_sizes(box)).pipeline, branch.steps))
        inside = [*_corners(box), *_tails(problem, box, periods), *[_random(box, draw) for _ in range(_RANDOM_POINTS)]]
        points = [problem.accepted_near(point, box) for point in inside] + list(_beside(problem, box, whole))
        variants.append((box, [point for point in points if point is not None]))
    return variants


def _corners(box: Box) -> list[Point]:
    return [dict(zip(box, corner, strict=True)) for corner in itertools.product(*map(dict.fromkeys, box.values()))]


def _beside(problem: Problem, box: Box, whole: Box) -> Iterator[Point | None]:
    """Just across each side, which for a single value lies in the middle of another variant."""
    lowest = _corners(box)[0]
    for name, (low, high) in box.items():
        yield problem.accepted_near(lowest, {**box, name: (whole[name][0], low - 1)})
        yield problem.accepted_near(lowest, {**box, name: (high + 1, whole[name][1])})


def _random(box: Box, draw: random.Random) -> Point:
    """Every doubling is as likely as another."""
    return {
        name: round(math.expm1(draw.uniform(math.log1p(low), math.log1p(high)))) for name, (low, high) in box.items()
    }


def _periods(schedule: Schedule) -> dict[str, set[int]]:
    """For each size, the lengths of the tiles and vectors that a loop which grows with it is cut into."""
    periods: dict[str, set[int]] = {}
    for size, plan in itertools.product(schedule.pipeline.sizes, schedule.plans.values()):
        stage, own = plan.stage, periods.setdefault(size.label, set())
        extents = (*[span.extent for span in stage.domain], *stage.expressions)
        moving = {size}
        for loop, extent in zip((*stage.axes, *stage.reduction_variables), extents, strict=False):
            moving |= {loop} if moving & extent.variables else set()
        for relation in plan.relations:
            if moving.intersection(relation.sources):
                moving.update(relation.products)
                own |= {relation.factor} if isinstance(relation, Split) else set()
        for loop in moving.intersection(plan.marks):
            if (mark := plan.marks[loop]).step in ("vectorize", "tensorize", "cooperate"):
                own |= {_SHORT_PERIOD, mark.lanes or 1}
    return periods


def _tails(problem: Problem, box: Box, periods: Mapping[str, set[int]]) -> list[Point]:
    """The sizes go through their values side by side, so that tails also meet each other."""
    values = {name: list(_remainders(problem, box, name, periods.get(name, set()))) or [box[name][0]] for name in box}
    count = max(map(len, values.values()), default=0)
    return [{name: own[step % len(own)] for name, own in values.items()} for step in range(count)]


def _remainders(problem: Problem, box: Box, name: str, periods: set[int]) -> Iterator[int]:
    """After a whole tile if there is room: every remainder of a short one, and the least and greatest of a long one."""
    low, high = box[name]
    run = max([period for period in periods if period <= _SHORT_PERIOD], default=0)
    point, start = _corners(box)[0], max(low, min(run, high - run + 1))
    for _ in range(run):
        if (found := problem.accepted_near(point, {**box, name: (start, high)})) is None:
            break
        yield found[name]
        start = found[name] + 1
    for period in sorted(periods - set(range(_SHORT_PERIOD + 1))):
        multiple = (low // period + 1) * period
        yield from (value for value in (multiple - 1, multiple, multiple + 1) if value <= high)
