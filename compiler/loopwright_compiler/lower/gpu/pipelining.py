"""Fills shared stages some steps ahead of the loop that reads them.

A stage with `n` copies keeps step `k` in copy `k % n`. The first `n - 1` steps are filled before the loop. Step `k`
waits for its own copy and meets the other threads, which shows too that all are done with step `k - 1`, and then fills
that copy with step `k + n - 1`. The last steps have nothing left to fill.

A step that is only asynchronous products *overlaps* the next: it waits just for those of the step before. Its copy
then stays in use a step longer, so fills run `n - 2` steps ahead. A producer keeps its own pace: see `rings`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from loopwright_compiler.ir.expr import Buffer, Expr, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import WaitForProducts
from loopwright_compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Barrier,
    Commit,
    For,
    Launch,
    Produce,
    Stmt,
    Wait,
    block,
    is_nothing,
    map_children,
    statements,
    when,
)
from loopwright_compiler.ir.walk import substituter
from loopwright_compiler.lower.cores.awaiting import may_overlap
from loopwright_compiler.lower.gpu.copies import can_be_copies
from loopwright_compiler.lower.gpu.productions import only, without
from loopwright_compiler.lower.gpu.rings import Rings
from loopwright_compiler.lower.gpu.staging import Staged, staged
from loopwright_compiler.lower.storage import relocated
from loopwright_compiler.lower.tidy import rewritten
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_compiler.schedule.state import Plan


@dataclass(frozen=True, slots=True)
class _Fill:
    """What fills a copy of a stage for the step that the loop's variable names. It runs `lead` steps earlier."""

    lead: int
    work: Stmt
    is_asynchronous: bool


@dataclass(frozen=True, slots=True)
class Pipelining:
    """`loops` gives the stages to fill ahead in each. Their storage is outside it, and has an axis for the copies."""

    loops: Mapping[Var, Sequence[Plan]]
    numbering: Numbering
    has_asynchronous_copies: bool
    rings: Rings

    def apply(self, launch: Launch) -> Stmt:
        on_chip = frozenset([statement.buffer for statement in statements(launch) if isinstance(statement, Allocate)])

        def visit(statement: Stmt, repeats: bool) -> Stmt:
            is_long = isinstance(statement, For) and Facts().upper(statement.stop - statement.start) > 1
            statement = map_children(statement, lambda child: visit(child, repeats or is_long))
            if isinstance(statement, For) and statement.variable in self.loops:
                return self._loop(statement, on_chip, repeats=repeats)
            return statement

        return self.rings.finished(visit(self.rings.with_loads(launch), False)) if self.loops else launch

    def _loop(self, loop: For, on_chip: frozenset[Buffer], *, repeats: bool) -> Stmt:
        step, plans = loop.variable, self.loops[loop.variable]
        slots = {plan: (step - loop.start) % plan.copies for plan in plans}
        places = {buffer: slot for plan, slot in slots.items() for buffer in plan.stage.buffers}
        body = relocated(loop.body, lambda buffer, indices: (places[buffer], *indices) if buffer in places else indices)
        own = [plan for plan in plans if plan.fill != "producer"]
        overlaps = all(plan.copies > 2 for plan in own) and may_overlap(without(body, {plan.name for plan in plans}))
        for plan, slot in slots.items():
            body = self.rings.synchronized(body, plan, slot, releases=not overlaps)
        fills = [fill for plan in own if not is_nothing((fill := self._fill(body, plan, on_chip, overlaps)).work)]
        prologue, steady = self._filling(loop, without(body, {plan.name for plan in own}), fills, overlaps=overlaps)
        epilogue: Stmt = NOTHING
        if overlaps:
            release = block([self.rings.release(body, plan, slot) for plan, slot in slots.items()])
            steady = block([steady, WaitForProducts(1), _at(loop, step - 1, release)])
            epilogue = block([WaitForProducts(0), _at(loop, loop.stop - 1, release)])
        # Slow threads may still be reading what the loop's last run left.
        meet = Barrier() if repeats and fills else NOTHING
        return block([meet, prologue, replace(loop, body=steady), epilogue])

    def _filling(self, loop: For, work: Stmt, fills: Sequence[_Fill], *, overlaps: bool) -> tuple[Stmt, Stmt]:
        """What the block's own threads do before the loop, and at each step."""
        if not fills:
            return NOTHING, work
        step = loop.variable
        # Each depth has a group of its own, so that the wait for a shallow stage leaves the deeper ones in flight.
        groups = sorted({fill.lead for fill in fills if fill.is_asynchronous})

        def advance(now: Expr, works: Sequence[Stmt]) -> Stmt:
            parts: list[Stmt] = []
            for lead in sorted({fill.lead for fill in fills}):
                alike = [work for work, fill in zip(works, fills, strict=True) if fill.lead == lead]
                parts += [_at(loop, now + lead, block(alike)), Commit() if lead in groups else NOTHING]
            return block(parts)

        longest = max([fill.lead for fill in fills])
        prologue = For(step, loop.start, loop.start + longest, advance(step - longest, [fill.work for fill in fills]))
        halves = [Staged(fill.work) if fill.is_asynchronous else staged(fill.work, self.numbering) for fill in fills]
        early = advance(step, [half.early for half in halves])
        late = [_at(loop, step + fill.lead, half.late) for fill, half in zip(fills, halves, strict=True)]
        steady = block([work, early, *late] if overlaps else [early, work, *late])
        for half in halves:
            steady = half.allocated(steady)
        wait = Wait(len(groups) * groups[0] - 1) if groups else NOTHING
        return prologue, block([wait, Barrier(), steady])

    def _fill(self, body: Stmt, plan: Plan, on_chip: frozenset[Buffer], overlaps: bool) -> _Fill:
        work = only(body, plan.name)
        is_asynchronous = (
            self.has_asynchronous_copies
            and plan.fill == "threads"
            and plan.stage.reduction is None
            and plan.stage.reads.isdisjoint(on_chip)
            and can_be_copies(work)
        )

        def timed(statement: Stmt) -> Stmt:
            if isinstance(statement, Produce):
                return replace(statement, timing="asynchronous" if is_asynchronous else "ahead")
            return map_children(statement, timed)

        return _Fill(plan.copies - 1 - overlaps, timed(work), is_asynchronous)


def _at(loop: For, step: Expr, work: Stmt) -> Stmt:
    """The work of another step, if the loop has such a one."""
    return when((step >= loop.start) & (step < loop.stop), rewritten(work, substituter({loop.variable: step})))
