"""Fixed numerics: the operator's text alone decides each rounding.

These rules read the tree. Later forms will not do, since sizes and schedules remove branches and inline stages, which
brings products and constants into view. Users rely on the bits, so no release may change a rule.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr, Reducer
from loopwright_compiler.language import tree

_EXTREMES: Final = {"min": "minimum", "max": "maximum"}
"""These take -0 to be less than 0. The plain ones give either, as the target and the operands' order have it."""


def _is_product(expr: tree.Expr) -> bool:
    return isinstance(expr, tree.Apply) and expr.operation == "mul"


def rounded_as_written(source: tree.Apply, operands: Sequence[Expr]) -> Expr:
    """An operation on floats. Of two products in a sum, the second is fused."""
    first, last = operands[0], operands[-1]
    if source.operation in ("add", "sub"):
        is_difference = source.operation == "sub"
        if _is_product(source.operands[1]):
            left, right = last.children
            return build.apply("fma", -left if is_difference else left, right, first)
        if _is_product(source.operands[0]):
            return build.apply("fma", *first.children, -last if is_difference else last)
    if source.operation == "pow" and not isinstance(source.operands[1], tree.Constant):
        # Should the exponent turn out to be a constant, it must not get the shorter formula.
        return build.apply("pow", first, build.apply("after", last))
    return build.apply(_EXTREMES.get(source.operation, source.operation), *operands)


def ordered_as_written(reducer: Reducer, source: tree.Reduction) -> Reducer:
    if not any(variable.dtype.is_float for variable in reducer.left):
        return reducer
    if source.kind in _EXTREMES:  # Exact in any order.
        combine = (build.apply(_EXTREMES[source.kind], *reducer.left, *reducer.right),)
        return replace(reducer, combine=combine, advance=combine)
    return replace(reducer, is_ordered=True, is_fused=source.kind == "sum" and _is_product(source.terms[0]))
