"""The steps of a reduction, and a reduction inside an expression as statements."""

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Buffer, Expr, Load, Reducer, Reduction, Var
from loopwright_compiler.ir.stmt import For, Stmt, Store, Write, block, when
from loopwright_compiler.ir.walk import nodes, substituter
from loopwright_runtime.dtypes import DType


def combined(
    reducer: Reducer, left: tuple[Expr, ...], right: tuple[Expr, ...], *, in_order: bool = False
) -> tuple[Expr, ...]:
    if reducer.is_fused:
        assert build.is_op(right[0], "mul"), "no pass may take a product of tensor values apart"
        return (build.apply("fma", *right[0].children, left[0]),)
    formulas = reducer.advance if in_order else reducer.combine
    replace = substituter(dict(zip((*reducer.left, *reducer.right), (*left, *right), strict=True)))
    first, *rest = map(replace, formulas)
    # The reducer's branches must not decide whether its operands are evaluated: that would depend on the order.
    eager = [
        expr for expr in (*left, *right) if expr.buffers and not (isinstance(expr, Load) and len(expr.buffers) == 1)
    ]
    return (build.apply("after", first, *eager) if eager and not _is_strict(reducer, formulas) else first, *rest)


def product_factors(reduction: Reduction | None, dtype: DType) -> tuple[Expr, ...] | None:
    """The two factors of each term, if the reduction is a sum of products in this type."""
    if reduction is None or len(reduction.terms) != 1 or reduction.terms[0].dtype is not dtype:
        return None
    reducer, (term,) = reduction.reducer, reduction.terms
    is_sum = reducer.combine[0] in (reducer.left[0] + reducer.right[0], reducer.right[0] + reducer.left[0])
    return term.children if is_sum and build.is_op(term, "mul") else None


def _is_strict(reducer: Reducer, formulas: tuple[Expr, ...]) -> bool:
    used = frozenset[Var]().union(*[formula.variables for formula in formulas])
    return used.issuperset(reducer.right) and not any(build.is_op(node, "select") for node in nodes(formulas))


def as_statement(reduction: Reduction, indices: tuple[Expr, ...]) -> tuple[Stmt, list[Buffer]]:
    """A statement that leaves the reduction's values at `indices` in some new buffers, which the caller allocates."""
    reducer = reduction.reducer
    buffers = [Buffer(variable.id, variable.label, variable.dtype) for variable in reducer.left]

    def store(values: tuple[Expr, ...]) -> Stmt:
        return Store(tuple([Write(buffer, indices, value) for buffer, value in zip(buffers, values, strict=True)]))

    state = tuple([Load(buffer, indices) for buffer in buffers])
    body = when(build.in_turn(reduction.conditions), store(combined(reducer, state, reduction.terms, in_order=True)))
    for variable, extent in zip(reduction.variables[::-1], reduction.extents[::-1], strict=True):
        body = For(variable, ZERO, extent, body, reduces=True)
    return block([store(reducer.identity), body]), buffers
