"""Interleaves virtual threads: their loop moves inward, to each statement that differs between them.

So a thread's virtual threads share its serial loops, its barriers, the filling of shared memory, and any loads that
they have in common. Each has its own copy of the local buffers.
"""

from collections.abc import Set
from dataclasses import replace

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_compiler.ir.stmt import (
    Allocate,
    Block,
    For,
    If,
    Let,
    Produce,
    Stmt,
    children,
    expressions,
    free_buffers,
    map_children,
)
from loopwright_compiler.lower.storage import relocated


def interleave(root: Stmt, virtual: Set[Var], shared_stages: Set[str]) -> Stmt:
    """`virtual` are the variables of unrolled loops of a constant length. Shared stages cover all their steps."""
    root = map_children(root, lambda child: interleave(child, virtual, shared_stages))
    if not isinstance(root, For) or root.variable not in virtual:
        return root
    loop = root

    def is_common(statement: Stmt) -> bool:
        return isinstance(statement, Produce) and statement.stage in shared_stages

    def used_in_common(statement: Stmt) -> frozenset[Buffer]:
        if is_common(statement):
            return free_buffers(statement)
        return frozenset[Buffer]().union(*map(used_in_common, children(statement)))

    common = used_in_common(loop.body)

    def sink(statement: Stmt) -> Stmt:
        if is_common(statement):
            return statement
        if isinstance(statement, Allocate) and statement.scope != "shared" and statement.buffer not in common:
            own = statement.buffer
            body = relocated(statement.body, lambda b, indices: (loop.variable, *indices) if b is own else indices)
            return replace(statement, shape=(loop.stop, *statement.shape), body=sink(body))
        if isinstance(statement, Allocate | Block | Produce | For | If | Let) and not any(
            loop.variable in expr.variables for expr in expressions(statement)
        ):
            return map_children(statement, sink)
        return replace(loop, body=statement)

    return sink(loop.body)
