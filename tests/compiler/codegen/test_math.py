"""The math functions and the conversions, in compiled kernels. `pytest -s` prints the worst errors."""

import math
from functools import cache, partial

import numpy as np
import pytest

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime.dtypes import BF16, BOOL, DTYPES, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32
from loopwright_runtime.host import host_target
from loopwright_runtime.kernel import Kernel

SAMPLES = 50_000
WIDER = {F32: np.float64, F64: np.longdouble}
LARGEST_ANGLE = {F32: math.inf, F64: 2.0**50}
REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": lambda x: np.array([math.erf(value) for value in x.astype(np.float64).tolist()], x.dtype),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}

floats = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
halves = pytest.mark.parametrize("half", [F16, BF16], ids=str)
integers = pytest.mark.parametrize("dtype", [I8, U8, I16, U16, I32, U32, I64], ids=str)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@cache
def build(text, schedule):
    return Kernel(compile_kernel(specialize(parse_operator(text), {}), schedule, host_target(threads=1)))


def run_kernel(schedule, expression, *arrays, result=None):
    """`expression` at each i, over the arrays A and B."""
    names = {dtype.numpy: name for name, dtype in DTYPES.items()}
    inputs = ", ".join(f"{name}: {names[array.dtype]}[N]" for name, array in zip("AB", arrays, strict=False))
    text = f"def f({inputs}) -> {result or names[arrays[0].dtype]}[N]:\n    Y[i] = {expression}\n    return Y\n"
    return build(text, schedule)(*arrays)


@pytest.fixture(params=["", "Y.vectorize(i)"], ids=["scalar", "vector"])
def run(request):
    return partial(run_kernel, request.param)


def around(values, dtype):
    """The values, and their two neighbors on each side."""
    bits = np.asarray(values).astype(dtype.numpy).view(f"i{dtype.bytes}")
    return np.concatenate([bits + step for step in range(-2, 3)]).view(dtype.numpy)


def special_values(dtype):
    limits = np.finfo(dtype.numpy)
    ends = [limits.smallest_subnormal, limits.smallest_normal, limits.max]
    whole = [1, 2, 3, 2**limits.nmant + 1, 2 ** (limits.nmant + 1) - 1, 2**70]
    values = np.array([0, 0.5, 1 - limits.epsneg, 1 + limits.eps, 2.5, math.inf, math.nan, *ends, *whole], dtype.numpy)
    return np.concatenate([values, -values])


def any_bits(dtype, seed=0, count=SAMPLES):
    return np.random.default_rng(seed).integers(0, 256, count * dtype.bytes, np.uint8).view(dtype.numpy)


@cache
def arguments(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype.numpy)
    overflow = limits.maxexp * math.log(2)
    edges = np.arange(-limits.maxexp - limits.nmant - 2, limits.maxexp + 2) * math.log(2)
    right_angles = np.rint(2 ** random.uniform(0, 49, SAMPLES // 5)).astype(np.longdouble) * np.arccos(np.longdouble(0))
    spans = [random.uniform(-span, span, SAMPLES) for span in (0.3, 1, 6, 20, 1.2 * overflow, 2.0**50)]
    parts = [special_values(dtype), any_bits(dtype), around(edges, dtype), around(right_angles, dtype), *spans]
    return np.concatenate(parts, dtype=dtype.numpy)


def errors_in_ulp(actual, exact):
    """Infinite where a NaN, an infinity or a signed zero is not the right one."""
    limits, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    exponent = np.frexp(np.maximum(np.abs(exact), limits.smallest_normal))[1] - 1
    errors = np.abs(actual - exact) / np.ldexp(np.ones_like(exact), exponent - limits.nmant)
    errors = np.where(np.isfinite(rounded) & (exact != 0), errors, np.where(actual == rounded, 0, math.inf))
    errors = np.where(np.isnan(errors) | (np.signbit(actual) != np.signbit(exact)), math.inf, errors)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, errors)


def assert_within(bound, run, expression, reference, *arrays):
    actual = run(expression, *arrays)
    exact = reference(*[array.astype(WIDER[F32 if array.itemsize == 4 else F64]) for array in arrays])
    errors = errors_in_ulp(actual, exact)
    worst = errors.argmax()
    print(f"{expression} in {actual.dtype}: {errors[worst]:.2f} ulp")
    assert errors[worst] <= bound, f"{[array[worst] for array in arrays]} gave {actual[worst]}, not {exact[worst]}"


def assert_same(actual, expected):
    """Bit for bit, except that any NaN will do for another."""
    assert actual.dtype == expected.dtype
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(actual), numbers)
    np.testing.assert_array_equal(*[array[numbers].view(f"u{array.itemsize}") for array in (actual, expected)])


@floats
@pytest.mark.parametrize("name", REFERENCES)
def test_functions_are_within_four_ulp(run, name, dtype):
    x = arguments(dtype)
    if name in ("sin", "cos"):
        x = x[~(np.isfinite(x) & (np.abs(x) > LARGEST_ANGLE[dtype]))]
    assert_within(4, run, f"{name}(A[i])", REFERENCES[name], x)


@floats
@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("exp", {0: 1, -1e9: 0, -math.inf: 0}),
        ("log", {1: 0}),
        ("cos", {0: 1}),
        ("tanh", {25: 1, math.inf: 1, -math.inf: -1}),
        ("erf", {6: 1, math.inf: 1, -math.inf: -1}),
        ("sigmoid", {0: 0.5, 40: 1, math.inf: 1, -1e9: 0, -math.inf: 0}),
    ],
)
def test_landmarks_are_exact(run, name, cases, dtype):
    actual = run(f"{name}(A[i])", np.array(list(cases), dtype.numpy))
    assert_same(actual, np.array(list(cases.values()), dtype.numpy))


