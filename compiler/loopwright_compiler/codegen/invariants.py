"""Finds what a loop reads and computes anew at each step to the same effect.

LLVM's code generator moves arithmetic out of loops, but no load out of a loop that stores.
"""

from collections.abc import Iterator

from loopwright_compiler.ir.expr import Buffer, Const, Expr, Var
from loopwright_compiler.ir.stmt import (
    Allocate,
    Block,
    Lanes,
    Let,
    Produce,
    Stmt,
    Store,
    buffers_written,
    children,
    statements,
)
from loopwright_compiler.ir.walk import sure_nodes


def changed_buffers(body: Stmt) -> frozenset[Buffer]:
    written = [buffer for part in statements(body) for buffer in buffers_written(part)]
    return frozenset([*written, *[part.buffer for part in statements(body) if isinstance(part, Allocate)]])


def invariants(body: Stmt, varying: frozenset[Var], changed: frozenset[Buffer]) -> Iterator[Expr]:
    """The largest expressions that read memory, that every step is sure to evaluate, and that no step changes."""
    match body:
        case Store(writes):
            yield from sure_nodes(
                [write.value for write in writes],
                lambda expr: expr.buffers,
                lambda expr: varying.isdisjoint(expr.variables) and changed.isdisjoint(expr.buffers),
            )
        case Let(variable, _, _, inner) | Lanes(variable, _, Const(), inner):
            yield from invariants(inner, varying | {variable}, changed)
        case Block() | Allocate() | Produce():
            for child in children(body):
                yield from invariants(child, varying, changed)
