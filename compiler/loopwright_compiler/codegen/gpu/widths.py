"""Finds the indices that fit in 32 bits. A GPU takes two or more instructions for each operation on 64."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Final, TypeAlias

from loopwright_compiler.codegen.gpu.accesses import all_nodes
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import TRUE, Buffer, Const, Expr, Fold, Op, Sum, Var
from loopwright_compiler.ir.stmt import BLOCK_INDICES, THREAD_INDICES, For, Launch, Let
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import F64

LARGEST: Final = 1 << 30
"""Half of what fits, so that a constant offset can be split from a position."""
_LARGEST_AT_UNIT_SIZES: Final = 1 << 20
"""An index that starts out larger, such as a hash, would pass the limit at everyday sizes. It stays wide."""

Bound: TypeAlias = dict[tuple[Var, ...], float]
"""A polynomial in the absolute values of the sizes, which an absolute value never exceeds."""


def _sum(bounds: Iterable[Bound]) -> Bound:
    total = defaultdict[tuple[Var, ...], float](float)
    for bound in bounds:
        for sizes, coefficient in bound.items():
            total[sizes] += coefficient
    return total


def _product(left: Bound, right: Bound) -> Bound:
    return _sum({tuple(sorted(a + b, key=lambda size: size.id)): left[a] * right[b]} for a in left for b in right)


def _largest(bounds: Iterable[Bound]) -> Bound:
    largest: Bound = {}
    for bound in bounds:
        largest |= {sizes: max(coefficient, largest.get(sizes, 0)) for sizes, coefficient in bound.items()}
    return largest


class Widths:
    """The `narrow` indices of a launch and the positions in its `small` buffers fit, as long as `condition` holds.

    The condition is about the given sizes. What depends on any other size stays wide.
    """

    def __init__(self, launch: Launch, shapes: Mapping[Buffer, tuple[Expr, ...]], sizes: Iterable[Var]) -> None:
        self._bounds: dict[Expr, Bound | None] = {size: {(size,): 1} for size in sizes}
        parts = list(stmt.statements(launch))
        everything = list(all_nodes(launch))
        ends = list(zip((*BLOCK_INDICES, *THREAD_INDICES), (*launch.grid, *launch.block), strict=True))
        ends += [(part.variable, part.value) for part in parts if isinstance(part, Let)]
        ends += [(part.variable, end) for part in parts if isinstance(part, For) for end in (part.start, part.stop)]
        for fold in [node.reduction for node in everything if isinstance(node, Fold)]:
            ends += zip(fold.variables, fold.extents, strict=True)
        self._ends = defaultdict[Expr, list[Expr]](list)
        for variable, end in dict.fromkeys(ends):
            self._ends[variable].append(end)

        self._assumed: list[Bound] = []
        self.narrow = frozenset([e for e in (*everything, *self._ends) if e.dtype is INDEX and self._accepts(e)])
        self.small = frozenset([buffer for buffer, shape in shapes.items() if self._accepts(build.product(shape))])

    @property
    def condition(self) -> Expr:
        """It is in floating point, which cannot wrap."""
        terms = [
            reduce(lambda a, b: a * build.apply("abs", build.cast(b, F64)), sizes, build.cast(Const(1), F64)) * factor
            for sizes, factor in _largest(self._assumed).items()
        ]
        return reduce(lambda a, b: a + b, terms) <= LARGEST if terms else TRUE

    def _accepts(self, expr: Expr) -> bool:
        bound = self._bound(expr)
        if bound is None:
            return False
        if not any(bound):
            return sum(bound.values()) <= LARGEST
        if sum(bound.values()) > _LARGEST_AT_UNIT_SIZES:
            return False
        self._assumed.append(bound)
        return True

    def _bound(self, expr: Expr) -> Bound | None:
        if expr not in self._bounds:
            self._bounds[expr] = None
            self._bounds[expr] = None if expr.from_data else self._new_bound(expr)
        return self._bounds[expr]

    def _new_bound(self, expr: Expr) -> Bound | None:
        operands = self._ends.get(expr) or [child for child in expr.children if child.dtype is INDEX]
        bounds = [self._bound(operand) for operand in operands]
        known = [bound for bound in bounds if bound is not None]
        match expr:
            case Const(value):
                return {(): abs(value)}
            case Op("mod"):
                return bounds[1]
            case _ if not known or len(known) < len(bounds):
                return None
            case Sum(terms, offset):
                scaled = [_product(bound, {(): abs(c)}) for bound, (_, c) in zip(known, terms, strict=True)]
                return _sum([*scaled, {(): abs(offset)}])
            case Op("mul"):
                return reduce(_product, known)
            case Op("floordiv", (_, divisor)):
                scale = 1 / max(abs(divisor.value), 1) if isinstance(divisor, Const) else 1
                return _sum([_product(known[0], {(): scale}), {(): 1}])
            case Var() | Op("min" | "max" | "select"):
                return _largest(known)
        return None
