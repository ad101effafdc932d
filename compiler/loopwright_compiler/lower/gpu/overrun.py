"""Lets a partial tile of registers run as a whole one, where all that it reads is on the chip.

The extra steps read elements that nobody filled, into registers that nobody stores. A block at the edge then runs
the same arithmetic as any other, with no guard and no second copy of the code.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import replace

from loopwright_compiler.ir.expr import Buffer, Const, Expr, Fold, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Block,
    For,
    If,
    Lanes,
    Let,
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
    allocations = _allocations(launch)

    def accumulates(written: Set[Buffer], read: Set[Buffer]) -> bool:
        wanted = dict.fromkeys(read, "shared") | dict.fromkeys(written, "register")
        return not written.isdisjoint(read) and all(allocations[b].scope == scope for b, scope in wanted.items())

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
        return _speculative(whole) if _is_harmless(whole, accumulates, allocations, facts) else statement

    return visit(launch, facts) if spare else launch


def overrun_fragments(launch: Stmt, fragments: Set[Buffer], facts: Facts) -> Stmt:
    """Drops the tests of a row or a column where a stage in a team's registers is computed from registers alone."""
    allocations = _allocations(launch)

    def computes(written: Set[Buffer], read: Set[Buffer]) -> bool:
        is_own = all(buffer in fragments or allocations[buffer].scope == "register" for buffer in read)
        return is_own and written <= fragments and written.isdisjoint(read)

    def visit(statement: Stmt, facts: Facts, lanes: frozenset[Var]) -> Stmt:
        if isinstance(statement, Let) and statement.value.variables == {THREAD_INDICES[0]}:
            lanes |= {statement.variable}
        statement = map_inside(statement, facts, lambda child, inner: visit(child, inner, lanes))
        match statement:
            case If(condition, then, Block(())) if condition.variables & lanes and not condition.from_data:
                whole = then
            case For(kind="unrolled", reduces=False, most_steps=int(steps)) if not isinstance(statement.stop, Const):
                whole = replace(statement, stop=Const(steps))
            case _:
                return statement
        return _speculative(whole) if _is_harmless(whole, computes, allocations, facts) else statement

    return visit(launch, facts, frozenset()) if fragments else launch


def _allocations(launch: Stmt) -> dict[Buffer, Allocate]:
    return {part.buffer: part for part in statements(launch) if isinstance(part, Allocate)}


def _is_harmless(
    statement: Stmt,
    is_allowed: Callable[[Set[Buffer], Set[Buffer]], bool],
    allocations: Mapping[Buffer, Allocate],
    facts: Facts,
) -> bool:
    """Whether it stays within the bounds of the launch's own buffers, and may write and read those that it does."""
    if isinstance(statement, For | Lanes | If | Let | Block):
        inner, parts = facts_inside(statement, facts), children(statement)
        return not buffers_read(statement) and all(_is_harmless(p, is_allowed, allocations, inner) for p in parts)
    if not isinstance(statement, Store):
        return False
    read, written = buffers_read(statement), {write.buffer for write in statement.writes}
    if not allocations.keys() >= read | written or not is_allowed(written, read):
        return False

    def is_inside(node: Expr) -> bool:
        if not isinstance(node, Load):
            return not isinstance(node, Fold)
        pairs = zip(node.children, allocations[node.buffer].shape, strict=True)
        return all(not index.buffers and proves(facts, (index >= 0) & (index < extent)) for index, extent in pairs)

    targets = [Load(write.buffer, write.indices) for write in statement.writes]
    return all(map(is_inside, nodes([*targets, *expressions(statement)])))


def _speculative(statement: Stmt) -> Stmt:
    if isinstance(statement, Store):
        return replace(statement, is_speculative=True)
    return map_children(statement, _speculative)
