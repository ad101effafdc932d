"""Constructors that keep expressions in normal form, using only what holds for all values.

Arithmetic on tensor values is left as written. What needs to know ranges is in `simplify`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import gcd
from typing import Final

import numpy as np

from loopwright_compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Op, Sum, Terms
from loopwright_compiler.language import effort
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import BOOL, I32, DType

_PREDICATES: Final = frozenset({"lt", "le", "eq", "isnan", "nonneg", "within"})
_LARGEST_EXPANSION: Final = 24


def constant(value: float, dtype: DType) -> Const:
    """`value` in `dtype`: rounded if that is a float type, wrapped if it is an integer type."""
    if dtype is INDEX and -(2**63) <= value < 2**63:
        return Const(int(value))
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(float(dtype.numpy.type(value)), dtype)
    if dtype is BOOL:
        return Const(bool(value), BOOL)
    return Const((int(value) - dtype.lowest) % (1 << dtype.bits) + dtype.lowest, dtype)


def index(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def apply(name: str, *arguments: Expr | float) -> Expr:
    """The operation `name`, any but a cast. Python numbers take the type of the other operands."""
    effort.check()
    typed = arguments[0] if isinstance(arguments[0], Expr) else arguments[1]
    assert isinstance(typed, Expr)
    dtype = typed.dtype
    operands = tuple([a if isinstance(a, Expr) else constant(a, dtype) for a in arguments])
    match name:
        case "select":
            return select(*operands)
        case "gt" | "ge":
            return apply("lt" if name == "gt" else "le", *operands[::-1])
        case "ne":
            return negate(apply("eq", *operands))
    rules = _INDEX_RULES if dtype is INDEX else _BOOL_RULES if dtype is BOOL else None
    if rules and name in rules:
        return rules[name](*operands)
    return Op(name, operands, BOOL if name in _PREDICATES else I32 if name == "dot" else dtype)


def cast(operand: Expr, dtype: DType) -> Expr:
    if operand.dtype is dtype:
        return operand
    if isinstance(operand, Const) and not operand.dtype.is_float and (not dtype.is_float or abs(operand.value) < 2**24):
        return constant(operand.value, dtype)
    if dtype is INDEX and operand.dtype is BOOL:
        return select(operand, ONE, ZERO)
    if dtype is BOOL and operand.dtype is INDEX:
        return apply("ne", operand, 0)
    return Op("cast", (operand,), dtype)


def bitcast(operand: Expr, dtype: DType) -> Expr:
    return Op("bitcast", (operand,), dtype)


def fault(number: int, dtype: DType) -> Expr:
    return Op("fault", (Const(number),), dtype)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    if then is otherwise and not condition.buffers:
        return then
    # A branch that reads nothing need not be lazy.
    if otherwise is FALSE and not then.buffers:
        return all_of((condition, then))
    if then is TRUE and not otherwise.buffers:
        return any_of((condition, otherwise))
    return Op("select", (condition, then, otherwise), then.dtype)


# Logic


def _connect(name: str, neutral: Const, operands: Iterable[Expr]) -> Expr:
    effort.check()
    parts: dict[Expr, None] = {}
    for operand in operands:
        if operand is not neutral:
            parts.update(dict.fromkeys(operand.children if is_op(operand, name) else (operand,)))
    deciding = FALSE if neutral is TRUE else TRUE
    if deciding in parts and not any(part.buffers for part in parts):
        return deciding
    return neutral if not parts else next(iter(parts)) if len(parts) == 1 else Op(name, tuple(parts), BOOL)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _connect("and", TRUE, conditions)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _connect("or", FALSE, conditions)


def in_turn(conditions: Iterable[Expr]) -> Expr:
    """All of the conditions, each evaluated only if those before it hold."""
    result: Expr = TRUE
    for condition in conditions:
        result = select(result, condition, FALSE)
    return result


def negate(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return FALSE if value else TRUE
        case Op("invert", (operand,)):
            return operand
        case Op("nonneg", (operand,)):
            return nonneg(-1 - operand)
        case Op("and", operands):
            return any_of([negate(operand) for operand in operands])
        case Op("or", operands):
            return all_of([negate(operand) for operand in operands])
        case Op("select", (first, then, otherwise)) if then is TRUE:
            return select(negate(first), negate(otherwise), FALSE)
    return Op("invert", (condition,), BOOL)


def clauses(condition: Expr) -> tuple[Expr, ...]:
    """The operands of an `and`, lazy or not, in an order in which they may be evaluated."""
    effort.check()
    match condition:
        case Op("and", operands):
            return tuple([part for operand in operands for part in clauses(operand)])
        case Op("select", (first, then, otherwise)) if otherwise is FALSE:
            return (*clauses(first), *clauses(then))
    return () if condition is TRUE else (condition,)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """Its clauses, with `min(a, b) >= 0` taken apart too."""
    parts: list[Expr] = []
    for clause in clauses(condition):
        is_inequality = is_op(clause, "nonneg") and not clause.from_data
        cases = operands_of_extreme(clause.children[0], "min") if is_inequality else None
        parts += [clause] if cases is None else conjuncts(all_of([nonneg(case) for case in cases]))
    return tuple(parts)


def is_op(expr: Expr, name: str) -> bool:
    return isinstance(expr, Op) and expr.name == name


# Index arithmetic


def linear_parts(expr: Expr) -> tuple[Terms, int]:
    if isinstance(expr, Sum):
        return expr.terms, expr.constant
    return ((), expr.value) if isinstance(expr, Const) else (((expr, 1),), 0)


def from_parts(terms: Terms, offset: int = 0) -> Expr:
    """The inverse of `linear_parts`."""
    if not terms:
        return Const(offset)
    return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 and not offset else Sum(terms, offset)


def sorted_terms(coefficients: dict[Expr, int]) -> Terms:
    return tuple(sorted([term for term in coefficients.items() if term[1]], key=lambda term: term[0].order))


def linear(scaled: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of any index expressions, each times its factor, plus `offset`."""
    effort.check()
    coefficients: dict[Expr, int] = {}
    for expr, factor in scaled:
        if type(expr) is Const:
            offset += factor * expr.value
        elif type(expr) is Sum:
            offset += factor * expr.constant
            for atom, coefficient in expr.terms:
                coefficients[atom] = coefficients.get(atom, 0) + factor * coefficient
        else:
            coefficients[expr] = coefficients.get(expr, 0) + factor
    for atom, coefficient in coefficients.items():
        # c * (a // c) + a % c is a: this undoes a fuse where rows are adjacent in memory.
        if type(atom) is Op and atom.name == "mod" and coefficient and isinstance(divisor := atom.children[1], Const):
            quotient = Op("floordiv", atom.children, INDEX)
            if coefficients.get(quotient) == coefficient * divisor.value:
                rest = [term for term in coefficients.items() if term[0] is not atom and term[0] is not quotient]
                return linear([*rest, (atom.children[0], coefficient)], offset)
    return from_parts(sorted_terms(coefficients), offset)


