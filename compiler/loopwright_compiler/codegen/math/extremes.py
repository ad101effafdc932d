"""IEEE 754's `minimum` and `maximum`. Unlike a machine's own, they do not depend on the order of two zeros."""

from loopwright_compiler.codegen.math.floats import bits_of, equal, where
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr


def minimum(a: Expr, b: Expr) -> Expr:
    return where(equal(a, b), build.bitcast(bits_of(a) | bits_of(b), a.dtype), build.apply("min", a, b))


def maximum(a: Expr, b: Expr) -> Expr:
    return where(equal(a, b), build.bitcast(bits_of(a) & bits_of(b), a.dtype), build.apply("max", a, b))
