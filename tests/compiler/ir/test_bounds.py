"""Symbolic bounds over a set of iterations."""

import random

import pytest

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.interval import Interval
from tests.compiler.ir.raw import VARIABLES, Sampler, as_raw, built, expression, raw_value
from tests.compiler.ir.spaces import SIZES, given, random_space

OUTER = {VARIABLES[name] for name in SIZES}


def iterations_of(space):
    return Iterations(space.loops(), space.facts(SIZES), map(built, space.conditions))


def test_bounds_hold_at_every_point_and_use_only_outer_variables():
    pick = random.Random(6)
    found = 0
    for number in range(90):
        space, sampler = random_space(pick), Sampler(pick, data=number % 5 == 0)
        iterations = iterations_of(space)
        for raw in [sampler.index(pick.choice([1, 1, 2])) for _ in range(8)]:
            values = [raw_value(raw, point) for point in space.points]
            for sign, bound in zip((1, -1), iterations.bounds(built(raw)), strict=True):
                if bound is not None:
                    assert bound.variables <= OUTER and not bound.buffers
                    limit, found = as_raw(bound), found + 1
                    for point, value in zip(space.points, values, strict=True):
                        assert sign * (value - raw_value(limit, point)) >= 0, (raw, bound, space.ranges, point)
    assert found > 1100


def test_the_conditions_for_having_a_point_hold_wherever_there_is_one():
    pick = random.Random(7)
    ruled_out = 0
    for _ in range(300):
        space = random_space(pick)
        condition = build.all_of(iterations_of(space).nonempty)
        assert condition.variables <= OUTER
        test = as_raw(condition)
        assert all(raw_value(test, point) for point in space.points), (condition, space.ranges, space.conditions)
        ruled_out += not all(raw_value(test, sizes) for sizes in space.sizes)
    assert ruled_out > 100


@pytest.mark.parametrize(
    ("last_y", "conditions", "text", "first", "last"),
    [
        ("2", [], "2 * x + y - 1", "-1", "2 * n - 1"),
        ("x", [], "x - y", "0", "n - 1"),
        ("2", ["x + y >= 1", "x + y <= n"], "x + y - 1", "0", "n - 1"),
        ("0", ["x != 0"], "x - 1", "0", "n - 2"),
        ("0", [], "n - 1 - x", "0", "n - 1"),
        ("0", [], "x // d", "0", "(n - 1) // d"),
        ("d - 1", [], "x * d + y", "0", "n * d - 1"),
        ("0", [], "x + min(4, n - x)", "4", "n"),
        ("0", [], "x if x < 3 else x - 3", "0", "n - 4"),
    ],
)
def test_bounds_are_tight(last_y, conditions, text, first, last):
    ranges = {
        VARIABLES[name]: Interval(expression("0"), expression(end)) for name, end in [("x", "n - 1"), ("y", last_y)]
    }
    iterations = Iterations(ranges, given("n >= 8", "d >= 1"), map(expression, conditions))
    assert iterations.bounds(expression(text)) == (expression(first), expression(last))
