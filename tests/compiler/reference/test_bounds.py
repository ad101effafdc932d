"""The bounds admit whatever a right kernel may give, and little else. NumPy's float32 stands in for the kernels."""

import itertools
import random
import re

import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import Reference, find_mismatch

f32 = np.float32


def operator_of(signature, *lines):
    return parse_operator(f"def f{signature}:\n    " + "\n    ".join(lines) + "\n    return Y")


def sums_in_several_orders(terms):
    def in_turn(rows):
        return np.cumsum(rows, axis=-1, dtype=terms.dtype)[..., -1]

    lanes = in_turn(in_turn(terms.reshape(len(terms), -1, 8).transpose(0, 2, 1)))
    return [in_turn(terms), in_turn(terms[:, ::-1]), terms.sum(1), lanes]


DOT = operator_of("(A: f32[M, K], B: f32[K]) -> f32[M]", "Y[i] = sum(A[i, k] * B[k] for k in range(K))")
SUMS = [
    operator_of("(A: f32[M, K]) -> f32[M]", "Y[i] = sum(A[i, k] for k in range(K))"),
    operator_of("(A: f32[M, K]) -> f32[M]", "Y[i] = reduce(lambda a, b: a + b, 0, (A[i, k] for k in range(K)))"),
]
TERMS = {
    "signed": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "equal": lambda rng, shape: np.broadcast_to(rng.random((shape[0], 1)), shape),
    "heavy-tailed": lambda rng, shape: np.exp(4 * rng.standard_normal(shape)),
    "large integers": lambda rng, shape: rng.integers(-(2**23), 2**23, shape),
    "subnormal": lambda rng, shape: rng.standard_normal(shape) * 1e-42,
    "overflowing": lambda rng, shape: rng.choice([-2e38, 2e38], shape),
}


@pytest.mark.parametrize("operator", SUMS, ids=["sum", "reduce"])
@pytest.mark.parametrize("length", [8, 1024, 40_000])
@pytest.mark.parametrize("kind", TERMS)
def test_a_sum_may_be_taken_in_any_order(kind, length, operator):
    a = TERMS[kind](np.random.default_rng(0), (12, length)).astype(f32)
    with np.errstate(all="ignore"):
        totals = sums_in_several_orders(a)
    for total in totals:
        assert find_mismatch(operator, {}, {"A": a}, total) is None


@pytest.mark.parametrize("signs", [[1], [-1, 1]])
def test_any_one_dropped_term_of_a_dot_product_shows_in_every_element(signs):
    rng = np.random.default_rng(0)
    a, b = ((rng.uniform(0.25, 1, shape) * rng.choice(signs, shape)).astype(f32) for shape in ((64, 1024), 1024))
    expected = Reference(DOT, {}, {"A": a, "B": b}).at(0, [np.arange(64)])
    for total in sums_in_several_orders(a * b):
        assert expected.admits(total).all()
    assert not expected.admits(a @ b - (a * b).T).any()


@pytest.mark.parametrize("operator", SUMS, ids=["sum", "reduce"])
def test_sums_of_small_integers_are_exact(operator):
    a = np.random.default_rng(0).integers(-3, 4, (4, 1000)).astype(f32)
    assert find_mismatch(operator, {}, {"A": a}, a.sum(1)) is None
    wrong = a.sum(1) + f32([0, 0, 1e-4, 0])
    assert find_mismatch(operator, {}, {"A": a}, wrong).startswith("Y[2] is ")


def test_f64_is_held_to_its_own_precision():
    operator = operator_of("(A: f64[M, K]) -> f64[M]", "Y[i] = sum(A[i, k] / 3 for k in range(K))")
    a = np.random.default_rng(0).standard_normal((9, 512))
    for total in sums_in_several_orders(a / 3):
        assert find_mismatch(operator, {}, {"A": a}, total) is None
    assert find_mismatch(operator, {}, {"A": a}, total * (1 + 1e-10))


def test_a_slightly_wrong_coefficient_shows():
    operator = operator_of("(X: f32[N]) -> f32[N]", "Y[i] = X[i] * tanh(0.7978846 * (X[i] + 0.044715 * X[i] ** 3))")
    x = np.linspace(-2, 2, 99, dtype=f32)
    assert find_mismatch(operator, {}, {"X": x}, x * np.tanh(0.7978846 * (x + 0.044715 * x**3))) is None
    assert find_mismatch(operator, {}, {"X": x}, x * np.tanh(0.7978846 * (x + 0.0447 * x**3)))


