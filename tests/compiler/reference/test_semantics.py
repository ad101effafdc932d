"""The reference against NumPy and plain Python."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.language.tree import DATA_LOOP_LIMIT
from loopwright_compiler.reference import Reference, evaluate, find_mismatch
from loopwright_runtime.errors import OperatorError

EXAMPLES = Path(__file__).parents[3] / "examples"
nan, inf = math.nan, math.inf


def run(signature, *lines, **arguments):
    results = evaluate(parse_operator(f"def f{signature}:\n    " + "\n    ".join(lines)), {}, arguments)
    return results[0] if len(results) == 1 else results


def same(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype), strict=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


def dense_gelu(X, W, Bias):
    z = X @ W.T + Bias
    return z / 2 * (1 + np.vectorize(math.erf)(z / math.sqrt(2)))


def adaptive_pool(A, OH, OW):
    def spans(extent, count):
        return [slice(i * extent // count, math.ceil((i + 1) * extent / count)) for i in range(count)]

    return [[[plane[y, x].sum() for x in spans(A.shape[2], OW)] for y in spans(A.shape[1], OH)] for plane in A]


def resample(In, OH, OW):
    def f0(y, x):
        return In[np.clip(y, 0, In.shape[0] - 1), np.clip(x, 0, In.shape[1] - 1)]

    def f1(y, x):
        return f0(y // 2 + 2, x // 2 + 2) + f0(y // 2 - 2, x // 2) + f0(y, x + 1) + f0(y - 1, x - 1)

    y, x = np.indices((OH, OW))
    return f1(2 * y - 2, 2 * x) + f1(2 * y + 2, 2 * x + 1) + f1(y - 1, x - 1) + f1(y - 1, x - 2)


SUITE = {
    "matmul": ({"A": normal(37, 300), "B": normal(300, 29)}, lambda A, B: A @ B),
    "dense_gelu": ({"X": normal(5, 9), "W": normal(7, 9), "Bias": normal(7)}, dense_gelu),
    "conv_relu": (
        {"X": normal(2, 3, 6, 5), "F": normal(4, 3, 3, 3), "Bias": normal(4)},
        lambda X, F, Bias: np.maximum(np.einsum("ncyxrs,kcrs->nkyx", windows(X), F) + Bias[:, None, None], 0),
    ),
    "depthwise": (
        {"X": normal(1, 3, 6, 5), "F": normal(3, 3, 3)},
        lambda X, F: np.einsum("ncyxrs,crs->ncyx", windows(X), F),
    ),
    "softmax": ({"X": normal(300, 500)}, lambda X: softmax(X)),
    "layernorm": (
        {"X": normal(6, 40), "Gain": normal(40), "Bias": normal(40, seed=1)},
        lambda X, Gain, Bias: (X - X.mean(1)[:, None]) / np.sqrt(X.var(1)[:, None] + 1e-5) * Gain + Bias,
    ),
    "attention": (
        {name: normal(2, 19, 8, seed=seed) for seed, name in enumerate("QKV")},
        lambda Q, K, V: softmax(Q @ K.transpose(0, 2, 1) / math.sqrt(8)) @ V,
    ),
    "adaptive_pool": ({"A": normal(3, 13, 11), "OH": 5, "OW": 4}, adaptive_pool),
    "argmax": ({"A": normal(7, 2, 3, 4)}, lambda A: A.argmax(0)),
    "resample": ({"In": (normal(15, 18) * 999).astype(np.int32).astype(np.uint8), "OH": 9, "OW": 12}, resample),
}


@pytest.mark.parametrize("name", SUITE)
def test_examples_whole_and_at_scattered_points(name):
    arguments, formula = SUITE[name]
    operator = parse_operator((EXAMPLES / f"{name}.op").read_text())
    wide = {k: v.astype(np.float64) if getattr(v, "dtype", None) == np.float32 else v for k, v in arguments.items()}
    expected = np.asarray(formula(**wide))
    [result] = evaluate(operator, {}, arguments)
    assert result.dtype == operator.results[0].dtype.numpy
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-7)
    assert find_mismatch(operator, {}, arguments, np.asarray(formula(**arguments)).astype(result.dtype)) is None

    reference, rng = Reference(operator, {}, arguments), np.random.default_rng(0)
    for count in (1, 3, 40, 2):  # Later calls meet the tables that earlier ones left.
        points = tuple(rng.integers(extent, size=count) for extent in expected.shape)
        np.testing.assert_allclose(reference.at(0, points).nominal, expected[points], rtol=1e-6, atol=1e-7)


def wrapped(number, dtype):
    info = np.iinfo(dtype)
    return (number - info.min) % 2**info.bits + info.min


INTEGER_OPERATIONS = {
    "a + b": lambda a, b, bits: a + b,
    "a - b": lambda a, b, bits: a - b,
    "a * b": lambda a, b, bits: a * b,
    "a // b": lambda a, b, bits: a // b if b else 0,
    "a % b": lambda a, b, bits: a % b if b else 0,
    "a << b": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "a >> b": lambda a, b, bits: a >> (b if 0 <= b < bits else 99),
    "~a ^ b": lambda a, b, bits: ~a ^ b,
    "abs(a) | b": lambda a, b, bits: abs(a) | b,
    "a ** 3 & b": lambda a, b, bits: a**3 & b,
}


@pytest.mark.parametrize("expression", INTEGER_OPERATIONS)
@pytest.mark.parametrize("name", ["i8", "u8", "i16", "i32", "u32", "i64"])
def test_integers_wrap_in_their_own_types(name, expression):
    dtype = np.dtype(f"{name[0]}{int(name[1:]) // 8}")
    info = np.iinfo(dtype)
    numbers = [n for n in (info.min, -7, -1, 0, 1, 3, info.bits - 1, info.bits, 64, info.max) if n >= info.min]
    text = expression.replace("abs", "ABS").replace("a", "X[i]").replace("b", "X[j]").replace("ABS", "abs")
    result = run(f"(X: {name}[N]) -> {name}[N, N]", f"Y[i, j] = {text}", "return Y", X=np.array(numbers, dtype))
    function = INTEGER_OPERATIONS[expression]
    assert result.tolist() == [[wrapped(function(a, b, info.bits), dtype) for b in numbers] for a in numbers]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("u8", [0, 255, 0, 0, 2, 255, 255]),
        ("i8", [0, 127, -128, -1, 2, 127, 127]),
        ("i64", [0, 2**63 - 1, -(2**63), -1, 2, 300, 2**63 - 1]),
        ("bool", [True] * 7),
    ],
)
def test_casts_from_floats_saturate(name, expected):
    x = np.array([nan, inf, -inf, -1.9, 2.9, 300, 1e30], np.float32)
    assert run(f"(X: f32[N]) -> {name}[N]", f"Y[i] = {name}(X[i])", "return Y", X=x).tolist() == expected


def test_half_types_round_only_at_casts_and_results():
    x = normal(50)
    lines = ["T[i] = X[i] / 3", "U[i] = T[i] - bf16(T[i])", "return T, U"]
    t, u = run("(X: f32[N]) -> (bf16[N], f32[N])", *lines, X=x)
    same(t, x / np.float32(3), ml_dtypes.bfloat16)
    np.testing.assert_allclose(u, x.astype(np.float64) / 3 - t.astype(np.float64), rtol=1e-6)


def test_overflow_of_f32_gives_infinity_even_on_the_way():
    x = np.array([1, 100, -100], np.float32)
    np.testing.assert_allclose(run("(X: f32[N]) -> f32[N]", "Y[i] = log(exp(X[i]))", "return Y", X=x)[:2], [1, inf])


def test_nan_and_ties_in_reductions():
    x = np.array([[1, 5, 5, 0], [1, nan, 9, nan], [-inf] * 4, [0, -0.0, 0, 0]], np.float32)
    lines = [f"{name.title()}[i] = {name}(X[i, k] for k in range(K))" for name in ("max", "min", "argmax", "argmin")]
    results = run("(X: f32[M, K]) -> (f32[M], f32[M], i64[M], i64[M])", *lines, "return Max, Min, Argmax, Argmin", X=x)
    for result, expected in zip(results, (x.max(1), x.min(1), x.argmax(1), x.argmin(1)), strict=True):
        same(result, expected, expected.dtype)


@pytest.mark.parametrize(
    ("name", "term", "dtype", "identity"),
    [
        ("sum", "X[k]", "f32", 0),
        ("prod", "X[k]", "f32", 1),
        ("max", "X[k]", "f32", -inf),
        ("min", "i8(X[k])", "i8", 127),
        ("argmax", "X[k]", "i64", -1),
        ("any", "X[k] > 0", "bool", False),
        ("all", "X[k] > 0", "bool", True),
    ],
)
@pytest.mark.parametrize(("length", "condition"), [(0, ""), (3, "if X[k] > 5")])
def test_empty_reductions(name, term, dtype, identity, length, condition):
    line = f"Y = {name}({term} for k in range(N) {condition})"
    result = run(f"(X: f32[N]) -> {dtype}[()]", line, "return Y", X=np.ones(length, np.float32))
    assert (result.shape, result.item()) == ((), identity)


def test_long_reductions_span_blocks():
    x = np.random.default_rng(0).integers(-99, 99, 300_001).astype(np.float32)
    x[[200_000, 290_000]] = 500
    lines = [
        "T[i] = X[i] * 2",
        "S = sum(T[k] for k in range(N))",
        "Best = argmax(T[k] for k in range(N))",
        "R = reduce(lambda a, b: a + b, 0, (X[k] for k in range(1, N, 3)), init=X[0])",
        "return S, Best, R",
    ]
    results = run("(X: f32[N]) -> (f32[()], i64[()], f32[()])", *lines, X=x)
    assert [result.item() for result in results] == [2 * x.sum(), 200_000, x[1::3].sum() + x[0]]


def test_dependent_loops_conditions_and_steps():
    x = np.random.default_rng(0).integers(-9, 9, (7, 7), np.int32)
    terms = "X[j, k] * (j - i) for j in range(i, N, 2) if X[j, 0] != 1 for k in range(j) if k % 3"
    expected = [sum(eval(f"({terms})", {"X": x, "N": 7, "i": i})) for i in range(7)]
    same(run("(X: i32[N, N]) -> i32[N]", f"Y[i] = sum({terms})", "return Y", X=x), expected, np.int32)


def test_tuple_reducer_with_init_and_a_condition():
    x = np.random.default_rng(0).integers(-3, 4, (5, 11, 2), np.int32)
    line = (
        "Re[i], Im[i] = reduce(lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]), (1, 0),"
        " ((X[i, k, 0], X[i, k, 1]) for k in range(2 * i) if X[i, k, 0] != 0), init=(X[i, 10, 0], X[i, 10, 1]))"
    )
    re, im = run("(X: i32[M, 11, 2]) -> (i32[M], i32[M])", line, "return Re, Im", X=x)
    z = x[..., 0] + 1j * x[..., 1]
    assert list(re + 1j * im) == [row[10] * np.prod([t for t in row[: 2 * i] if t.real]) for i, row in enumerate(z)]


GATHER = "(T: f32[V], Ids: i64[N]) -> f32[N]"
TABLE = np.array([10, 20, 30], np.float32)


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_bad_read_raises_only_if_a_result_needs_it(bad):
    ids = np.array([2, bad, 0])
    with pytest.raises(IndexError, match=rf"line 2, column 12: T\[Ids\[i\]\] reads index {bad} on axis 0"):
        run(GATHER, "G[i] = T[Ids[i]]", "Y[i] = sum(G[k] for k in range(i + 1))", "return Y", T=TABLE, Ids=ids)
    for line, expected in [
        ("Y[i] = G[i] if 0 <= Ids[i] < V else -1", [30, -1, 10]),
        ("Y[i] = G[i // 2 * 2]", [30, 30, 10]),
        ("Y[i] = sum(G[k] for k in range(i + 1) if k != 1)", [30, 30, 40]),
        ("Y[i] = sum(T[k] for k in range(Ids[i])) if i != 1 else 7", [30, 7, 0]),
        ("Y[i] = Prefix[Ids[i]] if i != 1 else 7", [30, 7, 0]),
    ]:
        stages = ["G[i] = T[Ids[i]]", "Prefix[j] = sum(T[k] for k in range(j))"]
        same(run(GATHER, *stages, line, "return Y", T=TABLE, Ids=ids), expected, np.float32)


def test_a_result_is_read_only_inside_its_shape():
    lines = ["A[i] = f32(i)", "Y[i] = A[Ids[i]]", "return A, Y"]
    with pytest.raises(IndexError, match="reads index 2 on axis 0 of A"):
        run("(Ids: i64[N]) -> (f32[N], f32[N])", *lines, Ids=np.array([0, 2]))


def test_loops_bounded_by_data_are_capped():
    def count(length):
        return run("(L: i64[1]) -> i64[()]", "Y = sum(1 for k in range(L[0]))", "return Y", L=np.array([length]))

    assert count(DATA_LOOP_LIMIT) == DATA_LOOP_LIMIT
    with pytest.raises(IndexError, match=f"takes {DATA_LOOP_LIMIT + 1} steps"):
        count(DATA_LOOP_LIMIT + 1)


def test_a_long_chain_of_stencils():
    x = np.random.default_rng(0).integers(0, 256, 50, np.uint8)
    stages = [f"S{n + 1}[i] = S{n}[i - 1] + 3 * S{n}[i] - S{n}[i + 1]" for n in range(255)]
    expected = np.pad(x, 255, "reflect")
    for _ in stages:
        expected = expected[:-2] + 3 * expected[1:-1] - expected[2:]
    same(run("(X: u8[N]) -> u8[N]", "S0 = mirror(X)", *stages, "return S255", X=x), expected, np.uint8)


def test_a_chain_of_stages_that_index_one_another():
    expected = x = np.random.default_rng(0).permutation(101)
    stages = [f"S{n + 1}[i] = S{n}[S{n}[i]]" for n in range(40)]
    for _ in stages:
        expected = expected[expected]
    same(run("(X: i64[N]) -> i64[N]", "S0[i] = X[i]", *stages, "return S40", X=x), expected, np.int64)


def test_scattered_points_of_high_rank():
    x = np.random.default_rng(0).integers(-(10**6), 10**6, (3000, 7))
    reads = ", ".join(f"X[i, {axis}]" for axis in range(7))
    lines = ["S[a, b, c, d, e, f, g] = a - b + c - d + e - f + g", f"Y[i] = S[{reads}]", "return Y"]
    same(run("(X: i64[N, 7]) -> i64[N]", *lines, X=x), x @ [1, -1, 1, -1, 1, -1, 1], np.int64)


def test_sizes_and_scalars_are_inferred_and_checked():
    operator = parse_operator(
        "def f(X: f32[N + 1], R: size, S: size = 2, gain: f32 = 3) -> f32[R]:\n"
        "    assert R * S <= N\n    Y[i] = X[i * S] * gain + N\n    return Y"
    )
    x = np.arange(7, dtype=np.float32)
    same(evaluate(operator, {"R": 3}, {"X": x})[0], [6, 12, 18], np.float32)
    same(evaluate(operator, {"S": 1}, {"X": x, "R": 2, "gain": 0.5})[0], [6, 6.5], np.float32)
    assert evaluate(operator, {"R": 0}, {"X": x})[0].shape == (0,)
    for error, sizes, arguments, words in [
        (OperatorError, {}, {"X": x}, "size R"),
        (OperatorError, {"R": 4}, {"X": x}, "R . S <= N"),
        (TypeError, {"R": 1}, {}, "needs a value for X"),
        (TypeError, {"R": 1}, {"X": x, "Z": 1}, "no parameter or size 'Z'"),
        (TypeError, {"R": 1}, {"X": x.astype(np.float64)}, "must be f32"),
        (ValueError, {"R": 1, "N": 4}, {"X": x}, r"shape \(5,\)"),
    ]:
        with pytest.raises(error, match=words):
            evaluate(operator, sizes, arguments)
