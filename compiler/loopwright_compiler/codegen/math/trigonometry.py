"""sin and cos. An angle is reduced to a number of quarter turns and a remainder within about pi / 4."""

from loopwright_compiler.codegen.math.coefficients import COS, SIN
from loopwright_compiler.codegen.math.floats import (
    FORMATS,
    PI,
    absolute,
    bits_of,
    clamp,
    equal,
    flip_sign,
    fma,
    nearest,
    polynomial,
    sign_bit,
    split,
    where,
)
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr
from loopwright_runtime.dtypes import F32, F64, I32


def sin(x: Expr) -> Expr:
    return flip_sign(_shifted_sin(absolute(x), 0), sign_bit(x))


def cos(x: Expr) -> Expr:
    return _shifted_sin(x, 1)


def _shifted_sin(x: Expr, shift: int) -> Expr:
    """The sine of x plus `shift` quarter turns."""
    quarters, r = _reduce_f32(x, shift) if x.dtype is F32 else _reduce_f64(x, shift)
    square = r * r
    sine = fma(r * square, polynomial(square, SIN[x.dtype]), r)
    cosine = polynomial(square, (1, *COS[x.dtype]))
    return flip_sign(where(equal(quarters & 1, 0), sine, cosine), (quarters & 2) << x.dtype.bits - 2)


def _reduce_f32(x: Expr, shift: int) -> tuple[Expr, Expr]:
    """Right for every f32: multiplies by 1 / (2 pi), 53 bits at a time, and drops whole turns as they appear.

    Each step finds the turns from a rounded product, then takes them from the exact one inside an fma.
    """
    x = build.cast(x, F64)
    first, second, third, fourth = split(1 / (2 * PI), F64, 4)
    turns = fma(x, first, -nearest(x * first))
    turns = fma(x, second, turns - nearest(fma(x, second, turns)))
    rounder = (FORMATS[F64].rounder + shift) / 4
    quarters = fma(x, third, turns) + rounder
    turns = fma(x, fourth, fma(x, third, turns - (quarters - rounder)))
    return build.cast(bits_of(quarters), I32), build.cast(turns * float(2 * PI), F32)


def _reduce_f64(x: Expr, shift: int) -> tuple[Expr, Expr]:
    """Right up to 2^50: subtracts a multiple of pi / 2, 53 bits at a time. Beyond, the remainder is only bounded."""
    rounder = FORMATS[F64].rounder + shift
    quarters = fma(x, float(2 / PI), rounder)
    for part in split(PI / 2, F64, 3):
        x = fma(quarters - rounder, -part, x)
    return bits_of(quarters), clamp(x, -1, 1)
