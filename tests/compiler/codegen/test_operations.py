"""Every exact operation and cast on every type, at the types' edges, in scalar code and in vectors with a tail."""

import math
import operator
import re

import numpy as np
import pytest

from loopwright_runtime.dtypes import BOOL, DTYPES, F32
from tests.compiler.support import native

INTEGERS = ["i8", "u8", "i16", "u16", "i32", "u32", "i64"]
COMPARISONS = {
    "a < b": operator.lt,
    "a <= b": operator.le,
    "a > b": operator.gt,
    "a >= b": operator.ge,
    "a == b": operator.eq,
    "a != b": operator.ne,
}

pytestmark = pytest.mark.parametrize("schedule", ["", "Y0.vectorize(i)"], ids=["scalar", "vector"])


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_float:
        sizes = [0.0, 1e-40, 0.5, 1, 1.5, 2.5, 7, 127.9, 128, 255.5, 256, 32768, 65504, 2**31, 2**32, 2**63, 3e38]
        return np.array([*sizes, *[-size for size in sizes], np.inf, -np.inf, np.nan]).astype(dtype.numpy)
    near = [dtype.lowest, dtype.lowest + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, 257]
    values = {*near, dtype.highest // 2 + 1, dtype.highest - 1, dtype.highest}
    return np.array(sorted(value for value in values if dtype.lowest <= value <= dtype.highest), dtype.numpy)


def pairs(dtype):
    """All pairs of edge values. Their number is odd, so that vectors leave a tail."""
    a, b = [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]
    return [np.resize(array, max(len(array) | 1, 67)) for array in (a, b)]


def check(name, schedule, a, b, expected):
    """One stage computes every expression of `expected`, in which `a` and `b` stand for the elements."""
    types = {dtype.numpy: dtype.name for dtype in DTYPES.values()}
    results = ", ".join(f"{types[array.dtype]}[N]" for array in expected.values())
    names = [f"Y{number}" for number in range(len(expected))]
    values = re.sub(r"\b[ab]\b", lambda match: f"{match[0].upper()}[i]", ", ".join(expected))
    source = (
        f"def every(A: {name}[N], B: {name}[N]) -> ({results}):\n"
        f"    {', '.join(f'{result}[i]' for result in names)} = {values}\n"
        f"    return {', '.join(names)}\n"
    )
    for (text, right), got in zip(expected.items(), native(source, schedule)(a, b), strict=True):
        wrong = ~((got == right) | (got != got) & (right != right))
        assert not wrong.any(), f"{text} of {a[wrong][0]}, {b[wrong][0]} is {got[wrong][0]}, not {right[wrong][0]}"
        if text in ("-a", "abs(a)", "a * b", "a / b", "ceil(a)", "round(a)"):
            assert (np.signbit(got) == np.signbit(right))[right == 0].all(), f"{text} loses the sign of zero"


def wrapped(values, dtype):
    return np.array([(int(value) - dtype.lowest) % 2**dtype.bits + dtype.lowest for value in values], dtype.numpy)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name, schedule):
    dtype = DTYPES[name]
    bits, (a, b) = dtype.bits, pairs(dtype)
    meanings = {
        "a + b": operator.add,
        "a - b": operator.sub,
        "a * b": operator.mul,
        "a // b": lambda a, b: a // b if b else 0,
        "a % b": lambda a, b: a % b if b else 0,
        "a // 7": lambda a, _: a // 7,
        "a % 7": lambda a, _: a % 7,
        "a // 4": lambda a, _: a // 4,
        "a % 4": lambda a, _: a % 4,
        "a ** b": lambda a, b: pow(a, b, 2**bits) if b >= 0 else a ** (-b % 2) if abs(a) == 1 else 0,
        "a ** 3": lambda a, _: a**3,
        "a & b": operator.and_,
        "a | b": operator.or_,
        "a ^ b": operator.xor,
        "a << b": lambda a, b: a << b if 0 <= b < bits else 0,
        "a >> b": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "~a": lambda a, _: ~a,
        "-a": lambda a, _: -a,
        "abs(a)": lambda a, _: abs(a),
        "min(a, b)": min,
        "max(a, b)": max,
        "clamp(a, 2, 100)": lambda a, _: min(max(a, 2), 100),
        "round(a)": lambda a, _: a,
        "a if b else 5": lambda a, b: a if b else 5,
    }
    expected = {text: wrapped(map(meaning, a.tolist(), b.tolist()), dtype) for text, meaning in meanings.items()}
    expected |= {text: compare(a, b) for text, compare in COMPARISONS.items()}
    expected |= {"a < 300": a.astype(np.int64) < 300, "a / b": a.astype(np.float32) / b.astype(np.float32)}
    check(name, schedule, a, b, expected)


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64"])
def test_floats(name, schedule):
    stored = pairs(DTYPES[name])
    a, b = [array.astype(np.float64 if name == "f64" else np.float32) for array in stored]
    expected = {
        "a + b": a + b,
        "a - b": a - b,
        "a / b": a / b,
        "a * b": a * b,
        "-a": -a,
        "abs(a)": np.abs(a),
        "min(a, b)": np.minimum(a, b),
        "max(a, b)": np.maximum(a, b),
        "max(a, 0)": np.maximum(a, 0),
        "min(0, a)": np.minimum(a, 0),
        "max(a, nan)": a + np.nan,
        "clamp(a, -1, 2)": np.clip(a, -1, 2),
        "floor(a)": np.floor(a),
        "ceil(a)": np.ceil(a),
        "round(a)": np.rint(a),
        "sqrt(a)": np.sqrt(a),
        "isnan(a)": np.isnan(a),
        "not a < b": ~(a < b),
        "a if b else 5": np.where(b != 0, a, 5),
    }
    check(name, schedule, *stored, expected | {text: compare(a, b) for text, compare in COMPARISONS.items()})


