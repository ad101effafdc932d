"""Where a stage reads, and the one routine that says which region some of its iterations read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import Buffer, Expr, Fold, Load, Op, Reduction, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Ends, Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.pipeline.stage import Stage


@dataclass(frozen=True, slots=True)
class Context:
    """The reduction loops around a node, and the conditions on indices under which it is evaluated."""

    loops: tuple[tuple[Var, Expr], ...] = ()
    conditions: tuple[Expr, ...] = ()

    def inside(self, variable: Var, extent: Expr) -> Context:
        return Context((*self.loops, (variable, extent)), self.conditions)

    def given(self, condition: Expr) -> Context:
        usable = [part for part in build.clauses(condition) if not part.from_data and part not in self.conditions]
        return Context(self.loops, (*self.conditions, *usable))


@dataclass(frozen=True, slots=True)
class RegionRead:
    """The indices that a load reaches, if it happens at all; `happens` lists conditions that are necessary for that."""

    load: Load
    ends: tuple[Ends, ...]
    happens: tuple[Expr, ...]


def occurrences(
    stage: Stage, wanted: Callable[[Expr], object], *, branches: bool = True
) -> Iterator[tuple[Expr, Context]]:
    """Each node of the stage in each of its contexts, not entering what is not `wanted`.

    Without `branches`, the conditions of selects are left out. After inlining, there may be too many ways through them.
    """

    def parts_of(reduction: Reduction, context: Context) -> Iterator[tuple[Expr, Context]]:
        for variable, extent in zip(reduction.variables, reduction.extents, strict=True):
            yield extent, context
            context = context.inside(variable, extent)
        for condition in reduction.conditions:
            yield condition, context
            context = context.given(condition)
        for term in reduction.terms:
            yield term, context

    pending = [*(parts_of(stage.reduction, Context()) if stage.reduction else ())]
    pending += [(value, Context()) for value in stage.values]
    pending.reverse()
    seen: set[tuple[Expr, Context]] = set()
    while pending:
        node, context = occurrence = pending.pop()
        if occurrence in seen or not wanted(node):
            continue
        seen.add(occurrence)
        yield occurrence
        match node:
            case Op("select", (test, then, otherwise)) if branches:
                pending += [(otherwise, context.given(~test)), (then, context.given(test)), (test, context)]
            case Fold(reduction):
                pending += reversed([*parts_of(reduction, context)])
            case _:
                pending += [(child, context) for child in reversed(node.children)]


def regions_read(
    stage: Stage, buffers: frozenset[Buffer], ranges: Mapping[Var, Interval], facts: Facts, *, branches: bool = False
) -> Iterator[RegionRead]:
    """What the stage reads of `buffers` while its variables cover `ranges`. Reduction loops left out run whole."""
    spaces: dict[Context, Iterations] = {}
    for node, context in occurrences(stage, lambda expr: not buffers.isdisjoint(expr.buffers), branches=branches):
        if isinstance(node, Load) and node.buffer in buffers:
            if context not in spaces:
                loops = {v: ranges.get(v) or Interval.of_extent(extent) for v, extent in context.loops}
                spaces[context] = Iterations({v: ranges[v] for v in stage.axes} | loops, facts, context.conditions)
            space = spaces[context]
            yield RegionRead(node, tuple([space.bounds(index) for index in node.children]), space.nonempty)


def cover(reads: list[RegionRead], limits: Box, facts: Facts) -> Box:
    """The smallest box around what these reads reach within `limits`."""
    box: list[Interval] = []
    for axis, limit in enumerate(limits):
        ends = [read.ends[axis] for read in reads]
        first = build.minimum(*[limit.first if first is None else first for first, _ in ends])
        last = build.maximum(*[limit.last if last is None else last for _, last in ends])
        first, last = (
            build.maximum(simplify(first, facts), limit.first),
            build.minimum(simplify(last, facts), limit.last),
        )
        box.append(Interval(simplify(first, facts), simplify(last, facts)))
    return tuple(box)
