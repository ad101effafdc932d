"""Turns a stage's indices into places in its storage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from loopwright_compiler.ir.expr import Buffer, Const, Expr, Load, Var
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.stmt import Stmt, Store, Write, map_children, map_expressions
from loopwright_compiler.ir.walk import rewriter
from loopwright_compiler.lower.place import Place
from loopwright_compiler.schedule.state import Layout, Plan
from loopwright_compiler.schedule.unfold import Unfolding


@dataclass(slots=True)
class View:
    """A region as it lies in memory. `fold` is an axis, with the length after which it wraps around."""

    axes: tuple[Var, ...]
    layout: Layout
    unfolding: Unfolding
    fold: tuple[int, int] | None = None

    @staticmethod
    def of(plan: Plan, region: Box, place: Place) -> View:
        stage = plan.stage
        spans: dict[Var, Interval] = {}
        for axis, span, limit in zip(stage.axes, region, stage.domain, strict=True):
            extent = place.largest(span.extent, limit.extent)
            assert extent is not None
            spans[axis] = Interval(span.first, span.first + extent - 1)
        layout = plan.layout or Layout(stage.axes, ())
        return View(stage.axes, layout, Unfolding(spans, {}, layout.relations, place.sizes))

    @property
    def shape(self) -> tuple[Expr, ...]:
        extents = [self.unfolding.extents[loop] for loop in self.layout.loops]
        if self.fold:
            extents[self.layout.loops.index(self.axes[self.fold[0]])] = Const(self.fold[1])
        return (*extents[:-1], extents[-1] + self.layout.pad) if extents else ()

    def fold_axis(self, axis: int, window: float) -> None:
        """Keeps only the last `window` values along an axis, if that saves memory. A power of two wraps cheaply."""
        if isinstance(window, int) and self.axes[axis] in self.layout.loops:
            length, extent = 1 << max(window - 1, 0).bit_length(), self.unfolding.extents[self.axes[axis]]
            if not isinstance(extent, Const) or length < extent.value:
                self.fold = axis, length

    def locate(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        positions = self.unfolding.positions(dict(zip(self.axes, indices, strict=True)))
        if self.fold:
            positions[self.axes[self.fold[0]]] %= self.fold[1]
        return tuple([positions[loop] for loop in self.layout.loops])


def locate_accesses(root: Stmt, views: Mapping[Buffer, View]) -> Stmt:
    def located(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return views[buffer].locate(indices) if buffer in views else indices

    def relocate(node: Expr) -> Expr:
        return Load(node.buffer, located(node.buffer, node.children)) if isinstance(node, Load) else node

    rewrite = rewriter(relocate, lambda expr: expr.buffers)

    def visit(statement: Stmt) -> Stmt:
        statement = map_expressions(statement, rewrite)
        if isinstance(statement, Store):
            return Store(tuple([Write(w.buffer, located(w.buffer, w.indices), w.value) for w in statement.writes]))
        return map_children(statement, visit)

    return visit(root)
