"""Gives a loop's steady state its own copy of the body, in which tiles are whole and no read is near a border.

A *wish* is an inequality that would make a body simpler. It moves out through vector lanes, unrolled loops and short
reduction loops, by holding for all their steps, to the first loop that decides it. Wishes only choose where to branch:
every copy is the same code, simplified with what its branch knows, so a poor wish cannot make a wrong program.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import FALSE, TRUE, Const, Expr, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval, solve
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    Allocate,
    AllReduce,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Stmt,
    Store,
    block,
    children,
    expressions,
    free_variables,
    is_nothing,
    map_children,
    statements,
    when,
)
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.lower.tidy import facts_inside, tidy

_SHORT_REDUCTION: Final = 7
_ALLOWANCE: Final = 9000
"""Roughly the number of operations that one loop's copies may come to. Each border gets a third of its parent's."""


@dataclass(frozen=True, slots=True)
class _Wish:
    condition: Expr
    fills_tile: bool


def partition(root: Stmt, facts: Facts) -> Stmt:
    return _partition(root, facts, _ALLOWANCE)


def _partition(statement: Stmt, facts: Facts, allowance: int) -> Stmt:
    if isinstance(statement, Lanes | Launch):
        # In a launch, a copy for some threads would part them from the others.
        return (
            statement
            if isinstance(statement, Lanes) or _threads_meet(statement)
            else _inside(statement, facts, allowance)
        )
    if isinstance(statement, If):
        then = _partition(statement.then, facts.assume(statement.condition), allowance)
        return when(
            statement.condition, then, _partition(statement.otherwise, facts.assume(~statement.condition), allowance)
        )
    if isinstance(statement, Let) or (isinstance(statement, For) and statement.kind != "unrolled"):
        inner = facts_inside(statement, facts)
        if (tests := _tests(statement, inner)) and 2 * weight(statement.body, inner) <= allowance:
            return replace(statement, body=_branches(statement.body, tests, inner, allowance))
    return _inside(statement, facts, allowance)


def _inside(statement: Stmt, facts: Facts, allowance: int) -> Stmt:
    inner = facts_inside(statement, facts)
    return map_children(statement, lambda child: _partition(child, inner, allowance))


def _threads_meet(launch: Launch) -> bool:
    return any(
        isinstance(s, AllReduce) or (isinstance(s, Allocate) and s.scope == "shared") for s in statements(launch)
    )


def _branches(body: Stmt, tests: list[Expr], facts: Facts, allowance: int) -> Stmt:
    if not tests:
        return _partition(tidy(body, facts), facts, allowance)
    border = facts.assume(~tests[0])
    steady = _branches(body, tests[1:], facts.assume(tests[0]), allowance)
    return when(tests[0], steady, _partition(tidy(body, border), border, allowance // 3))


def _tests(host: For | Let, facts: Facts) -> list[Expr]:
    """The condition that the steady state has begun, and the one that it has not ended, as far as they are needed."""
    variable = host.variable
    only_tiles = isinstance(host, For) and _is_short_reduction(host, facts)
    wishes = [w.condition for w in _wishes(host.body, facts, variable) if w.fills_tile or not only_tiles]
    tests: list[Expr] = []
    for side in (0, 1):
        kept: list[Expr] = []
        # Each wish is tried against those kept so far, so that the steady state never comes out empty.
        for wish in [wish for wish in dict.fromkeys(wishes) if solve(wish, variable)[side] is not None]:
            if not isinstance(simplify(wish, facts.assume(*tests, *kept)), Const):
                kept = [*[old for old in kept if simplify(old, facts.assume(wish)) is not TRUE], wish]
        tests += [build.all_of(kept)] if kept else []
    return tests


def _is_short_reduction(loop: For, facts: Facts) -> bool:
    return loop.reduces and facts.upper(loop.stop) - facts.lower(loop.start) <= _SHORT_REDUCTION


def _wishes(statement: Stmt, facts: Facts, innermost: Var) -> list[_Wish]:
    inner = facts_inside(statement, facts)
    innermost = statement.variable if isinstance(statement, For | Lanes) else innermost
    wishes = [wish for child in children(statement) for wish in _wishes(child, inner, innermost)]
    match statement:
        case Store():
            in_scope = frozenset[Var]().union(*[expr.variables for expr in expressions(statement)])
            conditions = _border_conditions(expressions(statement), innermost)
            return [wish for wish in _split(conditions, fills_tile=False) if wish.condition.variables <= in_scope]
        case If(condition, _, otherwise) if is_nothing(otherwise):
            return wishes + _split([condition], fills_tile=True)
        case Lanes(variable, _, stop) | For(variable, _, stop, _, "unrolled"):
            longest = _most_steps(statement, facts)
            span = Interval.of_extent(Const(longest))
            return _throughout(wishes, variable, span, facts) + _split([stop >= longest], fills_tile=True)
        case For(variable, start, stop) if _is_short_reduction(statement, facts):
            return _throughout(wishes, variable, Interval(start, stop - 1), facts)
        case For(variable) | Let(variable):
            return [wish for wish in wishes if variable not in wish.condition.variables]
    return wishes


def _most_steps(loop: For | Lanes, facts: Facts) -> int:
    stop, limit = (loop.stop, loop.most_steps) if isinstance(loop, For) else (loop.count, loop.width)
    return int(max(min(facts.upper(stop), limit), 0))


def _split(conditions: Iterator[Expr] | list[Expr], *, fills_tile: bool) -> list[_Wish]:
    parts = [part for condition in conditions for part in build.conjuncts(condition)]
    return [_Wish(part, fills_tile) for part in parts if build.is_op(part, "nonneg") and not part.from_data]


def _throughout(wishes: list[_Wish], variable: Var, span: Interval, facts: Facts) -> list[_Wish]:
    steps = Iterations({variable: span}, facts)
    kept: list[_Wish] = []
    for wish in dict.fromkeys(wishes):
        if variable not in wish.condition.variables:
            kept.append(wish)
        elif (worst := steps.highest(-wish.condition.children[0])) is not None:
            kept += _split([worst <= 0], fills_tile=wish.fills_tile)
    return kept


def _border_conditions(exprs: tuple[Expr, ...], innermost: Var) -> Iterator[Expr]:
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


def weight(statement: Stmt, facts: Facts) -> int:
    """Roughly the number of operations that the statement comes to, once unrolled."""
    inner = facts_inside(statement, facts)
    inside = sum(weight(child, inner) for child in children(statement))
    if isinstance(statement, For) and statement.kind == "unrolled":
        return inside * _most_steps(statement, facts)
    if isinstance(statement, Store):
        return 1 + sum(bool(node.children) and node.dtype is not INDEX for node in nodes(expressions(statement)))
    return inside + 1


def split_ranges(root: Stmt, facts: Facts) -> Stmt:
    """Turns a serial loop whose body branches on the loop's own variable into one loop for each branch."""
    if isinstance(root, For) and root.kind == "serial":
        if isinstance(root.body, If) and not root.body.condition.from_data:
            ends = [solve(part, root.variable) for part in build.conjuncts(root.body.condition)]
            for side in (0, 1):
                limits = [limit for end in ends if (limit := end[side]) is not None]
                if len(limits) == len(ends):
                    turn = build.minimum(*limits) + 1 if side else build.maximum(*limits)
                    early, late = (root.body.then, root.body.otherwise)[:: 1 if side else -1]
                    first = replace(root, stop=simplify(build.minimum(turn, root.stop), facts), body=early)
                    second = replace(root, start=simplify(build.maximum(turn, root.start), facts), body=late)
                    return block([split_ranges(loop, facts) for loop in (first, second)])
        if root.stop - root.start is build.index(1) and root.variable not in free_variables(root.body):
            return split_ranges(root.body, facts)
    return map_children(root, lambda child: split_ranges(child, facts))
