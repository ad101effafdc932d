"""The layout of f32 and f64, and the steps that the functions share."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr
from loopwright_runtime.dtypes import F32, F64, I32, I64, DType

LN2: Final = Fraction("0.6931471805599453094172321214581765680755")
PI: Final = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")


@dataclass(frozen=True, slots=True)
class Format:
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a value to an integer, which is then in the low bits of the sum."""
        return 1.5 * (1 << self.fraction_bits)


FORMATS: Final = {F32: Format(I32, 23, 127), F64: Format(I64, 52, 1023)}


def split(value: Fraction, dtype: DType, count: int) -> list[float]:
    """Numbers of `dtype` that add up to `value` ever more closely."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(build.constant(float(value), dtype).value)
        value -= Fraction(parts[-1])
    return parts


def bits_of(x: Expr) -> Expr:
    return build.bitcast(x, FORMATS[x.dtype].integer)


def sign_bit(x: Expr) -> Expr:
    return bits_of(x) & FORMATS[x.dtype].integer.lowest


def flip_sign(x: Expr, sign: Expr) -> Expr:
    """`x`, negated where the integer `sign` has its top bit set. It must have no other."""
    return build.bitcast(bits_of(x) ^ sign, x.dtype)


def power_of_two(biased: Expr, dtype: DType) -> Expr:
    """The float whose exponent field is the low bits of `biased`: 0 if they are all clear, infinity if all set."""
    return build.bitcast(biased << FORMATS[dtype].fraction_bits, dtype)


def fma(a: Expr | float, b: Expr | float, c: Expr | float) -> Expr:
    return build.apply("fma", a, b, c)


def absolute(x: Expr) -> Expr:
    return build.apply("abs", x)


def nearest(x: Expr) -> Expr:
    return build.apply("round", x)


def square_root(x: Expr) -> Expr:
    return build.apply("sqrt", x)


def equal(a: Expr, b: Expr | float) -> Expr:
    return build.apply("eq", a, b)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return build.apply("min", build.apply("max", x, low), high)


def where(condition: Expr, then: Expr | float, otherwise: Expr) -> Expr:
    return build.select(condition, then if isinstance(then, Expr) else build.constant(then, otherwise.dtype), otherwise)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule, which takes the fewest instructions. The lowest power comes first."""
    result: Expr = build.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result
