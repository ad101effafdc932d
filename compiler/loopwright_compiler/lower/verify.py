"""The rules that every pass must leave intact."""

from collections.abc import Iterator

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    THREAD_INDICES,
    Allocate,
    Block,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Prefetch,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    children,
    expressions,
)


def violations(root: Stmt, sizes: frozenset[Var], scalars: frozenset[Var], tensors: frozenset[Buffer]) -> Iterator[str]:
    pending: list[tuple[Stmt, frozenset[Var], frozenset[Buffer], bool]] = [(root, sizes | scalars, tensors, False)]
    while pending:
        statement, variables, buffers, in_lanes = pending.pop()
        known = sizes if isinstance(statement, Allocate | Launch) else variables
        if isinstance(statement, Intrinsic):
            known = known.union(statement.own_variables)
        for expr in expressions(statement):
            yield from (f"{variable.label} is used outside its loop" for variable in expr.variables - known)
        yield from (f"{buffer.name} is read outside its storage" for buffer in buffers_read(statement) - buffers)
        yield from (f"{b.name} is written outside its storage" for b in buffers_written(statement) if b not in buffers)
        if in_lanes and not isinstance(statement, Store | Prefetch | If | Block):
            yield f"a {type(statement).__name__} is inside vector lanes"
        match statement:
            case Store(writes):
                yield from (
                    f"{w.buffer.name} is given a {w.value.dtype}" for w in writes if w.value.dtype != w.buffer.dtype
                )
            case For(variable) | Lanes(variable) | Let(variable):
                if variable in variables:
                    yield f"{variable.label} is bound twice"
                variables |= {variable}
            case Allocate(buffer):
                buffers |= {buffer}
            case Launch():
                variables = variables.union(BLOCK_INDICES, THREAD_INDICES)
        inside = in_lanes or isinstance(statement, Lanes)
        pending += [(child, variables, buffers, inside) for child in children(statement)]