def test_a_multiply_and_an_add_may_be_fused():
    operator = operator_of("(X: f32[N]) -> f32[N]", "Y[i] = X[i] * X[i] - 1")
    x = 1 + np.arange(1, 99, dtype=f32) * f32(2**-20)
    fused = (x.astype(np.float64) ** 2 - 1).astype(f32)
    assert (fused != x * x - 1).any()
    for result in (fused, x * x - 1):
        assert find_mismatch(operator, {}, {"X": x}, result) is None


def admitted(operator, arguments, candidates, dtype):
    return [c for c in candidates if find_mismatch(operator, {}, arguments, np.array(c, dtype)) is None]


@pytest.mark.parametrize(("kind", "sign"), [("argmax", 1), ("argmin", -1)])
def test_near_ties_may_go_either_way_and_exact_ties_may_not(kind, sign):
    lines = [f"Best = {kind}(X[k] / 3 for k in range(N))", "Y = i32(Best)"]
    operator = operator_of("(X: f32[N]) -> i32[()]", *lines)
    near = sign * f32([0, 7, 1, 6.99, np.nextafter(f32(7), 0), 2])
    assert admitted(operator, {"X": near}, range(-1, 7), np.int32) == [1, 4]
    assert admitted(operator, {"X": sign * f32([0, 6, 3, 6, 6])}, range(-1, 7), np.int32) == [1]


@pytest.mark.parametrize(
    ("expression", "doubtful", "clear"),
    [
        ("i32(X[0] * 0.1)", {0, 1}, {1}),
        ("i32(floor(X[0] * 0.1)) * 5", {0, 5}, {5}),
        ("7 if X[0] * 0.1 > 1 else 3", {3, 7}, {7}),
        ("sum(2 for k in range(1) if X[k] * 0.1 > 1)", {0, 2}, {2}),
    ],
)
def test_a_decision_within_the_bound_may_go_either_way(expression, doubtful, clear):
    operator = operator_of("(X: f32[1]) -> i32[()]", f"Y = {expression}")
    either = admitted(operator, {"X": f32([10])}, range(-20, 20), np.int32)
    assert doubtful <= set(either)
    assert len(either) < 12
    assert set(admitted(operator, {"X": f32([10.01])}, range(-20, 20), np.int32)) == clear


def test_a_half_result_is_rounded_to_nearest():
    operator = operator_of("(X: f32[N]) -> f16[N]", "Y[i] = X[i] * 1.1")
    x = np.linspace(1, 2, 200, dtype=f32)
    right = (x * f32(1.1)).astype(np.float16)
    assert find_mismatch(operator, {}, {"X": x}, right) is None
    assert find_mismatch(operator, {}, {"X": x}, np.nextafter(right, np.float16(9)))


def test_infinities_and_nan_must_match():
    operator = operator_of("(X: f32[N]) -> f32[N]", "Y[i] = exp(X[i]) * 2")
    x, right = f32([np.nan, 100, -np.inf, -200]), f32([np.nan, np.inf, 0, 0])
    assert find_mismatch(operator, {}, {"X": x}, right) is None
    for place, wrong in [(0, 0), (1, 3e38), (1, np.nan), (1, -np.inf), (2, np.nan), (3, 1e-30)]:
        result = right.copy()
        result[place] = wrong
        assert find_mismatch(operator, {}, {"X": x}, result).startswith(f"Y[{place}] is ")


def test_large_integers_and_bytes_of_bool_are_compared_exactly():
    x = np.array([2**62 + 1])
    assert find_mismatch(operator_of("(X: i64[N]) -> i64[N]", "Y[i] = X[i]"), {}, {"X": x}, x - 1)
    positive = operator_of("(X: i64[N]) -> bool[N]", "Y[i] = X[i] > 0")
    assert find_mismatch(positive, {}, {"X": x}, np.array([True])) is None
    assert "is 255" in find_mismatch(positive, {}, {"X": x}, np.uint8([255]).view(bool))
    assert "should be bool" in find_mismatch(positive, {}, {"X": x}, np.uint8([1]))


