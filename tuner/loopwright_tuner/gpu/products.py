"""Sees a reduction as a product of two 16-bit matrices, whatever its axes are called and however they are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import ZERO, Const, Expr, Load, Op, Var
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import nodes, rewriter, substitute
from loopwright_compiler.schedule.operands import narrowest, picks_points
from loopwright_compiler.schedule.teams import half_factors
from loopwright_tuner.gpu.reads import count_of, fixed_shape, length_of, stride
from loopwright_tuner.structure import Graph, Profile

RUN: Final = 8
"""The elements in 16 bytes, which is what copies and `ldmatrix` move."""

_FEWEST_ROWS: Final = 5
_FEWEST_TERMS: Final = 8
_USUAL_TILE: Final = 128
_WASTE_WORTH_FUSING: Final = 1.1


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    """`value` changes with the terms, with `side`, which is the product's rows or columns, and with some `batch` axes.

    Its heaviest read is of `source`, and runs through memory `along` one loop, if any.
    """

    value: Expr
    batch: tuple[Var, ...]
    side: tuple[Var, ...]
    source: Load
    along: Var | None
    conditions: tuple[Expr, ...] | None
    """Those that decide whether it is its source, or 0. None if it computes anything else."""

    @property
    def is_window(self) -> bool:
        """Whether it repeats its source's elements, as a convolution does."""
        return any(len(index.variables) > 1 and index.variables & {*self.side} for index in self.source.children)


@dataclass(frozen=True, slots=True, eq=False)
class Product:
    """Each group of loops is fused into one, in this order."""

    profile: Profile
    batch: tuple[Var, ...]
    terms: tuple[Var, ...]
    left: Factor
    right: Factor

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return self.left, self.right

    def count(self, loops: Sequence[Var]) -> int:
        return count_of(self.profile, loops)

    def is_whole(self, loop: Var, run: int) -> bool:
        """Whether the loop's length is a multiple of this. An open one is taken to be."""
        profile = self.profile
        length = profile.lengths.get(loop)
        is_fixed = loop in profile.fixed or isinstance(length, Const)
        return not is_fixed or profile.extents[loop] % run == 0

    def dimension(self, factor: Factor, loop: Var) -> int | None:
        """The one dimension of a copied factor's source through which the loop takes it, in aligned runs."""
        using = [n for n, index in enumerate(factor.source.children) if loop in index.variables]
        if factor.conditions is None or len(using) != 1 or not self.is_whole(loop, RUN):
            return None
        start = factor.source.children[using[0]] - loop
        is_aligned = loop not in start.variables and start % RUN is build.index(0)
        return using[0] if is_aligned and not any(loop in test.variables for test in factor.conditions) else None

    def is_copied(self, graph: Graph, factor: Factor) -> bool:
        """Whether its tiles can be fetched 16 bytes at a time."""
        along, row = factor.along, fixed_shape(graph, factor.source.buffer)[-1]
        return (
            along is not None
            and along in (self.terms[-1], factor.side[-1])
            and self.dimension(factor, along) == len(factor.source.children) - 1
            and (row is None or row % RUN == 0)
        )

    def is_box(self, factor: Factor) -> bool:
        """Whether a tile of a copied factor is a plain box of its source, which a bulk copy can fetch."""
        loops = (*factor.side, *self.terms)
        moving = [index for index in factor.source.children if not index.variables.isdisjoint(loops)]
        stage = self.profile.stage
        assert stage.reduction is not None
        # The hardware puts zeros only past a tensor's ends.
        tested = [test.variables.intersection(self.profile.extents) for test in stage.reduction.conditions]
        has_gaps = factor.conditions or any(own <= factor.value.variables and own & {*loops} for own in tested)
        is_plain = len(factor.source.children) <= 5 and len(loops) == 2 and set(moving) == {*loops}
        return is_plain and not has_gaps and self.starts_at_zero(factor)

    def starts_at_zero(self, factor: Factor) -> bool:
        """Whether the first of a factor's rows or columns is ever needed."""
        stage = self.profile.stage
        return all(stage.domain[stage.axes.index(axis)].first is ZERO for axis in factor.side)


def narrowing_stages(graph: Graph, profile: Profile) -> list[str] | None:
    """The stages to inline, readers first, for the reduction to multiply 16-bit values. None if it never will.

    They are those that hold such values in a wider type, or only move them.
    """
    reduction, names = profile.stage.reduction, list[str]()

    def seen_through(node: Expr) -> Expr:
        maker = graph.makers.get(node.buffer) if isinstance(node, Load) else None
        if not isinstance(node, Load) or maker is None or maker.lengths or maker.stage.results:
            return node
        stage, known = maker.stage, len(names)
        names.append(stage.name)
        value = expand(stage.values[stage.buffers.index(node.buffer)])
        narrow = narrowest(value)
        is_moved = all(_only_moves(part) for part in nodes([narrow]))
        if narrow.dtype.bits == 16 and (is_moved or value.dtype.bits > 16):
            return substitute(value, dict(zip(stage.axes, node.children, strict=True)))
        del names[known:]
        return node

    def expand(expr: Expr) -> Expr:
        return rewriter(seen_through, lambda part: part.buffers)(expr)

    if reduction is None or len(reduction.terms) != 1 or not build.is_op(reduction.terms[0], "mul"):
        return None
    if half_factors(replace(reduction, terms=(expand(reduction.terms[0]),))) is None:
        return None
    return [name for name in graph.profiles if name in names]


