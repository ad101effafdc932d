"""Gives a loop's steady state its own copy of the body, in which tiles are whole and no read is near a border.

Wishes only choose where to branch: every copy is the same code, simplified with what its branch knows, so a poor wish
cannot make a wrong program.

Where a block's threads meet, a copy for some would part them from the others. There each *stretch* between two meetings
is copied by itself, so that the barriers stay outside every branch.
"""

from dataclasses import replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import TRUE, Buffer, Expr
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval, solve
from loopwright_compiler.ir.matrix import Product
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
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
    buffers_written,
    children,
    expressions,
    free_variables,
    map_children,
    statements,
    when,
)
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.lower.gpu.barriers import holds_meeting, shared_buffers
from loopwright_compiler.lower.tidy import facts_inside, map_inside, tidy
from loopwright_compiler.lower.wishes import (
    agreeable,
    is_short_reduction,
    is_thread,
    most_steps,
    tests_border,
    throughout,
    whole_tiles,
    wishes_of,
)

_LIGHT_VECTOR: Final = 24
_ALLOWANCE: Final = 9000
"""Roughly the number of operations that one loop's copies may come to. Each border gets a third of its parent's."""


def partition(root: Stmt, facts: Facts) -> Stmt:
    return _partition(root, facts, _ALLOWANCE)


def _partition(statement: Stmt, facts: Facts, allowance: int) -> Stmt:
    if isinstance(statement, Lanes):
        return statement
    if isinstance(statement, Launch):
        shared = shared_buffers(statement)
        if _threads_meet(statement, shared):
            totals = frozenset([part.total.buffer for part in statements(statement) if isinstance(part, Product)])
            return _whole_vectors(_stretches(statement, facts, shared, totals, ()), facts)
        return _whole_vectors(_inside(statement, facts, allowance), facts)
    if isinstance(statement, Let) or (isinstance(statement, For) and statement.kind != "unrolled"):
        inner = facts_inside(statement, facts)
        if (tests := _tests(statement, inner)) and 2 * weight(statement.body, inner) <= allowance:
            return replace(statement, body=_branches(statement.body, tests, inner, allowance))
    return _inside(statement, facts, allowance)


def _inside(statement: Stmt, facts: Facts, allowance: int) -> Stmt:
    return map_inside(statement, facts, lambda child, inner: _partition(child, inner, allowance))


def _threads_meet(root: Stmt, shared: frozenset[Buffer]) -> bool:
    return holds_meeting(root, shared) or any(isinstance(inner, AllReduce | Product) for inner in statements(root))


def _stretches(
    statement: Stmt, facts: Facts, shared: frozenset[Buffer], totals: frozenset[Buffer], threads: tuple[Let, ...]
) -> Stmt:
    """All the `threads` take the same copy, since a warp whose threads disagree runs both."""
    if isinstance(statement, Block | If | Produce) or _threads_meet(statement, shared):
        threads += (statement,) if isinstance(statement, Let) and is_thread(statement) else ()
        return map_inside(statement, facts, lambda child, inner: _stretches(child, inner, shared, totals, threads))
    if any(totals.intersection(buffers_written(part)) for part in statements(statement)):
        return statement  # Around a branch, the tensor cores' totals would be moved from register to register.
    wishes = wishes_of(statement, facts, None, in_stretch=True)
    for thread in threads:
        wishes = throughout(wishes, thread.variable, Interval.of_extent(thread.stop), facts)
    test = build.all_of(agreeable([wish.condition for wish in wishes], facts))
    # A border's tests cost a GPU little, so they are worth a copy only if that is rid of them all.
    if not all(wish.fills_tile for wish in wishes) and tests_border(tidy(statement, facts.assume(test))):
        test = whole_tiles(wishes, facts)
    is_copied = test is not TRUE and 2 * weight(statement, facts) <= _ALLOWANCE
    return _branches(statement, [test], facts, _ALLOWANCE) if is_copied else _partition(statement, facts, _ALLOWANCE)


def _whole_vectors(statement: Stmt, facts: Facts) -> Stmt:
    """A GPU has no masked loads, so even at a border each vector that is whole gets a copy of its own."""
    if not isinstance(statement, Lanes):
        return map_inside(statement, facts, _whole_vectors)
    test = whole_tiles(wishes_of(statement, facts, None), facts)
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
    only_tiles = isinstance(host, For) and is_short_reduction(host, facts)
    wishes = [w.condition for w in wishes_of(host.body, facts, variable) if w.fills_tile or not only_tiles]
    if isinstance(host, Let) and is_thread(host):
        # These would part the threads of every block.
        wishes = [wish for wish in wishes if wish.variables != {variable}]
    tests: list[Expr] = []
    for side in (0, 1):
        kept = agreeable([wish for wish in wishes if solve(wish, variable)[side] is not None], facts, tests)
        tests += [build.all_of(kept)] if kept else []
    return tests


def weight(statement: Stmt, facts: Facts) -> int:
    """Roughly the number of operations that the statement comes to, once unrolled."""
    inner = facts_inside(statement, facts)
    inside = sum(weight(child, inner) for child in children(statement))
    if isinstance(statement, For) and statement.kind == "unrolled":
        return inside * most_steps(statement, facts)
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
