"""Fills shared stages some steps ahead of the loop that reads them.

A stage with `n` copies keeps step `k` in copy `k % n`. The first `n - 1` steps are filled before the loop. Step `k`
waits for its own copy and meets the other threads, which shows too that all are done with step `k - 1`, and then fills
that copy with step `k + n - 1`. The last steps have nothing left to fill.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from loopwright_compiler.ir.expr import Buffer, Expr, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Barrier,
    Block,
    Commit,
    For,
    If,
    Launch,
    Let,
    Produce,
    Stmt,
    Wait,
    block,
    free_buffers,
    is_nothing,
    map_children,
    statements,
    when,
)
from loopwright_compiler.ir.walk import substituter
from loopwright_compiler.lower.copies import can_be_copies
from loopwright_compiler.lower.staging import Staged, staged
from loopwright_compiler.lower.storage import relocated
from loopwright_compiler.lower.tidy import rewritten
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_compiler.schedule.state import Plan


@dataclass(frozen=True, slots=True)
class _Fill:
    """What fills one of a stage's `copies`, for the step that the loop's variable names."""

    copies: int
    work: Stmt
    is_asynchronous: bool


@dataclass(frozen=True, slots=True)
class Pipelining:
    """`loops` gives the stages to fill ahead in each. Their storage is outside it, and has an axis for the copies."""

    loops: Mapping[Var, Sequence[Plan]]
    numbering: Numbering
    has_asynchronous_copies: bool

    def apply(self, launch: Launch) -> Stmt:
        on_chip = frozenset([statement.buffer for statement in statements(launch) if isinstance(statement, Allocate)])

        def visit(statement: Stmt, repeats: bool) -> Stmt:
            is_long = isinstance(statement, For) and Facts().upper(statement.stop - statement.start) > 1
            statement = map_children(statement, lambda child: visit(child, repeats or is_long))
            if isinstance(statement, For) and statement.variable in self.loops:
                return self._loop(statement, on_chip, repeats=repeats)
            return statement

        return visit(launch, False) if self.loops else launch

    def _loop(self, loop: For, on_chip: frozenset[Buffer], *, repeats: bool) -> Stmt:
        step, plans = loop.variable, self.loops[loop.variable]
        slots = {buffer: (step - loop.start) % plan.copies for plan in plans for buffer in plan.stage.buffers}
        body = relocated(loop.body, lambda buffer, indices: (slots[buffer], *indices) if buffer in slots else indices)
        fills = [fill for plan in plans if not is_nothing((fill := self._fill(body, plan, on_chip)).work)]
        if not fills:
            return replace(loop, body=body)
        # Each depth has a group of its own, so that the wait for a shallow stage leaves the deeper ones in flight.
        groups = sorted({fill.copies for fill in fills if fill.is_asynchronous})

        def ahead(now: Expr, copies: int, work: Stmt) -> Stmt:
            later = now + (copies - 1)
            return when((later >= loop.start) & (later < loop.stop), rewritten(work, substituter({step: later})))

        def advance(now: Expr, works: Sequence[Stmt]) -> Stmt:
            parts: list[Stmt] = []
            for copies in sorted({fill.copies for fill in fills}):
                alike = [work for work, fill in zip(works, fills, strict=True) if fill.copies == copies]
                parts += [ahead(now, copies, block(alike)), Commit() if copies in groups else NOTHING]
            return block(parts)

        lead = max([fill.copies for fill in fills]) - 1
        prologue = For(step, loop.start, loop.start + lead, advance(step - lead, [fill.work for fill in fills]))
        halves = [Staged(fill.work) if fill.is_asynchronous else staged(fill.work, self.numbering) for fill in fills]
        steady = block(
            [
                advance(step, [half.early for half in halves]),
                _without(body, {plan.name for plan in plans}),
                *[ahead(step, fill.copies, half.late) for fill, half in zip(fills, halves, strict=True)],
            ]
        )
        for half in halves:
            steady = half.allocated(steady)
        wait = Wait(len(groups) * (groups[0] - 1) - 1) if groups else NOTHING
        # Slow threads may still be reading what the loop's last run left.
        meet = Barrier() if repeats else NOTHING
        return block([meet, prologue, replace(loop, body=block([wait, Barrier(), steady]))])

    def _fill(self, body: Stmt, plan: Plan, on_chip: frozenset[Buffer]) -> _Fill:
        work = _only(body, plan.name)
        is_asynchronous = (
            self.has_asynchronous_copies
            and plan.stage.reduction is None
            and plan.stage.reads.isdisjoint(on_chip)
            and can_be_copies(work)
        )

        def timed(statement: Stmt) -> Stmt:
            if isinstance(statement, Produce):
                return replace(statement, timing="asynchronous" if is_asynchronous else "ahead")
            return map_children(statement, timed)

        return _Fill(plan.copies, timed(work), is_asynchronous)


def _only(body: Stmt, stage: str) -> Stmt:
    """The production of a stage that is placed in this loop body, under its guards."""
    if isinstance(body, Block | If | Let | Allocate):
        return _pruned(map_children(body, lambda child: _only(child, stage)))
    return body if isinstance(body, Produce) and body.stage == stage else NOTHING


def _without(body: Stmt, stages: set[str]) -> Stmt:
    if isinstance(body, Block | If | Let | Allocate):
        return _pruned(map_children(body, lambda child: _without(child, stages)))
    return NOTHING if isinstance(body, Produce) and body.stage in stages else body


def _pruned(statement: Stmt) -> Stmt:
    is_unused = isinstance(statement, Allocate) and statement.buffer not in free_buffers(statement.body)
    return statement.body if isinstance(statement, Allocate) and is_unused else statement