def _only_moves(node: Expr) -> bool:
    return not node.dtype.is_float or isinstance(node, Load | Const) or build.is_op(node, "select")


def is_rectangular(profile: Profile) -> bool:
    """Whether every point of a reduction has the same terms, or none."""
    reduction = profile.stage.reduction
    assert reduction is not None
    return all(picks_points(reduction, condition) for condition in reduction.conditions) and not any(
        length.from_data or length.variables & profile.extents.keys() for length in reduction.extents
    )


def product_of(graph: Graph, profile: Profile) -> Product | None:
    """None unless tensor cores can do the stage, and it is large enough for them. Its columns are its inner axes."""
    stage, values = profile.stage, half_factors(profile.stage.reduction)
    if values is None or profile.is_ordered or not is_rectangular(profile):
        return None
    own = [[axis for axis in stage.axes if axis in a.variables - b.variables] for a, b in (values, values[::-1])]
    if not all(own) or not all(value.variables & profile.lengths.keys() for value in values):
        return None
    sides = [_side(profile, axes) for axes in own]
    if (
        min(count_of(profile, side) for side in sides) < _FEWEST_ROWS
        or count_of(profile, profile.lengths) < _FEWEST_TERMS
    ):
        return None
    rows, columns = sorted(sides, key=lambda side: stage.axes.index(side[-1]))
    return product_over(graph, profile, rows, columns)


def product_over(graph: Graph, profile: Profile, rows: tuple[Var, ...], columns: tuple[Var, ...]) -> Product | None:
    """None unless one 16-bit factor changes with these rows, and the other with these columns."""
    values = sorted(half_factors(profile.stage.reduction) or (), key=lambda value: rows[-1] not in value.variables)
    batch = tuple([axis for axis in profile.stage.axes if axis not in (*rows, *columns)])
    sides = list(zip(values, (rows, columns), strict=False))
    if not values or any(not v.buffers or v.variables & {*rows, *columns} != {*side} for v, side in sides):
        return None
    left, right = [_factor(graph, profile, value, batch, side) for value, side in sides]
    return Product(profile, batch, _terms(graph, profile, [left, right]), left, right)


def _side(profile: Profile, axes: list[Var]) -> tuple[Var, ...]:
    """The inner axes, as many as it takes to fill tiles. The others count as a batch, which costs no division."""
    side = axes[-1:]
    for axis in reversed(axes[:-1]):
        count = count_of(profile, side)
        is_full = (
            profile.fixed.issuperset(side) and ceil(count / _USUAL_TILE) * _USUAL_TILE < _WASTE_WORTH_FUSING * count
        )
        if is_full or (axis not in profile.fixed and profile.fixed.issuperset(side) and 2 * count >= _USUAL_TILE):
            break
        side.insert(0, axis)
    return tuple(side)


def _factor(graph: Graph, profile: Profile, value: Expr, batch: tuple[Var, ...], side: tuple[Var, ...]) -> Factor:
    loads = [node for node in nodes([value]) if isinstance(node, Load)]
    source = max(loads, key=lambda load: count_of(profile, load.variables.intersection(profile.extents)))
    access = next(
        access
        for access in profile.accesses
        if access.buffer is source.buffer and tuple([index.expr for index in access.indices]) == source.children
    )
    near = [loop for loop in (*side, *profile.lengths) if stride(graph, access, loop) == 1]
    along = max(near, key=lambda loop: length_of(profile, loop), default=None)
    used = tuple([axis for axis in batch if axis in value.variables])
    return Factor(value, used, side, source, along, _conditions(graph, profile, value))


def _conditions(graph: Graph, profile: Profile, value: Expr) -> tuple[Expr, ...] | None:
    ranges = dict(zip(profile.stage.axes, profile.stage.domain, strict=True))
    ranges |= {loop: Interval.of_extent(length) for loop, length in profile.lengths.items()}
    value = simplify(value, Iterations(ranges, graph.pipeline.facts).facts)
    conditions, zero = list[Expr](), build.constant(0, value.dtype)
    while isinstance(value, Op) and value.name == "select" and zero in value.children[1:]:
        conditions.append(value.children[0])
        value = value.children[1 if value.children[2] is zero else 2]
    return tuple(conditions) if isinstance(value, Load) else None


def _terms(graph: Graph, profile: Profile, factors: list[Factor]) -> tuple[Var, ...]:
    """Last comes a loop along which a factor lies in memory, or else the longest. Constants can be laid out to fit."""
    firm = sorted(factors, key=lambda factor: factor.source.buffer in graph.constants)
    runs = [factor.along for factor in firm if factor.along in profile.lengths]
    longest = max(reversed(profile.lengths), key=lambda loop: length_of(profile, loop))
    last = next((loop for loop in runs if loop is not None and length_of(profile, loop) >= RUN), longest)
    return (*[loop for loop in profile.lengths if loop is not last], last)