def test_bools(schedule):
    a, b = pairs(BOOL)
    expected = {"a & b": a & b, "a | b": a | b, "a ^ b": a ^ b, "~a": ~a, "not a": ~a, "a + b": a | b, "a * b": a & b}
    expected |= {"a and b": a & b, "a or b": a | b, "min(a, b)": a & b, "max(a, b)": a | b, "a if b else not a": a == b}
    check("bool", schedule, a, b, expected | {text: compare(a, b) for text, compare in COMPARISONS.items()})


def converted(values, source, target):
    if target is BOOL or target.is_float:
        return values.astype(F32.numpy if source.is_float and source.bits < 32 else source.numpy).astype(target.numpy)
    if not source.is_float:
        return wrapped(values.tolist(), target)
    numbers = [0 if math.isnan(value) else value for value in values.astype(np.float64).tolist()]
    return wrapped([min(max(value, target.lowest), target.highest) for value in numbers], target)


@pytest.mark.parametrize("name", DTYPES)
def test_casts(name, schedule):
    source = DTYPES[name]
    a = np.resize(edges(source), 67)
    check(name, schedule, a, a, {f"{target.name}(a)": converted(a, source, target) for target in DTYPES.values()})


def test_idle_lanes_and_shifted_reads_do_not_disturb_a_division(schedule):
    source = """def ratios(X: i64[N + 3]) -> (i64[N], i64[N]):
        Y0[i], Y1[i] = X[i + 3] // X[i], 100 % X[i + 1]
        return Y0, Y1
    """
    kernel = native(source, schedule)
    x = np.array([-1, 0, 4, -(2**63), 9, -9, -1, -2, 0, -(2**63)])
    for length in range(3, 11):
        part = x[:length]
        quotients, remainders = kernel(part)
        assert quotients.tolist() == (part[3:] // part[:-3]).tolist()
        assert remainders.tolist() == (100 % part[1:-2]).tolist()
