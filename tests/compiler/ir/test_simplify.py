"""Simplifying keeps an expression's value wherever the facts hold."""

import random

import pytest

from loopwright_compiler.ir import simplify as rules
from loopwright_compiler.ir.simplify import proves, simplify
from tests.compiler.ir.raw import Sampler, as_raw, built, expression, parse, raw_value, returns_not_reached
from tests.compiler.ir.spaces import given, random_space


def test_every_rule_fires_and_keeps_the_value():
    pick = random.Random(4)
    cases = []
    for number in range(120):
        space, sampler = random_space(pick), Sampler(pick, data=number % 4 == 0)
        sample = [*[sampler.index(2) for _ in range(8)], *[sampler.condition(2) for _ in range(4)]]
        sample += [
            parse(f"({pick.choice([2, 4, 6])} * x + z) {sign} {pick.choice([4, 8, 12])}") for sign in ("//", "%")
        ]
        cases += [(space, raw, built(raw), facts) for facts in [space.facts()] for raw in sample]
    with returns_not_reached(rules) as missed:
        results = [(simplify(expr, facts), proves(facts, expr)) for *_, expr, facts in cases]
    for (space, raw, *_), (result, is_proved) in zip(cases, results, strict=True):
        simple = as_raw(result)
        for point in space.points[:50]:
            allowed, reads = set(), set()
            value = raw_value(raw, point, allowed)
            assert raw_value(simple, point, reads) == value, (raw, result, space.ranges, space.conditions, point)
            assert reads <= allowed
            assert value is True or not is_proved
    assert missed == []
    assert sum(result is not expr for (*_, expr, _), (result, _) in zip(cases, results, strict=True)) > len(cases) / 4


@pytest.mark.parametrize(
    ("facts", "written", "simpler"),
    [
        (["x >= 2", "x <= 2"], "x + y", "y + 2"),
        (["y >= 0", "y < 4"], "(4 * x + y) // 4", "x"),
        (["y >= 0", "y < 4"], "(4 * x + y) % 4", "y"),
        (["y >= 0", "y < 4"], "(4 * x + y) // 8", "x // 2"),
        (["y >= 0", "y < 4"], "(4 * x + y) % 8", "4 * (x % 2) + y"),
        (["y >= -4", "y < 0"], "y % 4", "y + 4"),
        (["y >= 0", "y < d"], "(x * d + y) // d", "x"),
        (["y >= 0", "y < d"], "(x * d + y) % d", "y"),
        (["y >= 1", "y <= d"], "(x * d - y) // d", "x - 1"),
        (["x < n"], "min(x, n - 1)", "x"),
        (["x >= 0"], "max(x, 0) + abs(x)", "2 * x"),
        (["x < n // 4", "y < 4"], "4 * x + y < n", "True"),
        (["x > n"], "x <= n", "False"),
        (["x > n"], "x == n", "False"),
        (["x == n"], "x == n", "True"),
        (["x >= 0", "x != 0"], "x >= 1", "True"),
        (["x < 0"], "y if x < 1 else z", "y"),
        ([], "min(x, 3) if x < 2 else max(x, 1)", "x"),
    ],
)
def test_what_the_facts_allow_is_simplified(facts, written, simpler):
    assert simplify(expression(written), given(*facts)) is expression(simpler)


@pytest.mark.parametrize(
    ("facts", "written"),
    [
        (["y >= 0", "y <= 4"], "(4 * x + y) // 4"),
        (["y >= 0", "y <= d"], "(x * d + y) % d"),
        (["y >= 0", "y <= 4"], "(4 * x + y) % 8"),
        (["d >= 0"], "x * d // d"),
        (["x <= n"], "x < n"),
    ],
)
def test_what_is_wrong_at_an_edge_is_left_alone(facts, written):
    expr = expression(written)
    assert simplify(expr, given(*facts)) is expr