@floats
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos"])
def test_bounded_functions_stay_bounded(run, name, dtype):
    x = arguments(dtype)
    assert np.all(np.abs(run(f"{name}(A[i])", x[np.isfinite(x)])) <= 1)


@floats
def test_powers_are_within_one_and_a_half_ulp(run, dtype):
    bases = np.abs(arguments(dtype))
    # Exponents that spread the results over the whole range, and a little past each end.
    logarithms = np.random.default_rng(1).uniform(-1.2, 1.02, bases.size) * math.log(np.finfo(dtype.numpy).max)
    exponents = (logarithms / np.log(bases)).astype(dtype.numpy)
    special = [grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype))]
    bases = np.concatenate([bases, -bases[::7], special[0]])
    exponents = np.concatenate([exponents, np.rint(exponents[::7]), special[1]])
    assert_within(1.5, run, "A[i] ** B[i]", np.power, bases, exponents)


@floats
def test_small_whole_powers_are_exact(run, dtype):
    cases = [(base, exponent, base**exponent) for base in range(-20, 21) for exponent in range(6)]
    bases, exponents, expected = np.array(cases, dtype.numpy).T.copy()
    assert_same(run("A[i] ** B[i]", bases, exponents), expected)


@floats
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, 8, 9, -1, -2, -4, -5, 0.5, -0.5, 1.5, 0.75, math.inf])
def test_constant_exponents(run, exponent, dtype):
    def reference(x):
        return np.power(x, np.full_like(x, exponent))  # For a scalar 0.5, NumPy would take the square root.

    bases = np.concatenate([special_values(dtype), any_bits(dtype, count=5000), arguments(dtype)[::50]])
    assert_within(8, run, f"A[i] ** {exponent}", reference, bases)


def integer_power(base, exponent, dtype):
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return (pow(base, exponent, 2**dtype.bits) - dtype.lowest) % 2**dtype.bits + dtype.lowest


@integers
def test_integer_powers_wrap(run, dtype):
    small = np.array([*range(-4, 10), dtype.lowest, dtype.highest]).astype(dtype.numpy)
    bases = np.concatenate([small.repeat(small.size), any_bits(dtype, 1, 500)])
    exponents = np.concatenate([np.tile(small, small.size), any_bits(dtype, 2, 500)])
    expected = [integer_power(*pair, dtype) for pair in zip(bases.tolist(), exponents.tolist(), strict=True)]
    assert run("A[i] ** B[i]", bases, exponents).tolist() == expected
    assert run("A[i] ** 11", bases).tolist() == [integer_power(base, 11, dtype) for base in bases.tolist()]


def test_powers_of_indices(run):
    assert run("A[i] + 3 ** (i % 30)", np.zeros(40, np.int64)).tolist() == [3 ** (i % 30) for i in range(40)]


def every_value(half):
    return np.arange(2**16, dtype=np.uint16).view(half.numpy)


def ties(half):
    """Each point halfway between two positive values, with the values below it, above it, and the even one."""
    values = every_value(half)
    values = values[: np.isinf(values).argmax() + 1]
    wide = values.astype(np.float64)
    wide[-1] = 2 * wide[-2] - wide[-3]  # Infinity takes the place of the next power of two.
    below, above = values[:-1], values[1:]
    return (wide[:-1] + wide[1:]) / 2, below, above, np.where(below.view(np.uint16) % 2, above, below)


@halves
@floats
def test_floats_round_once_to_halves(run, dtype, half):
    middles, below, above, even = ties(half)
    middles = middles.astype(dtype.numpy)
    x = np.concatenate([np.nextafter(middles, 0), middles, np.nextafter(middles, math.inf)])
    expected = np.concatenate([below, even, above])
    assert_same(run("A[i]", np.concatenate([x, -x]), result=half), np.concatenate([expected, -expected]))


@halves
@floats
def test_special_values_survive_in_halves(run, dtype, half):
    extreme_nans = around([math.inf, -math.inf, 0, -0.0], dtype)
    x = np.concatenate([special_values(dtype), extreme_nans])
    assert_same(run("A[i]", x, result=half), x.astype(half.numpy))


@halves
@integers
def test_integers_round_once_to_halves(run, dtype, half):
    cases = {0: 0, 1: 1, 100: 100}
    for middle, below, above, even in zip(*[part.astype(np.float64).tolist() for part in ties(half)], strict=True):
        if middle.is_integer() and middle < dtype.highest:
            cases |= {int(middle) - 1: below, int(middle): even, int(middle) + 1: above}
    if dtype.kind == "signed":
        cases |= {-value: -rounded for value, rounded in cases.items()} | {dtype.lowest: float(dtype.lowest)}
    actual = run(f"{half}(A[i])", np.array(list(cases), dtype.numpy), result=half)
    assert_same(actual, np.array(list(cases.values()), np.float64).astype(half.numpy))


@halves
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64, BOOL], ids=str)
def test_halves_convert_as_their_f32_values_do(run, half, dtype):
    x = every_value(half)
    assert_same(run(f"{dtype}(A[i])", x, result=dtype), x.astype(np.float32).astype(dtype.numpy))


@halves
def test_halves_saturate_as_integers(run, half):
    x = every_value(half)
    expected = np.nan_to_num(x.astype(np.float64)).clip(I16.lowest, I16.highest).astype(np.int16)
    assert_same(run("i16(A[i])", x, result=I16), expected)
