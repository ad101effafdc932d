"""What computing any stage over a region involves, and the whole of it for a stage without a reduction."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Expr, Var
from loopwright_compiler.ir.stmt import Stmt, Store, Write, block
from loopwright_compiler.ir.walk import substituter
from loopwright_compiler.lower.cores.teams import LANES_IN_A_ROW, MEMBER
from loopwright_compiler.lower.loops import Guard, StageLoops
from loopwright_compiler.lower.nest import Frontier, Nest
from loopwright_compiler.lower.place import Place
from loopwright_compiler.pipeline.stage import Numbering


class Computation:
    """`kept` are the stage's buffers that have storage.

    `meeting` counts the loops inside which threads must meet, and `hosting` those inside which a stage is placed.

    `writers` are the thread indices along which the stage's storage is shared: of the threads that differ only in those
    and compute the same point, the first writes it.
    """

    def __init__(
        self,
        loops: StageLoops,
        nest: Nest,
        numbering: Numbering,
        kept: frozenset[Buffer],
        meeting: int,
        hosting: int,
        writers: tuple[Var, ...],
        prefetches: Stmt,
    ) -> None:
        self.loops, self.nest, self.numbering, self.kept = loops, nest, numbering, kept
        self.meeting, self.hosting, self.writers, self.prefetches = meeting, hosting, writers, prefetches
        self.stage = loops.plan.stage

    def start(self, place: Place) -> Frontier:
        bound = [index for loop in self.loops.loops if loop.mark for index in loop.mark.thread_indices]
        first_only = [index <= 0 for index in self.writers if index not in bound]
        if self.writers and [*self.loops.plan.roles] == ["rows"]:
            first_only.append(MEMBER % LANES_IN_A_ROW <= 0)
        guards = [Guard(condition) for condition in (*place.idle, *first_only)]
        return self.nest.start(place, [*guards, *[guard for guard in self.loops.guards if not guard.counts_term]])

    def pointwise(self, place: Place) -> Stmt:
        loops, body = self.loops.loops, block([self.prefetches, self.finish(())])
        return self.nest.wrap(loops, self.start(place), lambda _: body, attach=True, meeting=self.meeting)

    def finish(self, state: Sequence[Expr], already: Sequence[Buffer] = ()) -> Stmt:
        """Writes the stage's values, but for those that are `already` in place, and the results made of them."""
        stage, point = self.stage, self.loops.point
        from_state = substituter(dict(zip(stage.reduction.reducer.left, state, strict=True)) if stage.reduction else {})
        values = [from_state(self.loops.lowered(value)) for value in stage.values]
        writes = {buffer: value for buffer, value in zip(stage.buffers, values, strict=True) if buffer in self.kept}
        writes |= {result: build.cast(values[item], result.dtype) for item, result in stage.results}
        pending = tuple([Write(buffer, point, value) for buffer, value in writes.items() if buffer not in already])
        return Store(pending) if pending else block([])
