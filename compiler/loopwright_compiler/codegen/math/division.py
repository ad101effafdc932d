"""`//` and `%` on floats, which round down as in Python."""

from math import inf

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr
from loopwright_runtime.dtypes import F32, F64


def floor_divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder. Both are exact while the quotient is below 2**53."""
    if dividend.dtype is F32:
        quotient, remainder = floor_divide(build.cast(dividend, F64), build.cast(divisor, F64))
        return build.cast(quotient, F32), build.cast(remainder, F32)
    estimate = build.apply("floor", dividend / divisor)
    is_finite = build.apply("abs", estimate) < inf
    rest = build.select(build.apply("eq", estimate, 0), dividend, build.apply("fma", -estimate, divisor, dividend))
    # The division may have rounded up to a whole number.
    is_over = is_finite & (((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0)))
    remainder = build.select(is_over, rest + divisor, rest)
    return build.select(is_over, estimate - 1, estimate), build.select(is_finite, remainder, estimate - estimate)
