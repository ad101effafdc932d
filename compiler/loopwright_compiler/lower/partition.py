"""Gives a loop's steady state its own copy of the body, in which tiles are whole and no read is near a border.

A *wish* is an inequality that would make a body simpler. It moves out through vector lanes, unrolled loops and short
reduction loops, by holding for all their steps, to the first loop that decides it. Wishes only choose where to branch:
every copy is the same code, simplified with what its branch knows, so a poor wish cannot make a wrong program.

Where a block's threads meet, a copy for some would part them from the others. There each *stretch* between two meetings
is copied by itself, so that the barriers stay outside every branch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Buffer, Const, Expr, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval, solve
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    THREAD_INDICES,
    AllReduce,
    Block,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Produce,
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
from loopwright_compiler.lower.barriers import holds_meeting, shared_buffers
from loopwright_compiler.lower.tidy import facts_inside, map_inside, tidy

_SHORT_REDUCTION: Final = 7
_SHORT_IN_STRETCH: Final = 64
_LIGHT_VECTOR: Final = 24
_ALLOWANCE: Final = 9000
"""Roughly the number of operations that one loop's copies may come to. Each border gets a third of its parent's."""


@dataclass(frozen=True, slots=True)
class _Wish:
    condition: Expr
    fills_tile: bool


def partition(root: Stmt, facts: Facts) -> Stmt:
    return _partition(root, facts, _ALLOWANCE)


def _partition(statement: Stmt, facts: Facts, allowance: int) -> Stmt:
    if isinstance(statement, Lanes):
        return statement
    if isinstance(statement, Launch):
        shared = shared_buffers(statement)
        if _threads_meet(statement, shared):
            return _whole_vectors(_stretches(statement, facts, shared), facts)
        return _whole_vectors(_inside(statement, facts, allowance), facts)
    if isinstance(statement, Let) or (isinstance(statement, For) and statement.kind != "unrolled"):
        inner = facts_inside(statement, facts)
        if (tests := _tests(statement, inner)) and 2 * weight(statement.body, inner) <= allowance:
            return replace(statement, body=_branches(statement.body, tests, inner, allowance))
    return _inside(statement, facts, allowance)


def _inside(statement: Stmt, facts: Facts, allowance: int) -> Stmt:
    return map_inside(statement, facts, lambda child, inner: _partition(child, inner, allowance))


def _threads_meet(root: Stmt, shared: frozenset[Buffer]) -> bool:
    return holds_meeting(root, shared) or any(isinstance(inner, AllReduce) for inner in statements(root))


def _stretches(statement: Stmt, facts: Facts, shared: frozenset[Buffer]) -> Stmt:
    if isinstance(statement, Block | If | Produce) or _threads_meet(statement, shared):
        return map_inside(statement, facts, lambda child, inner: _stretches(child, inner, shared))
    wishes = _wishes(statement, facts, None, in_stretch=True)
    test = build.all_of(_agreeable([wish.condition for wish in wishes], facts))
    # A border's tests cost a GPU little, so they are worth a copy only if that is rid of them all.
    if not all(wish.fills_tile for wish in wishes) and _tests_border(tidy(statement, facts.assume(test))):
        test = _whole_tiles(wishes, facts)
    is_copied = test is not TRUE and 2 * weight(statement, facts) <= _ALLOWANCE
    return _branches(statement, [test], facts, _ALLOWANCE) if is_copied else _partition(statement, facts, _ALLOWANCE)


def _tests_border(root: Stmt) -> bool:
    exprs = tuple([expr for store in statements(root) if isinstance(store, Store) for expr in expressions(store)])
    return bool(_split(_border_conditions(exprs, None), fills_tile=False))


def _whole_tiles(wishes: list[_Wish], facts: Facts) -> Expr:
    return build.all_of(_agreeable([wish.condition for wish in wishes if wish.fills_tile], facts))


def _whole_vectors(statement: Stmt, facts: Facts) -> Stmt:
    """A GPU has no masked loads, so even at a border each vector that is whole gets a copy of its own."""
    if not isinstance(statement, Lanes):
        return map_inside(statement, facts, _whole_vectors)
    test = _whole_tiles(_wishes(statement, facts, None), facts)
    if test is TRUE or weight(statement, facts) > _LIGHT_VECTOR:
        return statement
    return when(test, tidy(statement, facts.assume(test)), tidy(statement, facts.assume(~test)))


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
        kept = _agreeable([wish for wish in wishes if solve(wish, variable)[side] is not None], facts, tests)
        tests += [build.all_of(kept)] if kept else []
    return tests


def _agreeable(wishes: list[Expr], facts: Facts, granted: Sequence[Expr] = ()) -> list[Expr]:
    """Each wish is tried against those kept so far, so that the steady state never comes out empty."""
    kept: list[Expr] = []
    for wish in dict.fromkeys(wishes):
        if not isinstance(simplify(wish, facts.assume(*granted, *kept)), Const):
            kept = [*[old for old in kept if simplify(old, facts.assume(wish)) is not TRUE], wish]
    return kept


def _is_short_reduction(loop: For, facts: Facts) -> bool:
    return loop.reduces and facts.upper(loop.stop) - facts.lower(loop.start) <= _SHORT_REDUCTION


def _wishes(statement: Stmt, facts: Facts, innermost: Var | None, *, in_stretch: bool = False) -> list[_Wish]:
    """In a stretch, wishes move out through all short loops too, and through the threads that share its work."""
    inner = facts_inside(statement, facts)
    innermost = statement.variable if isinstance(statement, For | Lanes) else innermost
    wishes = [wish for child in children(statement) for wish in _wishes(child, inner, innermost, in_stretch=in_stretch)]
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
        case For(variable, start, stop) if in_stretch and start is ZERO and facts.upper(stop) <= _SHORT_IN_STRETCH:
            longest = int(facts.upper(stop))
            whole = _throughout(wishes, variable, Interval.of_extent(Const(longest)), facts)
            return whole + _split([stop >= longest], fills_tile=True)
        case Let(variable, value, stop) if in_stretch and not value.variables.isdisjoint(THREAD_INDICES):
            return _throughout(wishes, variable, Interval.of_extent(stop), facts)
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
