"""Rewrites that hold under the facts of one place."""

from math import gcd

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Op, Sum, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.walk import with_children
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import BOOL


def simplify(expr: Expr, facts: Facts) -> Expr:
    if not expr.variables and not expr.children:
        return expr
    result = facts.simplified.get(expr)
    if result is None:
        result = facts.simplified[expr] = _simplified(expr, facts)
    return result


def proves(facts: Facts, condition: Expr) -> bool:
    return simplify(condition, facts) is TRUE


def pinned(expr: Expr, facts: Facts) -> Expr:
    """The index `expr`, as a constant if the facts leave it one value."""
    highest = facts.upper(expr)
    return Const(highest) if isinstance(highest, int) and highest == facts.lower(expr) else expr


def _simplified(expr: Expr, facts: Facts) -> Expr:
    match expr:
        case Var():
            return pinned(expr, facts) if expr.dtype is INDEX else expr
        case Op("select", (condition, then, otherwise)):
            return _select(simplify(condition, facts), then, otherwise, facts)
    result = with_children(expr, [simplify(child, facts) for child in expr.children])
    if not isinstance(expr, Op) or (expr.dtype is not INDEX and expr.dtype is not BOOL):
        return result
    if isinstance(result, Sum):
        # A constructor took the operation apart, and what is left of it has not been looked at.
        return simplify(result, facts)
    return _operation(result, facts) if isinstance(result, Op) else result


def _select(condition: Expr, then: Expr, otherwise: Expr, facts: Facts) -> Expr:
    if isinstance(condition, Const):
        return simplify(then if condition.value else otherwise, facts)
    # Each new set of facts starts its work afresh, so only shallow branches get their own.
    if condition.from_data or max(then.depth, otherwise.depth) > 8:
        return build.select(condition, simplify(then, facts), simplify(otherwise, facts))
    branches = [
        branch if isinstance(branch, Const) else simplify(branch, facts.assume(taken))
        for branch, taken in ((then, condition), (otherwise, build.negate(condition)))
    ]
    return build.select(condition, *branches)


def _operation(expr: Op, facts: Facts) -> Expr:
    if expr.children[0].dtype is not INDEX:
        return expr
    match expr:
        case Op("nonneg", (operand,)):
            return TRUE if facts.lower(operand) >= 0 else FALSE if facts.upper(operand) < 0 else expr
        case Op("eq", (left, right)):
            lowest, highest = facts.lower(left - right), facts.upper(left - right)
            return FALSE if lowest > 0 or highest < 0 else TRUE if lowest == highest else expr
        case Op("min" | "max" as name, operands):
            return _extreme(name, operands, facts)
        case Op("floordiv" | "mod" as name, (dividend, divisor)):
            quotient = _quotient(dividend, divisor, facts)
            if quotient is not None:
                return quotient if name == "floordiv" else dividend - quotient * divisor
            if isinstance(divisor, Const) and (digits := _digits(dividend, divisor.value, facts)):
                high, base, low = digits
                coarse = simplify(build.apply(name, high, divisor.value // base), facts)
                return coarse if name == "floordiv" else coarse * base + low
    return expr


def _extreme(name: str, operands: tuple[Expr, ...], facts: Facts) -> Expr:
    kept = list(operands)
    # From the end, so that of two equal operands the simpler one stays.
    for operand in reversed(operands):
        others = [other for other in kept if other is not operand]
        if any(facts.at_most(*((other, operand) if name == "min" else (operand, other))) for other in others):
            kept = others
    return pinned(build.apply(name, *kept), facts)


def _digits(dividend: Expr, divisor: int, facts: Facts) -> tuple[Expr, int, Expr] | None:
    """`dividend` as `high * base + low`, where `base` divides `divisor` and `low` is in `range(base)`.

    This is what keeps a vector's lanes together in a fused loop: `(4 * t + lane) % 8` is `4 * (t % 2) + lane`.
    """
    bases = {gcd(coefficient, divisor) for _, coefficient in build.linear_parts(dividend)[0]} - {1, divisor}
    for base in sorted(bases, reverse=True):
        high, low = build.split_multiples(dividend, base)
        if facts.lower(low) >= 0 and facts.upper(low) < base:
            return high, base, low
    return None


def _quotient(dividend: Expr, divisor: Expr, facts: Facts) -> Expr | None:
    """`dividend // divisor` without a division, if the facts allow."""
    if isinstance(divisor, Const):
        lowest, highest = facts.lower(dividend), facts.upper(dividend)
        if isinstance(lowest, int) and isinstance(highest, int) and lowest // divisor.value == highest // divisor.value:
            return Const(lowest // divisor.value)
        return None
    terms = build.linear_parts(dividend)[0]
    multiples = [(other, c) for atom, c in terms if (other := build.cofactor(atom, divisor)) is not None]
    whole = build.linear(multiples) if multiples else ZERO
    for quotient in (whole, whole - 1) if multiples else (whole,):
        rest = dividend - quotient * divisor
        if facts.lower(rest) >= 0 and facts.at_most(rest + 1, divisor):
            return quotient
    return None
