"""Math functions and conversions as branch-free expressions, so that they vectorize anywhere and need no libm.

The expressions must be emitted as written: they count on each rounding, and on there being no others.
"""

from collections.abc import Callable
from typing import Final

from loopwright_compiler.codegen.math.conversion import convert
from loopwright_compiler.codegen.math.division import floor_divide
from loopwright_compiler.codegen.math.exponential import erf, exp, sigmoid, tanh
from loopwright_compiler.codegen.math.extremes import maximum, minimum
from loopwright_compiler.codegen.math.logarithm import log, log1p
from loopwright_compiler.codegen.math.power import power, rsqrt
from loopwright_compiler.codegen.math.trigonometry import cos, sin
from loopwright_compiler.ir.expr import Expr

__all__ = ["convert", "expand"]

_FUNCTIONS: Final[dict[str, Callable[..., Expr]]] = {
    "cos": cos,
    "erf": erf,
    "exp": exp,
    "floordiv": lambda dividend, divisor: floor_divide(dividend, divisor)[0],
    "log": log,
    "log1p": log1p,
    "maximum": maximum,
    "minimum": minimum,
    "mod": lambda dividend, divisor: floor_divide(dividend, divisor)[1],
    "pow": power,
    "rsqrt": rsqrt,
    "sigmoid": sigmoid,
    "sin": sin,
    "tanh": tanh,
}


def expand(name: str, operands: tuple[Expr, ...]) -> Expr | None:
    """The operation `name` in terms of those that machines have, or None if it is one of them."""
    function = _FUNCTIONS.get(name)
    return function(*operands) if function and (operands[0].dtype.is_float or name == "pow") else None
