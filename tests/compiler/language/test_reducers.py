import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate
from tests.compiler.language.support import around, refusal, show, typed

WELFORD = "(a[0] + b[0], a[1] + (b[1] - a[1]) * b[0] / {n}, a[2] + b[2] + (b[1] - a[1]) ** 2 * a[0] * b[0] / {n})"
SOFTMAX = "(max(a[0], b[0]), a[1] * exp(a[0] - max(a[0], b[0])) + b[1] * exp(b[0] - max(a[0], b[0])))"
TOP_TWO = "(max(a[0], b[0]), max(min(a[0], b[0]), a[1], b[1]))"


def reduction(function, identity, term, extra=""):
    pick = "[0]" if term.startswith("(") else ""
    return f"reduce(lambda a, b: {function}, {identity}, ({term} for k in range(N)){extra}){pick}"


@pytest.mark.parametrize(
    ("function", "identity", "term", "dtypes"),
    [
        ("a + b", "0", "F16[k]", "f32"),
        ("a * b", "1", "I8[k]", "i8"),
        ("a + b", "i32(0)", "U8[k]", "i32"),
        ("a or b", "False", "BOOL[k]", "bool"),
        ("a & b", "255", "U8[k]", "u8"),
        ("min(a, b)", "inf", "I16[k]", "i16"),
        ("a + b - a * b", "0", "F32[k]", "f32"),
        ("a + b + eps * a * b", "0", "F32[k]", "f32"),
        ("a * b % 1000003", "1", "I64[k]", "i64"),
        ("(a + b) % N", "0", "I32[k]", "i32"),
        ("max(abs(a), abs(b))", "0", "F32[k]", "f32"),
        ("sqrt(a * a + b * b)", "0", "F64[k]", "f64"),
        ("min(a + b, 1000)", "0", "i32(U8[k])", "i32"),
        ("max(a, b) + log1p(exp(-abs(a - b)))", "-inf", "F32[k]", "f32"),
        ("b if isnan(a) else a if isnan(b) else max(a, b)", "nan", "F32[k]", "f32"),
        (WELFORD.format(n="(a[0] + b[0])"), "(0, 0, 0)", "(1, F32[k], 0)", "i64 f32 f32"),
        (WELFORD.format(n="max(a[0] + b[0], 1)"), "(0, 0, 0)", "(1.0, F64[k], 0.0)", "f32 f64 f64"),
        (SOFTMAX, "(-inf, 0)", "(F32[k], 1)", "f32 f32"),
        (SOFTMAX, "(-1e30, 0)", "(F32[k], F16[k])", "f32 f32"),
        (TOP_TWO, "(-inf, -inf)", "(F32[k], -inf)", "f32 f32"),
        ("(a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])", "(1, 0)", "(I32[k], I32[k + 1])", "i32 i32"),
        ("a if a[0] > b[0] or a[0] == b[0] and a[1] < b[1] else b", "(-inf, inf, 0)", "(I8[k], k, U8[k])", "i8 i64 u8"),
    ],
)
def test_lawful(function, identity, term, dtypes):
    found = typed(reduction(function, identity, term)).reduction
    for part in (found.terms, found.reducer.combine, found.reducer.identity):
        assert [expr.dtype.name for expr in part] == dtypes.split()


@pytest.mark.parametrize(
    ("function", "identity", "term", "words"),
    [
        ("a - b", "0", "F32[k]", "not commutative"),
        ("b", "0", "k", "not commutative"),
        ("a + b * b", "0", "F32[k]", "not commutative"),
        ("a - b", "0", "1 if F32[k] > 1e6 else 0", "not commutative"),
        ("a if a[0] > b[0] else b", "(-inf, -1)", "(F32[k], k)", "not commutative"),
        ("(a[0] - b[0], a[1])", "(0, inf)", "(F32[k], inf)", "not commutative"),
        ("(a + b) / 2", "0", "F32[k]", "not associative"),
        ("(a + b) * 0.999", "0", "F32[k]", "not associative"),
        ("abs(a - b)", "0", "I32[k]", "not associative"),
        ("a + b + a * b * (a + b)", "0", "I32[k]", "not associative"),
        ("min(a + b, 30000)", "0", "I32[k]", "not associative"),
        ("not (a and b)", "True", "BOOL[k]", "not associative"),
        ("a + b", "1", "F32[k]", "1 is not an identity"),
        ("a + b", "eps", "F32[k]", "not an identity"),
        ("a + b", "inf", "F32[k]", "not an identity"),
        ("a * b", "0", "I32[k]", "0 is not an identity"),
        ("a + b", "0.5", "I32[k]", "cannot hold 0.5"),
        ("a + b", "F32[0]", "F32[k]", "give it as `init=`"),
        ("a + b + i", "0", "F32[k]", "cannot use the variable `i`"),
        ("a + b + F32[0]", "0", "F32[k]", "cannot read `F32`"),
        ("a + sum(b for j in range(2))", "0", "F32[k]", "cannot hold a reduction"),
        ("a", "0", "(F32[k], k)", "the identity has 1 value but each term has 2"),
        ("a + b", "(0, 0)", "(F32[k], k)", "not a tuple of 2"),
        ("(a[0], a[2])", "(0, 0)", "(F32[k], k)", "from 0 to 1"),
    ],
)
def test_refused(function, identity, term, words):
    assert words in refusal(around(reduction(function, identity, term))).cause


def test_a_counterexample_shows_true_values():
    cause = refusal(around(reduction("a - b", "0", "I32[k]"))).cause
    call, result = cause.split(": f(")[1].split(" but ")[0].split(") is ")
    left, right = map(int, call.split(", "))
    assert left - right == int(result) != 0


def test_a_floor_is_an_identity_only_without_init():
    assert typed(reduction("max(a, b)", "0", "F32[k]")).reduction.reducer.init is None
    assert "not an identity" in refusal(around(reduction("max(a, b)", "0", "F32[k]", ", init=eps"))).cause


def test_init_is_converted():
    (init,) = typed(reduction("a + b", "0", "F32[k]", ", init=U8[i]")).reduction.reducer.init
    assert show(init) == "f32(U8[i])"


def test_two_empty_partial_results_merge_into_an_empty_one():
    operator = parse_operator(
        f"""def f(A: f32[N]) -> (f32[()], f32[()]):
            Top, Total = reduce(
                lambda a, b: {SOFTMAX}, (-inf, 0), ((-inf, 0) if k < 2 else (A[k], 1) for k in range(N))
            )
            return Top, Total
        """
    )
    top, total = evaluate(operator, {"N": 4}, {"A": np.float32([9, 9, 1, 2])})
    assert (top, total) == (2, pytest.approx(1 + np.exp(-1)))
