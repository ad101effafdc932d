"""exp, and the S-shaped functions."""

from collections.abc import Callable
from operator import truediv
from typing import Final

from loopwright_compiler.codegen.math.coefficients import ERF, EXP, ROUGH_EXP2, TANH
from loopwright_compiler.codegen.math.floats import (
    FORMATS,
    LN2,
    bits_of,
    clamp,
    fma,
    polynomial,
    power_of_two,
    split,
    square_root,
)
from loopwright_compiler.ir.expr import Expr
from loopwright_runtime.dtypes import F32, F64

# Where each function has rounded to 1.
_SIGMOID_LIMIT: Final = {F32: 18, F64: 38}
_TANH_LIMIT: Final = {F32: 10, F64: 20}
_ERF_LIMIT: Final = {F32: 4, F64: 6}


def _nearest_multiple(x: Expr, step: float, offset: int) -> tuple[Expr, Expr]:
    """The integer n nearest to x / step: as a float, and as an integer with n + offset in its low bits."""
    rounder = FORMATS[x.dtype].rounder + offset
    shifted = fma(x, 1 / step, rounder)
    return shifted - rounder, bits_of(shifted)


def _exp_parts(x: Expr, offset: int, tail: Expr | None = None) -> tuple[Expr, Expr]:
    """m, and n + offset in the low bits of an integer, such that exp(x + tail) is m * 2^n."""
    n, exponent = _nearest_multiple(x, float(LN2), offset)
    high, low = split(LN2, x.dtype, 2)
    r = fma(n, -high, x)
    r = fma(n, -low, r) if tail is None else r + fma(n, -low, tail)
    return polynomial(r, (1, *EXP[x.dtype])), exponent


def exp(x: Expr, tail: Expr | None = None) -> Expr:
    """exp(x + tail), where `tail` holds the digits that `x` has no room for."""
    form = FORMATS[x.dtype]
    # 2^n is applied in two halves, so that the last product overflows or underflows as the true value does.
    # At the lower limit both halves are 0: masked logits cost no underflow, which is slow on many chips.
    x = clamp(x, float(-2 * form.bias * LN2), form.bias)
    mantissa, exponent = _exp_parts(x, 2 * form.bias, tail)
    half = exponent >> 1
    return mantissa * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def rough_exp2(x: Expr) -> Expr:
    """2^x in f64, with only the range and the digits that it takes to round to f32."""
    x = clamp(x, -256, 256)
    n, exponent = _nearest_multiple(x, 1, FORMATS[F64].bias)
    return polynomial(x - n, (1, *ROUGH_EXP2[F64])) * power_of_two(exponent, F64)


def sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x)), scaled down above and below, so that the divisor is finite until the result is 0."""
    form, headroom = FORMATS[x.dtype], 64
    # LLVM would move a plain negation past the clamp, and then no longer see a `max` in it.
    negated = clamp(0 - x, -_SIGMOID_LIMIT[x.dtype], float((form.bias + 1 + headroom) * LN2))
    mantissa, exponent = _exp_parts(negated, form.bias - headroom)
    one = 2.0**-headroom
    return one / fma(mantissa, power_of_two(exponent, x.dtype), one)


def tanh(x: Expr, over: Callable[[Expr, Expr], Expr] = truediv) -> Expr:
    """The addition formula on x = n log(2) / 2 + r. The first part's tanh is (2^n - 1) / (2^n + 1)."""
    x = clamp(x, -_TANH_LIMIT[x.dtype], _TANH_LIMIT[x.dtype])
    step = float(LN2 / 2)
    n, exponent = _nearest_multiple(x, step, FORMATS[x.dtype].bias)
    r = fma(n, -step, x)  # One step is enough: tanh flattens faster than the error grows.
    small = r * polynomial(r * r, (1, *TANH[x.dtype]))
    scale = power_of_two(exponent, x.dtype)
    below, above = -(1 - scale), scale + 1  # Negated so that tanh(-0) is -0.
    return over(fma(above, small, below), fma(below, small, above))


def erf(x: Expr, over_root: Callable[[Expr, Expr], Expr] = lambda a, b: a / square_root(b)) -> Expr:
    """u / sqrt(1 + u^2), for an odd polynomial u. The form levels off at 1, and flattens the errors in u with it."""
    x = clamp(x, -_ERF_LIMIT[x.dtype], _ERF_LIMIT[x.dtype])
    u = fma(x, polynomial(x * x, ERF[x.dtype]), x)
    return over_root(u, fma(u, u, 1))
