"""What a stage's splits and fuses mean: the extent of each loop, and the way back to the stage's own variables."""

from collections.abc import Mapping, Sequence
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import ZERO, Const, Expr, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.language.tree import Position
from loopwright_compiler.schedule.state import Fuse, Relation, Split, refusal

_LARGEST_TILE: Final = 1 << 12


def highest(expr: Expr, iterations: Iterations) -> Expr | None:
    """A bound on `expr` over the iterations: constant bounds see correlations that symbolic ones miss."""
    bound, ceiling = iterations.highest(expr, keep_data=True), iterations.facts.upper(expr)
    if not isinstance(ceiling, int) or ceiling > _LARGEST_TILE:
        return bound
    return Const(ceiling) if bound is None else build.minimum(bound, ceiling)


class Unfolding:
    """Every variable runs from 0 up to its entry in `extents`; an axis is the start of its span plus that.

    `definitions` gives each variable that is no loop in terms of the variables made from it. Extents, definitions and
    `guards` may use the axes and earlier reduction variables. The guards hold exactly at the stage's own points, and
    are in an order in which they can be evaluated.
    """

    def __init__(
        self, axes: Mapping[Var, Interval], reductions: Mapping[Var, Expr], relations: Sequence[Relation], facts: Facts
    ) -> None:
        self._axes, self._reductions, self._relations = axes, reductions, relations
        self._outside, self._at_a_point = facts, Iterations(axes, facts).facts
        self.extents: dict[Var, Expr] = {axis: span.extent for axis, span in axes.items()} | dict(reductions)
        self.definitions: dict[Var, Expr] = {}
        self.made_from: dict[Var, frozenset[Var]] = {root: frozenset([root]) for root in self.extents}
        """The axes or reduction variables that each variable comes from."""
        self.steps: dict[Var, Expr] = {}
        """The range that a fuse counts through, for each of its parts."""
        self._strides: dict[Split, Expr] = {}
        for relation in relations:
            roots = frozenset[Var]().union(*[self.made_from[source] for source in relation.sources])
            self.made_from.update(dict.fromkeys(relation.products, roots))
            self._split(relation) if isinstance(relation, Split) else self._fuse(relation)

    @property
    def guarded(self) -> list[Var]:
        """The variables that must be held below their extents."""
        rank = {root: n for n, root in enumerate((*self._axes, *self._reductions))}
        exact = {
            part
            for relation in self._relations
            if isinstance(relation, Fuse)
            for part in relation.parts
            if self.steps[part] is self._natural(self.extents[part])
        }
        variables = [variable for variable in self.extents if variable not in exact]
        return sorted(variables, key=lambda variable: max([rank[r] for r in self.made_from[variable]], default=-1))

    def facts_on(self, extent: Expr) -> Facts:
        """To assume that the axes have values is to assume that the region is not empty, so that is done sparingly."""
        return self._outside if extent.variables.isdisjoint(self._axes) else self._at_a_point

    def _natural(self, extent: Expr) -> Expr:
        return simplify(build.maximum(extent, 0), self.facts_on(extent))

    def invariant(self, variable: Var, at: Position) -> Expr:
        """An extent that covers the variable's own, and is the same throughout the reduction."""
        extent = self.extents[variable]
        if extent.variables.isdisjoint(self._reductions):
            return extent
        ranges = {other: Interval.of_extent(length) for other, length in self._reductions.items()}
        bound = highest(extent, Iterations(ranges, self._at_a_point))
        if bound is None:
            raise refusal(
                f"the length of {variable.label} comes from tensor values and changes within the reduction, so this"
                f" step has no length to work with; split {variable.label} by a factor, and use the inner loop",
                at,
            )
        return bound

    def _split(self, split: Split) -> None:
        outer: Expr
        if split.nparts:
            step = self._natural(build.ceil_divide(self.invariant(split.whole, split.at), split.factor))
            outer, inner = Const(split.factor), step
        else:
            whole, step = self.extents[split.whole], Const(split.factor)
            outer = simplify(build.ceil_divide(whole, step), self.facts_on(whole))
            inner = Const(int(max(min(self.facts_on(whole).upper(whole), split.factor), 0)))
        self.extents[split.outer], self.extents[split.inner], self._strides[split] = outer, inner, step
        self.definitions[split.whole] = split.outer * step + split.inner

    def _fuse(self, fuse: Fuse) -> None:
        for part in fuse.parts:
            extent = self._natural(self.invariant(part, fuse.at))
            # A partial tile is counted as a whole one, so that every division is by a constant.
            ceiling = self.facts_on(extent).upper(extent)
            self.steps[part] = Const(ceiling) if isinstance(ceiling, int) and ceiling <= _LARGEST_TILE else extent
        self.extents[fuse.fused] = build.product([self.steps[part] for part in fuse.parts])
        rest: Expr = fuse.fused
        for part in reversed(fuse.parts):
            self.definitions[part] = rest if part is fuse.parts[0] else rest % self.steps[part]
            rest //= self.steps[part]

    def ranges(self, fixed: Mapping[Var, Expr], facts: Facts, also: Sequence[Var] = ()) -> dict[Var, Interval]:
        """What the axes and reduction variables cover while the variables in `fixed` stay and the other loops run."""
        spans = {variable: Interval(value, value) for variable, value in fixed.items()}
        for relation in reversed(self._relations):
            if any(product in spans for product in relation.products):
                if isinstance(relation, Split):
                    spans.setdefault(relation.whole, self._whole(relation, spans, facts))
                else:
                    spans = self._parts(relation, spans[relation.fused], facts) | spans
        ranges: dict[Var, Interval] = {}
        for root in (*self._axes, *self._reductions, *also):
            span, extent = spans.get(root), self.extents[root]
            first, last = (span.first, build.minimum(span.last, extent - 1)) if span else (ZERO, extent - 1)
            origin = self._axes[root].first if root in self._axes else ZERO
            ranges[root] = Interval(simplify(origin + first, facts), simplify(origin + last, facts))
        return ranges

    def _whole(self, split: Split, spans: Mapping[Var, Interval], facts: Facts) -> Interval:
        outer, inner = [spans.get(part) or Interval.of_extent(self.extents[part]) for part in split.products]
        step = self._strides[split]
        first, last = outer.first * step + inner.first, outer.last * step + inner.last
        if first is last and any(isinstance(other, Fuse) and other.fused is split.whole for other in self._relations):
            # One step of a fused loop stays one point, even in an idle thread, so that each of its parts is one too.
            return Interval(first, last)
        return Interval(first, simplify(build.minimum(last, self.extents[split.whole] - 1), facts))

    def _parts(self, fuse: Fuse, span: Interval, facts: Facts) -> dict[Var, Interval]:
        spans: dict[Var, Interval] = {}
        first, last = span.first, span.last
        for part in reversed(fuse.parts):
            step = self.steps[part]
            if part is fuse.parts[0]:
                spans[part] = Interval(first, last)
            elif facts.at_most(simplify(last // step, facts), simplify(first // step, facts)):
                spans[part] = Interval(first % step, first % step + (last - first))
            first, last = first // step, last // step
        return spans

    def positions(self, indices: Mapping[Var, Expr]) -> dict[Var, Expr]:
        """The value of every variable at the point where the axes have these values."""
        values = {axis: indices[axis] - span.first for axis, span in self._axes.items()}
        for relation in self._relations:
            if isinstance(relation, Split):
                whole, step = values[relation.whole], self._strides[relation]
                values[relation.outer], values[relation.inner] = whole // step, whole % step
            else:
                values[relation.fused] = ZERO
                for part in relation.parts:
                    values[relation.fused] = values[relation.fused] * self.steps[part] + values[part]
        return values