def test_a_product_and_an_online_softmax_in_any_order():
    x = np.random.default_rng(0).uniform(0.8, 1.25, (6, 500)).astype(f32)
    product = operator_of("(X: f32[M, K]) -> f32[M]", "Y[i] = prod(X[i, k] for k in range(K))")
    assert find_mismatch(product, {}, {"X": x}, x[:, ::-1].prod(1)) is None
    assert find_mismatch(product, {}, {"X": x}, x.prod(1) * f32(1.0002))

    merge = "(max(a[0], b[0]), a[1] * exp(a[0] - max(a[0], b[0])) + b[1] * exp(b[0] - max(a[0], b[0])))"
    line = f"Top[i], Y[i] = reduce(lambda a, b: {merge}, (-1e30, 0.0), ((X[i, k], 1.0) for k in range(K)))"
    online = operator_of("(X: f32[M, K]) -> f32[M]", line)
    top, total = x[:, 0], np.ones(6, f32)
    for column in x.T[1:]:
        new = np.maximum(top, column)
        top, total = new, total * np.exp(top - new) + np.exp(column - new)
    assert find_mismatch(online, {}, {"X": x}, total) is None
    assert find_mismatch(online, {}, {"X": x}, total - f32(0.6))


def saturate(x):
    return np.clip(np.nan_to_num(x), -128, 127).astype(np.int8)


def in_float64(function):
    return lambda *operands: function(*(x.astype(np.float64) for x in operands)).astype(f32)


FORMS = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "({} * {})": np.multiply,
    "({} / {})": np.divide,
    "({} // {})": np.floor_divide,
    "({} % {})": np.mod,
    "({} ** 2)": np.square,
    "(abs({}) ** {})": in_float64(lambda a, b: np.abs(a) ** b),
    "min({}, {})": np.minimum,
    "max({}, {})": np.maximum,
    "floor({})": np.floor,
    "round({})": np.rint,
    "sqrt({})": np.sqrt,
    "exp({})": in_float64(np.exp),
    "log({})": in_float64(np.log),
    "tanh({})": in_float64(np.tanh),
    "sin({})": in_float64(np.sin),
    "f32(f16({}))": lambda a: a.astype(np.float16).astype(f32),
    "f32(isnan({}))": lambda a: np.isnan(a).astype(f32),
    "f32(i8({}) * i8({}))": lambda a, b: (saturate(a) * saturate(b)).astype(f32),
    "f32(i8({}) // 3 & 5)": lambda a: (saturate(a) // 3 & 5).astype(f32),
    "({} if {} < {} else 0.5)": lambda a, b, c: np.where(b < c, a, f32(0.5)),
    "f32({} == {})": lambda a, b: (a == b).astype(f32),
    "sum({} if k else {} for k in range(2))": np.add,
    "prod({} if k else {} for k in range(2))": np.multiply,
    "max({} if k else {} for k in range(2))": np.maximum,
    "min({} for k in range(1) if {} > 1)": lambda a, b: np.where(b > 1, a, f32(np.inf)),
    "f32(argmax({} if k else {} for k in range(2)))": lambda a, b: np.argmax([b, a], 0).astype(f32),
}


def random_expression(generator, depth, columns, names):
    if depth == 0:
        column = generator.randrange(len(columns))
        return f"X[{column}, i]", columns[column]
    form = generator.choice(list(FORMS))
    operands = [random_expression(generator, depth - 1, columns, names) for _ in range(form.count("{}"))]
    texts, values = zip(*operands, strict=True)
    return re.sub(r"\bk\b", f"k{next(names)}", form).format(*texts), FORMS[form](*values)


@pytest.mark.parametrize("seed", [*range(9), 115])
def test_random_expressions_in_float32_stay_within_their_bounds(seed):
    generator, rng = random.Random(seed), np.random.default_rng(seed)
    special = [0.1, 0.3, 0.5, 1, 2, 3, 10, -1, -0.7, 1 / 3, 88.7, 1e-30, 1e20, 3e38, np.inf, -np.inf, np.nan]
    x = np.concatenate([rng.choice(special, (3, 1500)), rng.standard_normal((3, 500))], axis=1).astype(f32)
    sharp = []
    for _ in range(30):
        with np.errstate(all="ignore"):
            text, result = random_expression(generator, 3, x, itertools.count())
        operator = operator_of("(X: f32[3, N]) -> f32[N]", f"Y[i] = {text}")
        assert find_mismatch(operator, {}, {"X": x}, result) is None, text
        radius = Reference(operator, {}, {"X": x}).at(0, [np.arange(1500, 2000)]).radius
        sharp.append(np.mean(radius < 1e-4))
    assert np.mean(sharp) > 0.8
