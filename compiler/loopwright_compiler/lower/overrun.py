"""Lets a partial tile of accumulators run as a whole one, where all that it reads is in shared memory.

The extra steps read elements that nobody filled, into accumulators that nobody stores. A block at the edge then runs
the same arithmetic as any other, with no guard and no second copy of the code.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

from loopwright_compiler.ir.expr import Buffer, Const, Expr, Fold, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.stmt import (
    Allocate,
    Block,
    For,
    If,
    Lanes,
    Stmt,
    Store,
    buffers_read,
    children,
    expressions,
    map_children,
    statements,
)
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.lower.tidy import facts_inside, map_inside


def overrun_tiles(launch: Stmt, spare: Set[Var], facts: Facts) -> Stmt:
    """In the loops over `spare`, which start at 0, any step that is left out has accumulators that are never used."""
    allocations = {part.buffer: part for part in statements(launch) if isinstance(part, Allocate)}

    def visit(statement: Stmt, facts: Facts) -> Stmt:
        statement = map_inside(statement, facts, visit)
        if not isinstance(statement, For | Lanes) or statement.variable not in spare:
            return statement
        if all(isinstance(limit, Const) for limit in expressions(statement)):
            return statement
        whole = (
            replace(statement, stop=Const(statement.most_steps))
            if isinstance(statement, For)
            else replace(statement, count=Const(statement.width))
        )
        return _speculative(whole) if _is_harmless(whole, allocations, facts) else statement

    return visit(launch, facts) if spare else launch


def _is_harmless(statement: Stmt, allocations: Mapping[Buffer, Allocate], facts: Facts) -> bool:
    """Whether it only updates accumulators, from within the bounds of shared memory."""
    if isinstance(statement, For | Lanes | If | Block):
        inner = facts_inside(statement, facts)
        return not buffers_read(statement) and all(_is_harmless(c, allocations, inner) for c in children(statement))
    if not isinstance(statement, Store):
        return False
    read, own = buffers_read(statement), {write.buffer for write in statement.writes}
    scopes = {buffer: allocations[buffer].scope if buffer in allocations else "global" for buffer in read | own}
    if own.isdisjoint(read) or any(scope != ("register" if b in own else "shared") for b, scope in scopes.items()):
        return False

    def is_inside(node: Expr) -> bool:
        if not isinstance(node, Load):
            return not isinstance(node, Fold)
        pairs = zip(node.children, allocations[node.buffer].shape, strict=True)
        return all(not index.buffers and proves(facts, (index >= 0) & (index < extent)) for index, extent in pairs)

    return all(map(is_inside, nodes(expressions(statement))))


def _speculative(statement: Stmt) -> Stmt:
    if isinstance(statement, Store):
        return replace(statement, is_speculative=True)
    return map_children(statement, _speculative)
