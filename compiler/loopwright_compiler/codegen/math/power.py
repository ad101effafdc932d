"""Powers of floats and of integers."""

from functools import reduce
from math import inf, nan
from operator import mul
from typing import Final

from loopwright_compiler.codegen.math.exponential import exp, rough_exp2
from loopwright_compiler.codegen.math.floats import (
    absolute,
    clamp,
    equal,
    flip_sign,
    fma,
    nearest,
    sign_bit,
    square_root,
    where,
)
from loopwright_compiler.codegen.math.logarithm import precise_log, rough_log2
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import F32, F64, I64

# Each product, and each use of a reciprocal, may add an ulp. These exponents stay under 8.
_MULTIPLIED_EXPONENTS: Final = range(-4, 9)
# An even exponent that takes every base but 1 and -1 out of range, as all greater ones do.
_HUGE_EXPONENT: Final = 2.0**64


def rsqrt(x: Expr) -> Expr:
    return 1 / square_root(x)


def power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype is INDEX:
        # Products of indices are multiplied out, which repeated squaring would never finish.
        return build.cast(power(build.cast(base, I64), build.cast(exponent, I64)), INDEX)
    if not base.dtype.is_float:
        return _integer_power(base, exponent)
    match exponent:
        case Const(value) if value in _MULTIPLIED_EXPONENTS:
            # The reciprocal comes first, because the product could overflow where the result is only subnormal.
            return _multiplied(base if value >= 0 else 1 / base, abs(int(value)))
        case Const(0.5):
            return _half_power(base)
        case Const(-0.5):
            return 1 / _half_power(base)
        case Const(1.5):
            return absolute(base) * _half_power(base)
    return _float_power(base, exponent)


def _squares(base: Expr, count: int) -> list[Expr]:
    """base, base^2, base^4 and so on."""
    squares = [base]
    while len(squares) < count:
        squares.append(squares[-1] * squares[-1])
    return squares


def _multiplied(base: Expr, exponent: int) -> Expr:
    factors = [square for bit, square in enumerate(_squares(base, exponent.bit_length())) if exponent >> bit & 1]
    return reduce(mul, factors) if factors else build.constant(1, base.dtype)


def _half_power(base: Expr) -> Expr:
    """Unlike the square root, this is positive at -0 and at -inf."""
    return where(equal(base, -inf), inf, absolute(square_root(base)))


def _float_power(base: Expr, exponent: Expr) -> Expr:
    exponent = clamp(exponent, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    result = _positive_power(absolute(base), exponent)
    whole = equal(nearest(exponent), exponent)
    odd = whole & ~equal(nearest(exponent * 0.5), exponent * 0.5)
    result = where(odd, flip_sign(result, sign_bit(base)), result)
    result = where((base < 0) & (base > -inf) & ~whole, nan, result)
    return where(equal(base, 1) | equal(exponent, 0), 1, result)


def _positive_power(base: Expr, exponent: Expr) -> Expr:
    """exp(exponent * log(base)). exp magnifies the product's error by the product's size, so it needs spare digits."""
    if base.dtype is F32:
        return build.cast(rough_exp2(build.cast(exponent, F64) * rough_log2(build.cast(base, F64))), F32)
    high, low = precise_log(base)
    product = exponent * high
    tail = fma(exponent, low, fma(exponent, high, -product))
    # Far out of range the tail is not small, and may be NaN.
    return exp(product, where(absolute(product) < 1024, tail, build.constant(0, F64)))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    dtype = base.dtype
    zero, one = build.constant(0, dtype), build.constant(1, dtype)
    if isinstance(exponent, Const) and exponent.value >= 0:
        return _multiplied(base, exponent.value)
    squares = _squares(base, dtype.highest.bit_length())
    factors = [where(equal(exponent & 1 << bit, 0), one, square) for bit, square in enumerate(squares)]
    result: Expr = reduce(mul, factors)
    if dtype.kind == "unsigned":
        return result
    reciprocal = where(equal(base, 1) | equal(base, -1), factors[0], zero)
    return where(exponent < 0, reciprocal, result)