def coefficient_of(expr: Expr, atom: Expr) -> int:
    return next((coefficient for candidate, coefficient in linear_parts(expr)[0] if candidate is atom), 0)


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    for factor in factors:
        result = _multiply(result, factor)
    return result


def _multiply(left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const):
        return linear([(right, left.value)])
    if isinstance(right, Const):
        return linear([(left, right.value)])
    (left_terms, left_offset), (right_terms, right_offset) = linear_parts(left), linear_parts(right)
    if (len(left_terms) + 1) * (len(right_terms) + 1) > _LARGEST_EXPANSION:
        return _monomial(left, right)
    crossed = [(_monomial(a, b), m * n) for a, m in left_terms for b, n in right_terms]
    return linear([*crossed, (from_parts(left_terms), right_offset), (right, left_offset)])


def _monomial(left: Expr, right: Expr) -> Expr:
    factors = [factor for side in (left, right) for factor in (side.children if is_op(side, "mul") else (side,))]
    return Op("mul", tuple(sorted(factors, key=lambda factor: factor.order)), INDEX)


def cofactor(atom: Expr, factor: Expr) -> Expr | None:
    """The other factors of `atom`, if `factor` is one."""
    factors = list(atom.children) if is_op(atom, "mul") else [atom]
    if factor not in factors:
        return None
    factors.remove(factor)
    return product(factors)


