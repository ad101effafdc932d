"""A second try at a proof of bounds, for a stage that is needed on less than its box.

`T[i, j] = A[i - j]` leaves A in one corner of its box, though its readers may use only the other. Following each read
of T outward keeps such relations. The read then gets a guard, so that the unneeded corner can be computed harmlessly.
"""

from collections.abc import Sequence
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import FALSE, Expr, Load
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.walk import rewriter, substituter
from loopwright_compiler.pipeline.domains import Obligation
from loopwright_compiler.pipeline.reads import Context, occurrences
from loopwright_compiler.pipeline.stage import Stage

_MOST_PATHS: Final = 200
"""For all of an operator's obligations together, since paths multiply along a chain of stages."""


class NeededPoints:
    def __init__(self, stages: Sequence[Stage], facts: Facts) -> None:
        self._stages, self._facts, self._paths_left = stages, facts, _MOST_PATHS

    def meet(self, obligation: Obligation) -> bool:
        """Whether the read stays in bounds at every point that a result needs."""
        load, extent = obligation.load, obligation.extent
        stage = next(stage for stage in self._stages if stage.name == obligation.stage)
        uses = [
            context for node, context in occurrences(stage, lambda expr: load.buffer in expr.buffers) if node is load
        ]
        return all(self._for_readers(stage, context, load.children[obligation.axis], extent) for context in uses)

    def _for_readers(self, stage: Stage, context: Context, index: Expr, extent: Expr) -> bool:
        if stage.results:
            return False
        for reader in [reader for reader in self._stages if reader.live is not FALSE]:
            for node, outer in occurrences(reader, lambda expr: not expr.buffers.isdisjoint(stage.buffers)):
                if not isinstance(node, Load) or node.buffer not in stage.buffers:
                    continue
                self._paths_left -= 1
                there = substituter(dict(zip(stage.axes, node.children, strict=True)))
                loops = (*outer.loops, *[(variable, there(length)) for variable, length in context.loops])
                whole = Context(loops, (*outer.conditions, *map(there, context.conditions)))
                if self._paths_left < 0 or not (
                    self._over_box(reader, whole, there(index), extent)
                    or self._for_readers(reader, whole, there(index), extent)
                ):
                    return False
        return True

    def _over_box(self, stage: Stage, context: Context, index: Expr, extent: Expr) -> bool:
        loops = {variable: Interval.of_extent(length) for variable, length in context.loops}
        space = Iterations(dict(zip(stage.axes, stage.domain, strict=True)) | loops, self._facts, context.conditions)
        first, last = space.bounds(index)
        if first is None or last is None:
            return False
        return proves(self._facts.assume(stage.live, *space.nonempty), (first >= 0) & (last < extent))


def with_guards(stage: Stage, obligations: Sequence[Obligation]) -> Stage:
    """The stage with these reads giving 0 wherever they would leave their tensors."""
    own = [obligation for obligation in obligations if obligation.stage == stage.name]

    def guard(node: Expr) -> Expr:
        limits = [
            (node.children[o.axis], o.extent)
            for o in own
            if isinstance(node, Load) and (node.origin, node.buffer) == (o.load.origin, o.load.buffer)
        ]
        inside = build.all_of([(index >= 0) & (index < extent) for index, extent in limits])
        return build.select(inside, node, build.constant(0, node.dtype)) if limits else node

    return stage.rewritten(rewriter(guard, lambda expr: expr.buffers)) if own else stage
