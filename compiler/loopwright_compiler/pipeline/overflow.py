"""Conditions on symbolic sizes under which index arithmetic is exact. They are in floating point, which cannot wrap."""

from collections.abc import Iterable
from functools import reduce
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr, Fold, Op, Sum, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.pipeline.stage import FIRST_STAGE_ID, Stage
from loopwright_runtime.dtypes import F64

_LARGEST: Final = 2.0**62
"""Half of what fits, which leaves room for the sums and differences of bounds."""


def _largest(values: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: build.apply("max", a, b), dict.fromkeys(values))


def count_is_at_most(extents: Iterable[Expr], limit: int) -> Expr:
    factors = [build.cast(build.maximum(extent, 1), F64) for extent in extents]
    return reduce(lambda a, b: a * b, factors) <= limit


class Magnitudes:
    """Bounds the absolute value of index expressions, given the loops that are in scope."""

    def __init__(self, stage: Stage | None = None) -> None:
        self._known: dict[Expr, Expr] = {}
        self._ends: dict[Expr, tuple[Expr, ...]] = {}
        if stage:
            self._ends.update({axis: (s.first, s.last) for axis, s in zip(stage.axes, stage.domain, strict=True)})
            folds = [node.reduction for node in nodes(stage.expressions) if isinstance(node, Fold)]
            for reduction in (*folds, *filter(None, [stage.reduction])):
                self._ends.update({v: (n,) for v, n in zip(reduction.variables, reduction.extents, strict=True)})

    def all_fit(self, exprs: Iterable[Expr]) -> Expr | None:
        """None if nothing in them can grow."""
        growing = [node for node in nodes(exprs) if isinstance(node, Sum) or build.is_op(node, "mul")]
        checked = [self._of(node) for node in growing if node.dtype is INDEX and not node.from_data]
        return _largest(checked) <= _LARGEST if checked else None

    def _of(self, expr: Expr) -> Expr:
        if expr not in self._known:
            self._known[expr] = self._bound(expr)
        return self._known[expr]

    def _bound(self, expr: Expr) -> Expr:
        match expr:
            case Const(value):
                return build.constant(abs(value), F64)
            case _ if expr.from_data:
                return build.constant(0, F64)  # Whatever such an index reads is checked as the kernel runs.
            case Var() if expr in self._ends:
                return _largest(map(self._of, self._ends[expr]))
            case Sum(terms, offset):
                return reduce(lambda a, b: a + b, [self._of(atom) * abs(c) for atom, c in terms]) + abs(offset)
            case Op("mul", factors):
                return reduce(lambda a, b: a * b, map(self._of, factors))
            case _ if expr.order[0] < FIRST_STAGE_ID:
                return build.apply("abs", build.cast(expr, F64))  # Its operands are checked too, so it is exact.
            case Op("floordiv", (dividend, divisor)):
                least = build.constant(1, F64) if divisor.order[0] >= FIRST_STAGE_ID else build.cast(divisor, F64)
                return self._of(dividend) / build.apply("max", build.apply("abs", least), 1) + 1
            case Op("mod", (_, divisor)):
                return self._of(divisor)
        return _largest([self._of(child) for child in expr.children if child.dtype is INDEX])
