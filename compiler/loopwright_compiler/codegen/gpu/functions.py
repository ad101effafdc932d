"""Shorter forms of some math functions in `f32`, built on a GPU's approximate instructions.

They keep the accuracy and the special values of those in `codegen.math`, but not their bits. The instructions are
within 2 ulp, and take subnormal numbers for 0.

    saturate(x)          x clamped to [0, 1], or 0 for NaN
    rough_exp2(x), rough_reciprocal(x), rough_rsqrt(x)
"""

from typing import Final

from loopwright_compiler.codegen.math import exponential
from loopwright_compiler.codegen.math.floats import FORMATS, LN2, absolute, bits_of, fma, power_of_two, split, where
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr, Var
from loopwright_runtime.dtypes import F32

INTRINSICS: Final = {
    "saturate": "nvvm.saturate.f",
    "rough_exp2": "nvvm.ex2.approx.ftz.f32",
    "rough_reciprocal": "nvvm.rcp.approx.ftz.f",
    "rough_rsqrt": "nvvm.rsqrt.approx.ftz.f",
}

_MODEST: Final = 2.0**40


def _exp(x: Expr) -> Expr:
    """2^n * 2^f. Only n is clamped, to the normal range, so f is what carries the result on to 0, infinity or NaN."""
    form, (high, low) = FORMATS[F32], split(1 / LN2, F32, 2)
    span = 2 * (form.bias - 1)
    biased = fma(build.apply("saturate", fma(x, high / span, 0.5)), span, form.rounder + 1)
    fraction = fma(x, low, fma(x, high, form.rounder + form.bias - biased))
    return build.apply("rough_exp2", fraction) * power_of_two(bits_of(biased), F32)


def _refined(dividend: Expr, divisor: Expr, reciprocal: Expr) -> Expr:
    """The quotient by a positive number of modest size. A full division would branch, for the sake of all others."""
    rough = dividend * reciprocal
    return fma(-fma(rough, divisor, -dividend), reciprocal, rough)


def _over(dividend: Expr, divisor: Expr) -> Expr:
    return _refined(dividend, divisor, build.apply("rough_reciprocal", divisor))


def _over_root(dividend: Expr, square: Expr) -> Expr:
    reciprocal = build.apply("rough_rsqrt", square)
    rough = square * reciprocal
    return _refined(dividend, fma(fma(-rough, rough, square), 0.5 * reciprocal, rough), reciprocal)


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Of any two numbers, correctly rounded wherever `f16` has a finite value near it that is not 0.

    These are the steps of the hardware's own division, which branches if something may leave the normal range.
    Scaled to a divisor between 2^-69 and 2^88, nothing does for these quotients. A row's divisions share most steps.
    """
    size, one = absolute(divisor), build.constant(1, F32)
    scale = where(size < 1 / _MODEST, _MODEST**2, where(size > _MODEST, 1 / _MODEST, one))
    dividend, divisor = dividend * scale, divisor * scale
    reciprocal = build.apply("rough_reciprocal", divisor)
    refined = _refined(dividend, divisor, fma(reciprocal, fma(-divisor, reciprocal, one), reciprocal))
    # Refining would lose the sign of a zero, and make NaN of an infinity.
    return where(absolute(refined) > 0, refined, dividend * reciprocal)


ARGUMENT: Final = Var(0, "operand", F32)
DEFINITIONS: Final = {
    "exp": _exp(ARGUMENT),
    "tanh": exponential.tanh(ARGUMENT, _over),
    "erf": exponential.erf(ARGUMENT, _over_root),
}
