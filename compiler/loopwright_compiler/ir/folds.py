"""A reduction inside an expression, as statements."""

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Buffer, Expr, Load, Reduction
from loopwright_compiler.ir.stmt import For, Stmt, Store, Write, block, when
from loopwright_compiler.ir.walk import substituter


def as_statement(reduction: Reduction, indices: tuple[Expr, ...]) -> tuple[Stmt, list[Buffer]]:
    """A statement that leaves the reduction's values at `indices` in some new buffers, which the caller allocates."""
    reducer = reduction.reducer
    buffers = [Buffer(variable.id, variable.label, variable.dtype) for variable in reducer.left]

    def store(values: tuple[Expr, ...]) -> Stmt:
        return Store(tuple([Write(buffer, indices, value) for buffer, value in zip(buffers, values, strict=True)]))

    operands = (*[Load(buffer, indices) for buffer in buffers], *reduction.terms)
    advance = substituter(dict(zip((*reducer.left, *reducer.right), operands, strict=True)))
    body = when(build.in_turn(reduction.conditions), store(tuple(map(advance, reducer.advance))))
    for variable, extent in zip(reduction.variables[::-1], reduction.extents[::-1], strict=True):
        body = For(variable, ZERO, extent, body, reduces=True)
    return block([store(reducer.identity), body]), buffers
