"""A *wish* is an inequality that would make a body simpler.

It moves out through vector lanes, unrolled loops and short reduction loops, by holding for all their steps, to the
first loop that decides it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    THREAD_INDICES,
    For,
    If,
    Lanes,
    Let,
    Stmt,
    Store,
    children,
    expressions,
    is_nothing,
    statements,
)
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.lower.tidy import facts_inside

_SHORT_REDUCTION: Final = 7
_SHORT_IN_STRETCH: Final = 64


@dataclass(frozen=True, slots=True)
class Wish:
    condition: Expr
    fills_tile: bool


def wishes_of(statement: Stmt, facts: Facts, innermost: Var | None, *, in_stretch: bool = False) -> list[Wish]:
    """In a stretch, wishes move out through all short loops too, and through the threads that share its work."""
    inner = facts_inside(statement, facts)
    innermost = statement.variable if isinstance(statement, For | Lanes) else innermost
    wishes = [
        wish for child in children(statement) for wish in wishes_of(child, inner, innermost, in_stretch=in_stretch)
    ]
    match statement:
        case Store():
            in_scope = frozenset[Var]().union(*[expr.variables for expr in expressions(statement)])
            conditions = _border_conditions(expressions(statement), innermost)
            return [wish for wish in _split(conditions, fills_tile=False) if wish.condition.variables <= in_scope]
        case If(condition, _, otherwise) if is_nothing(otherwise):
            return wishes + _split([condition], fills_tile=True)
        case Lanes(variable, _, stop) | For(variable, _, stop, _, "unrolled"):
            longest = most_steps(statement, facts)
            span = Interval.of_extent(Const(longest))
            return throughout(wishes, variable, span, facts) + _split([stop >= longest], fills_tile=True)
        case For(variable, start, stop) if in_stretch and start is ZERO and facts.upper(stop) <= _SHORT_IN_STRETCH:
            longest = int(facts.upper(stop))
            whole = throughout(wishes, variable, Interval.of_extent(Const(longest)), facts)
            return whole + _split([stop >= longest], fills_tile=True)
        case Let(variable, _, stop) if in_stretch and is_thread(statement):
            return throughout(wishes, variable, Interval.of_extent(stop), facts)
        case For(variable, start, stop) if is_short_reduction(statement, facts):
            return throughout(wishes, variable, Interval(start, stop - 1), facts)
        case For(variable) | Let(variable):
            return [wish for wish in wishes if variable not in wish.condition.variables]
    return wishes


def is_thread(name: Let) -> bool:
    return not name.value.variables.isdisjoint(THREAD_INDICES)


def is_short_reduction(loop: For, facts: Facts) -> bool:
    return loop.reduces and facts.upper(loop.stop) - facts.lower(loop.start) <= _SHORT_REDUCTION


def most_steps(loop: For | Lanes, facts: Facts) -> int:
    stop, limit = (loop.stop, loop.most_steps) if isinstance(loop, For) else (loop.count, loop.width)
    return int(max(min(facts.upper(stop), limit), 0))


def _split(conditions: Iterator[Expr] | list[Expr], *, fills_tile: bool) -> list[Wish]:
    parts = [part for condition in conditions for part in build.conjuncts(condition)]
    return [Wish(part, fills_tile) for part in parts if build.is_op(part, "nonneg") and not part.from_data]


def throughout(wishes: list[Wish], variable: Var, span: Interval, facts: Facts) -> list[Wish]:
    steps = Iterations({variable: span}, facts)
    kept: list[Wish] = []
    for wish in dict.fromkeys(wishes):
        if variable not in wish.condition.variables:
            kept.append(wish)
        elif (worst := steps.highest(-wish.condition.children[0])) is not None:
            kept += _split([worst <= 0], fills_tile=wish.fills_tile)
    return kept


def _border_conditions(exprs: tuple[Expr, ...], innermost: Var | None) -> Iterator[Expr]:
    for node in nodes(exprs):
        match node:
            case Op("select", (condition, then, otherwise)):
                yield (
                    condition
                    if then.depth >= otherwise.depth or otherwise is FALSE or node.dtype is INDEX
                    else ~condition
                )
            # A clamp that stays the same through the innermost loop costs nothing.
            case Op("min" | "max" as name, operands) if node.dtype is INDEX and innermost in node.variables:
                moving = [operand for operand in operands if innermost in operand.variables]
                for limit in operands if len(moving) == 1 else ():
                    yield moving[0] <= limit if name == "min" else moving[0] >= limit


def tests_border(root: Stmt) -> bool:
    exprs = tuple([expr for store in statements(root) if isinstance(store, Store) for expr in expressions(store)])
    return bool(_split(_border_conditions(exprs, None), fills_tile=False))


def agreeable(wishes: list[Expr], facts: Facts, granted: Sequence[Expr] = ()) -> list[Expr]:
    """Each wish is tried against those kept so far, so that the steady state never comes out empty."""
    kept: list[Expr] = []
    for wish in dict.fromkeys(wishes):
        if not isinstance(simplify(wish, facts.assume(*granted, *kept)), Const):
            kept = [*[old for old in kept if simplify(old, facts.assume(wish)) is not TRUE], wish]
    return kept


def whole_tiles(wishes: list[Wish], facts: Facts) -> Expr:
    return build.all_of(agreeable([wish.condition for wish in wishes if wish.fills_tile], facts))
