"""Turns a stage's indices into places in its storage."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Final, TypeAlias

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Buffer, Const, Expr, Load, Var
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.stmt import AllReduce, Prefetch, Stmt, Store, Write, map_children, map_expressions
from loopwright_compiler.ir.walk import rewriter
from loopwright_compiler.lower.operands import LARGEST_TILE, is_operand
from loopwright_compiler.lower.place import Place
from loopwright_compiler.schedule.state import Layout, Plan
from loopwright_compiler.schedule.unfold import Unfolding

Indices: TypeAlias = tuple[Expr, ...]

_CHUNK_BYTES: Final = 16
_CHUNKS_ACROSS_BANKS: Final = 8


@dataclass(frozen=True, slots=True)
class _Swizzle:
    """Exchanges the chunks of `chunk` elements within each row, in a way that changes every so many `rows`."""

    chunk: int
    rows: int

    def lengthened(self, row: Expr) -> Expr:
        whole = self.chunk if isinstance(row, Const) else self.chunk * _CHUNKS_ACROSS_BANKS
        return build.ceil_divide(row, whole) * whole

    def apply(self, indices: Indices, shape: Indices) -> Indices:
        chunks = shape[-1] // self.chunk
        ways = gcd(chunks.value, _CHUNKS_ACROSS_BANKS) if isinstance(chunks, Const) else _CHUNKS_ACROSS_BANKS
        if ways == 1:
            return indices
        row: Expr = ZERO
        for index, extent in zip(indices[:-1], shape, strict=False):
            row = row * extent + index
        # This many neighbouring rows start in different banks as they are.
        key = row // max(self.rows, _CHUNKS_ACROSS_BANKS // ways) % ways
        return (*indices[:-1], (indices[-1] // self.chunk ^ key) * self.chunk + indices[-1] % self.chunk)


@dataclass(slots=True)
class View:
    """A region as it lies in memory. `fold` is an axis, with the length after which it wraps around.

    A pipeline's `copies` add a first axis to the shape. The pipeline itself adds the index.
    """

    axes: tuple[Var, ...]
    layout: Layout
    unfolding: Unfolding
    copies: int
    swizzle: _Swizzle | None
    fold: tuple[int, int] | None = None

    @staticmethod
    def of(plan: Plan, region: Box, place: Place, layout: Layout | None) -> View:
        stage = plan.stage
        spans: dict[Var, Interval] = {}
        for axis, span, limit in zip(stage.axes, region, stage.domain, strict=True):
            extent = place.largest(span.extent, limit.extent + (LARGEST_TILE if is_operand(plan) else 0))
            assert extent is not None
            spans[axis] = Interval(span.first, span.first + extent - 1)
        layout = layout or Layout(stage.axes, ())
        chunk = _CHUNK_BYTES // min([buffer.dtype.bytes for buffer in stage.buffers])
        swizzle = _Swizzle(chunk, plan.swizzle.count) if plan.swizzle else None
        return View(stage.axes, layout, Unfolding(spans, {}, layout.relations, place.sizes), plan.copies, swizzle)

    @property
    def shape(self) -> Indices:
        return (Const(self.copies), *self._one_copy) if self.copies > 1 else self._one_copy

    @property
    def _one_copy(self) -> Indices:
        extents = [self.unfolding.extents[loop] for loop in self.layout.loops]
        if self.fold:
            extents[self.layout.loops.index(self.axes[self.fold[0]])] = Const(self.fold[1])
        if extents:
            row = extents[-1] + self.layout.pad
            extents[-1] = self.swizzle.lengthened(row) if self.swizzle else row
        return tuple(extents)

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
        place = tuple([positions[loop] for loop in self.layout.loops])
        return self.swizzle.apply(place, self._one_copy) if self.swizzle else place


def locate_accesses(root: Stmt, views: Mapping[Buffer, View]) -> Stmt:
    return relocated(root, lambda buffer, indices: views[buffer].locate(indices) if buffer in views else indices)


def relocated(root: Stmt, located: Callable[[Buffer, Indices], Indices]) -> Stmt:
    """The nest with new indices for every access to memory."""

    def relocate(node: Expr) -> Expr:
        return Load(node.buffer, located(node.buffer, node.children)) if isinstance(node, Load) else node

    rewrite = rewriter(relocate, lambda expr: expr.buffers)

    def visit(statement: Stmt) -> Stmt:
        statement = map_expressions(statement, rewrite)
        if isinstance(statement, Store):
            writes = [Write(w.buffer, located(w.buffer, w.indices), w.value) for w in statement.writes]
            return replace(statement, writes=tuple(writes))
        if isinstance(statement, AllReduce):
            return replace(statement, indices=located(statement.buffers[0], statement.indices))
        if isinstance(statement, Prefetch):
            return Prefetch(statement.buffer, located(statement.buffer, statement.indices))
        return map_children(statement, visit)

    return visit(root)
