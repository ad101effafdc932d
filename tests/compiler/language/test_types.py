import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopwright_compiler.language import parse_operator
from loopwright_compiler.language.numbers import cast_number
from loopwright_compiler.language.promotion import promote
from loopwright_runtime.dtypes import BF16, DTYPES, F16, F32
from tests.compiler.language.support import EXAMPLES, around, show, typed


def test_integers_promote_as_in_numpy():
    integers = [dtype for dtype in DTYPES.values() if not dtype.is_float]
    for left in integers:
        for right in integers:
            assert promote(left, right).numpy == np.promote_types(left.numpy, right.numpy)


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("I64[i] + F32[i]", "f32"),
        ("F16[i] * BF16[i]", "f32"),
        ("F16[i] + F64[i]", "f64"),
        ("U8[i] + i * N", "u8"),
        ("I64[i] * 0.5", "f32"),
        ("I64[i] / I64[i]", "f32"),
        ("I8[i] * eps", "f32"),
        ("BOOL[i] + 1", "i64"),
        ("BOOL[i] * I8[i]", "i8"),
        ("i * N", "i64"),
        ("i / N", "f32"),
        ("i < N", "bool"),
        ("U8[i] + (1 if F32[i] > 0 else i)", "u8"),
        ("U8[i] + i64(i)", "i64"),
        ("sqrt(I64[i])", "f32"),
        ("floor(I16[i])", "i16"),
        ("f16(F32[i])", "f16"),
        ("-f16(F32[i])", "f32"),
        ("sum(BOOL[k] for k in range(N))", "i32"),
        ("prod(U16[k] for k in range(N))", "i32"),
        ("sum(U32[k] for k in range(N))", "u32"),
        ("sum(F16[k] for k in range(N))", "f32"),
        ("sum(k for k in range(N))", "i64"),
        ("sum(0.5 for k in range(N))", "f32"),
        ("max(I8[k] for k in range(N))", "i8"),
        ("argmin(F32[k] for k in range(N))", "i64"),
    ],
)
def test_type(expression, dtype):
    assert typed(expression).dtype.name == dtype


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("F64[i] * 0.1", "mul(F64[i], 0.1:f64)"),
        ("F16[i] * 0.1", "mul(f32(F16[i]), 0.10000000149011612:f32)"),
        ("F32[i] * (1 / N)", "mul(F32[i], f32(div(1.0:f64, f64(N))))"),
        ("F32[i] * (2 if i > 0 else 3)", "mul(F32[i], (2.0:f32 if gt(i, 0) else 3.0:f32))"),
        ("U8[i] + 300", "add(U8[i], 44:u8)"),
        ("U8[i] < 200", "lt(U8[i], 200:u8)"),
        ("U8[i] < 300", "lt(index(U8[i]), 300)"),
        ("U32[i] == -1", "eq(index(U32[i]), -1)"),
        ("i < I8[i]", "lt(i, index(I8[i]))"),
        ("clamp(U8[i], 0, N)", "u8(min(index(max(U8[i], 0:u8)), N))"),
        ("max(1, F32[i], eps)", "max(max(1.0:f32, F32[i]), eps)"),
        ("F32[U8[i] - N]", "F32[index(sub(U8[i], u8(N)))]"),
        ("i64(i)", "i64(i)"),
        ("i32(F16[i])", "i32(f32(F16[i]))"),
        ("0 <= i < N", "(lt(i, N) if le(0, i) else False)"),
        ("I8[i] or not eps", "(True if ne(I8[i], 0:i8) else invert(ne(eps, 0.0:f32)))"),
        ("BOOL[i] * BOOL[0]", "and(BOOL[i], BOOL[0])"),
        ("BOOL[i] < BOOL[0]", "lt(u8(BOOL[i]), u8(BOOL[0]))"),
        ("(i > 0) + (i > 1)", "i64(add(index(gt(i, 0)), index(gt(i, 1))))"),
        ("max(BOOL[k] for k in range(N))", "any<BOOL[k]>"),
        ("all(I8[k] for k in range(N))", "all<ne(I8[k], 0:i8)>"),
        ("sum(I8[k] * I8[k] for k in range(N))", "sum<i32(mul(I8[k], I8[k]))>"),
        ("2 ** -i", "f32(pow(2.0:f64, f64(neg(i))))"),
        ("N * 1 + 0", "i64(add(mul(N, 1), 0))"),
        ("-7 // 2 + 7 % -2 + 5 // 0", "-5:i64"),
        ("(-1) ** 1001 + 2 ** -1", "-0.5:f32"),
        ("-9223372036854775808", "-9223372036854775808:i64"),
        ("1 / 0", "inf:f32"),
        ("1e39", "inf:f32"),
    ],
)
def test_tree(expression, expected):
    assert show(typed(expression)) == expected


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.floats(allow_nan=False), st.floats(allow_nan=False, width=32), st.floats(-70000, 70000))
def test_literals_round_as_numpy_does(double, single, modest):
    with np.errstate(over="ignore"):
        assert cast_number(double, F32) == float(np.float32(double))
        assert cast_number(modest, F16) == float(np.float16(modest))
        assert cast_number(modest / 2**30, F16) == float(np.float16(modest / 2**30))
        assert cast_number(single, BF16) == float(np.float32(single).astype(ml_dtypes.bfloat16))


def test_an_integer_literal_is_rounded_once():
    assert cast_number(2**60 + 2**36 + 1, F32) == 2.0**60 + 2.0**37


@pytest.mark.parametrize(
    ("expression", "column", "words"),
    [
        ("sum(I8[k] * I8[k] for k in range(N))", 16, "wraps in i8 before it is widened to i32"),
        ("sum(abs(U8[k] - U8[0]) for k in range(N))", 20, "wraps in u8"),
        ("f32(I16[i] * 3 + 1)", 16, "wraps in i16"),
        ("U8[i] - 1", 12, "widened to f64"),
        ("U8[i] % 256", 12, "wraps to 0"),
        ("BOOL[i] + BOOL[0]", 12, "their `or`"),
    ],
)
def test_warning(expression, column, words):
    ((position, message),) = parse_operator(around(expression)).warnings
    assert (position.line, position.column) == (2, column)
    assert words in message


def test_a_warning_follows_a_value_through_stages():
    source = "def f(A: i8[N]) -> i32[()]:\n P[i] = A[i] * A[i]\n T = sum(P[k] for k in range(N))\n return T"
    ((position, _),) = parse_operator(source).warnings
    assert position.line == 2


def test_sound_operators_get_no_warning():
    sound = ["sum(i32(I8[k]) * I8[k] for k in range(N))", "u8(U8[i] * 3)", "I32[i] * I32[i]", "U8[i] * 3 < 300"]
    for source in [*map(around, sound), *EXAMPLES]:
        assert parse_operator(source).warnings == ()
