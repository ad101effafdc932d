"""The constructors change an expression's form, and never its value or what it may read."""

import random

import numpy as np
import pytest

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, Const
from loopwright_compiler.ir.numeric import evaluate_index
from loopwright_compiler.ir.walk import substitute
from loopwright_runtime.dtypes import BOOL, F16, F32, I8, I64, U8
from tests.compiler.ir.raw import (
    CONDITION_PATTERNS,
    INDEX_PATTERNS,
    VARIABLES,
    Sampler,
    as_raw,
    built,
    expression,
    raw_value,
    returns_not_reached,
)

NOT_RULES_OF_INDICES = {"apply", "constant", "cast", "bitcast", "fault", "coefficient_of", "cofactor", "ceil_divide"}


def points(pick, count):
    return [{name: pick.randint(-reach, reach) for name in VARIABLES} for reach in [2, 9] * (count // 2)]


def samples(pick, count):
    samplers = [Sampler(pick), Sampler(pick, data=True)]
    patterns = [*INDEX_PATTERNS, *CONDITION_PATTERNS]
    return [samplers[n % 3 == 0].instance(pattern, n % 4 // 2) for pattern in patterns for n in range(count)]


def test_every_rule_fires_and_keeps_the_value():
    pick = random.Random(1)
    sample = samples(pick, 30)
    conditions = [Sampler(pick, data=n % 2).condition(3) for n in range(200)]
    with returns_not_reached(build) as missed:
        pairs = [(raw, built(raw)) for raw in sample]
        pairs += [(("invert", raw), ~built(raw)) for raw in conditions]
        pairs += [(raw, build.in_turn(build.conjuncts(built(raw)))) for raw in conditions]
    for raw, expr in pairs:
        normal = as_raw(expr)
        for point in points(pick, 12):
            allowed, reads = set(), set()
            assert raw_value(normal, point, reads) == raw_value(raw, point, allowed), (raw, expr, point)
            assert reads <= allowed, (raw, expr, point)
    assert [rule for rule in missed if rule[0] not in NOT_RULES_OF_INDICES] == []


def test_substituting_every_variable_folds_to_the_value():
    pick = random.Random(2)
    for raw in samples(pick, 6):
        if not (expr := built(raw)).from_data:
            for point in points(pick, 2):
                folded = substitute(expr, {VARIABLES[name]: Const(value) for name, value in point.items()})
                assert folded is Const(raw_value(raw, point), expr.dtype), (raw, point)


def test_numpy_evaluation_agrees_with_the_interpreter():
    pick = random.Random(3)
    places = points(pick, 16)
    columns = {variable: np.array([point[name] for point in places]) for name, variable in VARIABLES.items()}
    for raw in samples(pick, 6):
        if not (expr := built(raw)).buffers:
            values = np.broadcast_to(evaluate_index(expr, columns), len(places))
            assert values.tolist() == [raw_value(raw, point) for point in places], raw


@pytest.mark.parametrize(
    ("written", "simpler"),
    [
        ("y + x - 3 + x", "2 * x + y - 3"),
        ("(x + 1) * (x - 1)", "x * x - 1"),
        ("x // 4 * 4 + x % 4", "x"),
        ("(4 * x + y) // 4", "x + y // 4"),
        ("(4 * x + y + 9) % 4", "(y + 1) % 4"),
        ("(6 * x + 5) // 9", "(2 * x + 1) // 3"),
        ("(6 * x + 5) % 9", "3 * ((2 * x + 1) % 3) + 2"),
        ("(x // 2 + 1) // 3", "(x + 2) // 6"),
        ("x // -2", "(-x) // 2"),
        ("x % -2", "-((-x) % 2)"),
        ("x // 0 + x % 0 + 0 // y + 0 % y", "0"),
        ("x & 7", "x % 8"),
        ("(x << 3) + (y >> 2)", "8 * x + y // 4"),
        ("~x", "-1 - x"),
        ("x ** 2", "x * x"),
        ("min(x + 3, x + 1)", "x + 1"),
        ("min(y, 1 + min(x, y))", "min(x + 1, y)"),
        ("max(y, -min(x, z))", "max(y, max(-x, -z))"),
        ("2 * x > 4", "x >= 3"),
        ("x // 4 < y", "x < 4 * y"),
        ("not x < y", "y <= x"),
        ("2 * x == 2 * y + 1", "False"),
        ("4 - 2 * x == 0", "x == 2"),
        ("not ((x < 0) & (y < 0))", "(x >= 0) | (y >= 0)"),
        ("y if x < 0 else y", "y"),
        ("y < 0 if x < 0 else False", "(x < 0) & (y < 0)"),
        ("True if x < 0 else y < 0", "(x < 0) | (y < 0)"),
        ("within(3, n)", "n > 3"),
    ],
)
def test_two_spellings_become_one_node(written, simpler):
    assert expression(written) is expression(simpler)


@pytest.mark.parametrize(
    "text", ["read(x) < 0 if x < n else False", "y if read(x) < 0 else y", "(read(x) < 0) & False"]
)
def test_a_read_that_could_fault_is_neither_dropped_nor_made_eager(text):
    expr = expression(text)
    for x, expected in [(0, {0}), (5, set() if "n" in text else {5})]:
        reads = set()
        raw_value(as_raw(expr), {"x": x, "y": 0, "n": 3}, reads)
        assert reads == expected


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [(300, U8, 44), (-1, U8, 255), (128, I8, -128), (2**63, I64, -(2**63)), (2, BOOL, True), (1e6, F16, np.inf)],
)
def test_a_constant_wraps_or_rounds_into_its_type(value, dtype, expected):
    assert build.constant(value, dtype) is Const(expected, dtype)


def test_a_cast_folds_only_where_that_is_exact():
    assert build.cast(Const(3), F32) is Const(3.0, F32)
    assert build.cast(Const(0), BOOL) is FALSE
    assert build.cast(TRUE, I8) is Const(1, I8)
    assert build.is_op(build.cast(Const(2**53 + 2**29 + 1), F32), "cast")
    assert build.is_op(build.cast(Const(1e30, F32), I8), "cast")


def test_floats_keep_the_sign_of_zero_and_are_left_as_written():
    assert Const(0.0, F32) is not Const(-0.0, F32)
    assert Const(np.nan, F32) is Const(float("nan"), F32)
    value = build.cast(VARIABLES["x"], F32)
    assert [expr.name for expr in (value - value, value * 0, value + 0)] == ["sub", "mul", "add"]


def test_ceil_divide_rounds_up():
    assert [build.ceil_divide(Const(n), 3).value for n in range(-4, 5)] == [-1, -1, 0, 0, 0, 1, 1, 1, 2]


def test_a_cofactor_is_what_is_left_of_a_product():
    assert build.cofactor(expression("x * d * d"), expression("d")) is expression("x * d")
    assert build.cofactor(expression("x * y"), expression("d")) is None
