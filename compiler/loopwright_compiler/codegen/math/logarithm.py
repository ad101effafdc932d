"""Logarithms. With x = 2^n (1 + f) and s = f / (2 + f), log(x) is n log(2) + 2 atanh(s)."""

from fractions import Fraction
from math import inf, nan, sqrt

from loopwright_compiler.codegen.math.coefficients import LOG, PRECISE_LOG, ROUGH_LOG2
from loopwright_compiler.codegen.math.floats import FORMATS, LN2, bits_of, equal, fma, polynomial, split, where
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr


def _decompose_normal(x: Expr) -> tuple[Expr, Expr]:
    """n and f such that a positive normal x is 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = FORMATS[x.dtype]
    one, start = (bits_of(build.constant(value, x.dtype)) for value in (1, sqrt(0.5)))
    shifted = bits_of(x) + (one - start)
    mantissa = build.bitcast((shifted & (1 << form.fraction_bits) - 1) + start, x.dtype)
    # AVX2 can neither convert 64-bit integers nor shift them with their sign. The mask and the rounder avoid both.
    field = shifted >> form.fraction_bits & 2 * form.bias + 1
    n = build.bitcast(field | bits_of(build.constant(form.rounder, x.dtype)), x.dtype) - (form.rounder + form.bias)
    return n, mantissa - 1


def _decompose(x: Expr) -> tuple[Expr, Expr]:
    """The same for any positive finite x."""
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    n, f = _decompose_normal(where(subnormal, x * 2.0**form.fraction_bits, x))
    return where(subnormal, n - form.fraction_bits, n), f


def _combine(n: Expr, f: Expr) -> Expr:
    s = f / (f + 2)
    square = s * s
    # 2 s is f - s f, and f is exact, so the rounding of s reaches only the smaller term.
    near_one = fma(s, fma(square, polynomial(square, LOG[f.dtype]), -f), f)
    high, low = split(LN2, f.dtype, 2)
    return fma(n, high, fma(n, low, near_one))


def _with_special_values(x: Expr, ordinary: Expr) -> Expr:
    """log(x), given its value for positive finite x."""
    return where(x < 0, nan, where(equal(x, 0), -inf, where(x < inf, ordinary, x)))


def log(x: Expr) -> Expr:
    return _with_special_values(x, _combine(*_decompose(x)))


def log1p(x: Expr) -> Expr:
    total = x + 1
    lost = x - (total - 1)
    return where(equal(x, 0), x, _with_special_values(total, _combine(*_decompose_normal(total)) + lost / total))


def rough_log2(x: Expr) -> Expr:
    """The base-2 logarithm of an f32 value that is held in f64, good to about 37 bits."""
    n, f = _decompose_normal(x)
    s = f / (f + 2)
    return _with_special_values(x, fma(s, polynomial(s * s, ROUGH_LOG2[x.dtype]), n))


def precise_log(x: Expr) -> tuple[Expr, Expr]:
    """log(x) as a sum of two f64 values, good to about 63 bits. The second is meaningless unless the first is finite.

    Each `_error` is what rounding took from the value that it is named after.
    """
    n, f = _decompose(x)
    s = f / (f + 2)
    square = s * s
    cube = s * square
    cube_error = fma(s, fma(s, s, -square), fma(s, square, -cube))
    two_thirds, two_thirds_error = split(Fraction(2, 3), x.dtype, 2)
    series = fma(cube, two_thirds, s + s)
    series_error = fma(cube, two_thirds, s + s - series)
    high, low = split(LN2, x.dtype, 2)
    head = fma(n, high, series)
    head_error = fma(n, high, -head) + series

    tail = fma(-s, f, f - (s + s)) / (s + 1)  # The error of s, times the slope of the series.
    tail = fma(n, low, fma(cube_error, two_thirds, tail + series_error + head_error))
    tail = fma(cube, polynomial(square, (two_thirds_error, *PRECISE_LOG[x.dtype])), tail)
    total = head + tail
    return _with_special_values(x, total), tail - (total - head)