def factors_in(expr: Expr) -> list[Expr]:
    """Its atoms, with each product taken apart."""
    return [part for atom, _ in linear_parts(expr)[0] for part in (atom.children if is_op(atom, "mul") else (atom,))]


def split_multiples(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that `expr` is `whole * divisor + rest`."""
    terms, offset = linear_parts(expr)
    whole = tuple([(atom, coefficient // divisor) for atom, coefficient in terms if coefficient % divisor == 0])
    rest = tuple([term for term in terms if term[1] % divisor])
    return from_parts(whole, offset // divisor), from_parts(rest, offset % divisor)


def _common_factor(expr: Expr, divisor: int = 0) -> int:
    return gcd(divisor, *[coefficient for _, coefficient in linear_parts(expr)[0]])


def _divide(dividend: Expr, divisor: Expr) -> Expr:
    if dividend is ZERO or divisor is ZERO:
        return ZERO
    if not isinstance(divisor, Const):
        return Op("floordiv", (dividend, divisor), INDEX)
    if divisor.value < 0:
        return _divide(-dividend, -divisor)
    whole, rest = split_multiples(dividend, divisor.value)
    if isinstance(rest, Const):
        return whole
    if (factor := _common_factor(rest, divisor.value)) > 1:
        return whole + _divide(split_multiples(rest, factor)[0], Const(divisor.value // factor))
    match linear_parts(rest):
        case (((Op("floordiv", (inner, Const(first))), 1),), offset):
            return whole + _divide(inner + int(offset * first), Const(first * divisor.value))
    return whole + Op("floordiv", (rest, divisor), INDEX)


def _remainder(dividend: Expr, divisor: Expr) -> Expr:
    if dividend is ZERO or divisor is ZERO:
        return ZERO
    if not isinstance(divisor, Const):
        return Op("mod", (dividend, divisor), INDEX)
    if divisor.value < 0:
        return -_remainder(-dividend, -divisor)
    rest = split_multiples(dividend, divisor.value)[1]
    if isinstance(rest, Const):
        return rest
    if (factor := _common_factor(rest, divisor.value)) > 1:
        whole, offset = split_multiples(rest, factor)
        return _remainder(whole, Const(divisor.value // factor)) * factor + offset
    return Op("mod", (rest, divisor), INDEX)


def ceil_divide(dividend: Expr, divisor: Expr | int) -> Expr:
    return (dividend + divisor - 1) // divisor


def operands_of_extreme(expr: Expr, name: str) -> list[Expr] | None:
    """Expressions whose `min` or `max` (as `name` says) is `expr`, if one of its terms makes it so."""
    for atom, coefficient in reversed(linear_parts(expr)[0]):
        if isinstance(atom, Op) and atom.name in ("min", "max") and (atom.name == name) == (coefficient > 0):
            return [linear([(expr, 1), (atom, -coefficient), (operand, coefficient)]) for operand in atom.children]
    return None


def _extreme(name: str, operands: Iterable[Expr | int]) -> Expr:
    pick = min if name == "min" else max
    offsets: dict[Terms, int] = {}
    for operand in map(index, operands):
        # Flattening one of several extremes would multiply their operands, or part it from a product of itself.
        nested = sum(is_op(factor, "min") or is_op(factor, "max") for factor in factors_in(operand))
        for case in (operands_of_extreme(operand, name) if nested == 1 else None) or (operand,):
            terms, offset = linear_parts(case)
            offsets[terms] = pick(offsets.get(terms, offset), offset)
    cases = sorted([from_parts(*parts) for parts in offsets.items()], key=lambda case: case.order)
    return cases[0] if len(cases) == 1 else Op(name, tuple(cases), INDEX)


def minimum(*operands: Expr | int) -> Expr:
    return _extreme("min", operands)


def maximum(*operands: Expr | int) -> Expr:
    return _extreme("max", operands)


def nonneg(expr: Expr) -> Expr:
    if isinstance(expr, Const):
        return TRUE if expr.value >= 0 else FALSE
    expr = split_multiples(expr, _common_factor(expr))[0]
    quotients = [term for term in linear_parts(expr)[0] if is_op(term[0], "floordiv")]
    match quotients:
        case [(Op(_, (dividend, Const(divisor))) as quotient, 1 | -1 as sign)] if not expr.from_data:
            rest = (expr - quotient * sign) * divisor
            return nonneg(rest + dividend if sign > 0 else rest + (divisor - 1) - dividend)
    return Op("nonneg", (expr,), BOOL)


def _equal(left: Expr, right: Expr) -> Expr:
    terms, offset = linear_parts(left - right)
    if not terms:
        return FALSE if offset else TRUE
    factor = _common_factor(left - right) * (1 if terms[-1][1] > 0 else -1)
    if offset % factor:
        return FALSE
    form = from_parts(tuple([(atom, coefficient // factor) for atom, coefficient in terms]))
    return Op("eq", (form, Const(-offset // factor)), BOOL)


def _within(position: Expr, extent: Expr) -> Expr:
    if isinstance(position, Const):
        return all_of((position >= 0, position < extent))
    return Op("within", (position, extent), BOOL)


def _bitwise(name: str, fold: Callable[[int, int], int]) -> Callable[[Expr, Expr], Expr]:
    def rule(left: Expr, right: Expr) -> Expr:
        if isinstance(left, Const):
            left, right = right, left
        if isinstance(left, Const) and isinstance(right, Const):
            return Const(fold(left.value, right.value))
        if (
            name == "and"
            and isinstance(right, Const)
            and 0 <= right.value < 2**62
            and not right.value & right.value + 1
        ):
            return _remainder(left, right + 1)
        if name == "and" and isinstance(right, Const) and 0 < right.value < 2**62 and not right.value & right.value - 1:
            return left // right % 2 * right
        return Op(name, (left, right), INDEX)

    return rule


def _shift(name: str) -> Callable[[Expr, Expr], Expr]:
    def rule(value: Expr, count: Expr) -> Expr:
        if isinstance(count, Const) and 0 <= count.value < 63:
            return (_multiply if name == "shl" else _divide)(value, Const(1 << count.value))
        return Op(name, (value, count), INDEX)

    return rule


def _power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and 0 <= exponent.value < (64 if isinstance(base, Const) else 9):
        return product([base] * exponent.value)
    return Op("pow", (base, exponent), INDEX)


_INDEX_RULES: Final[dict[str, Callable[..., Expr]]] = {
    "add": lambda a, b: linear([(a, 1), (b, 1)]),
    "sub": lambda a, b: linear([(a, 1), (b, -1)]),
    "neg": lambda a: linear([(a, -1)]),
    "invert": lambda a: linear([(a, -1)], -1),
    "mul": lambda *factors: product(factors),
    "floordiv": _divide,
    "mod": _remainder,
    "min": minimum,
    "max": maximum,
    "abs": lambda a: maximum(a, -a, 0),
    "pow": _power,
    "and": _bitwise("and", int.__and__),
    "or": _bitwise("or", int.__or__),
    "xor": _bitwise("xor", int.__xor__),
    "shl": _shift("shl"),
    "shr": _shift("shr"),
    "lt": lambda a, b: nonneg(linear([(b, 1), (a, -1)], -1)),
    "le": lambda a, b: nonneg(linear([(b, 1), (a, -1)])),
    "eq": _equal,
    "nonneg": nonneg,
    "within": _within,
}

_BOOL_RULES: Final[dict[str, Callable[..., Expr]]] = {
    "and": lambda *operands: all_of(operands),
    "or": lambda *operands: any_of(operands),
    "invert": negate,
}
