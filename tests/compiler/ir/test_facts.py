"""Constant bounds hold at every point, and are the best ones in the cases that schedules lean on."""

import random
from math import inf

import pytest

from tests.compiler.ir.raw import Sampler, built, expression, raw_value
from tests.compiler.ir.spaces import given, random_space


def test_bounds_hold_at_every_point():
    pick = random.Random(5)
    finite = 0
    for number in range(150):
        space, sampler = random_space(pick), Sampler(pick, data=number % 5 == 0)
        facts = space.facts()
        for raw in [sampler.index(pick.choice([1, 2, 2])) for _ in range(12)]:
            values = [raw_value(raw, point) for point in space.points]
            lowest, highest = facts.lower(built(raw)), facts.upper(built(raw))
            assert lowest <= min(values) and max(values) <= highest, (raw, space.ranges, space.conditions)
            finite += -inf < lowest <= highest < inf
    assert finite > 1000


@pytest.mark.parametrize(
    ("facts", "text", "lowest", "highest"),
    [
        (["x >= 0", "x < 5", "y >= 0", "y < 4"], "4 * x - y", -3, 16),
        (["y >= x", "y <= x + 2"], "y - x", 0, 2),
        (["x >= 0", "x < (n + 3) // 4"], "n - 4 * x", 1, inf),
        (["x >= -7", "x <= 7"], "x // 2", -4, 3),
        (["x >= -3", "x <= 2", "y >= -1", "y <= 5"], "x * y", -15, 10),
        (["d >= 1"], "x % d - d", -inf, -1),
        (["d >= -3", "d <= 0"], "x % d", -2, 0),
        ([], "x - 4 * (x // 4)", 0, 3),
        ([], "min(x + 4, n) - x", -inf, 4),
        ([], "x & 5", 0, 5),
        (["x >= 0", "x < 24", "y >= 0", "y < 8"], "x ^ y", 0, 23),
        (["x >= 0", "x <= 4", "y >= 0", "y <= 4"], "x ^ y", 0, 7),
        (["x >= -1", "x < 8", "y >= 0", "y < 8"], "x ^ y", -inf, inf),
        ([], "read(x)", -(2**31), 2**31 - 1),
    ],
)
def test_bounds_are_tight(facts, text, lowest, highest):
    known, expr = given(*facts), expression(text)
    assert (known.lower(expr), known.upper(expr)) == (lowest, highest)


def test_assuming_more_leaves_the_earlier_facts_as_they_were():
    outer, x = given("x < 10"), expression("x")
    assert outer.assume(expression("x < 3")).upper(x) == 2
    assert outer.upper(x) == 9
