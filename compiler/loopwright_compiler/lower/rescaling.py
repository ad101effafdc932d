"""The statements of the weighted sum in an online softmax, which rescales its state at the start of each block.

A weight is larger when it is used than it is in the end. So an infinite factor may meet one that plain loops round to
0, and huge factors may overflow where plain loops do not. Both leave a sum that is not finite. The blocks are then
taken once more, with the maximum already known, which gives the very weights of plain loops.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import nan

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, ZERO, Const, Expr, Load, Reduction
from loopwright_compiler.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    AllReduce,
    For,
    Lanes,
    Stmt,
    Store,
    Write,
    block,
    when,
)
from loopwright_compiler.lower.carrying import Carrying
from loopwright_compiler.lower.compute import Computation
from loopwright_compiler.lower.cores.products import Multiplying
from loopwright_compiler.lower.loops import Guard, Loop
from loopwright_compiler.lower.nest import Body, Frontier
from loopwright_compiler.lower.place import Place
from loopwright_compiler.lower.reduce import Element, Reducing
from loopwright_compiler.schedule.state import refusal


class Rescaling(Reducing):
    def follow(self, carrying: Carrying, virtual_threads: Sequence[Expr]) -> None:
        self._carrying, self._merge = carrying, carrying.merges[self._loops.plan.name]
        self._step = self._loops.loops[self._levels[0]].variable
        carrying.enter(self._merge, self._step)
        self._virtual_threads = virtual_threads
        dtype = self._reducer.identity[0].dtype
        self._probe = self._computation.numbering.buffer(f"{self._merge.host}.probe", dtype)
        self._lanes = next((loop for loop in self._loops.loops if loop.kind == "lanes" and not loop.reduces), None)
        self._is_together = bool(self._computation.meeting > self._levels[0] or self._across or self._loops.plan.roles)
        self._rescale: Body

    def statement(self, place: Place) -> Stmt:
        start, meeting = self._computation.start(place), self._computation.meeting
        return self._nest.wrap(self._outer, start, self._blocks, attach=True, meeting=meeting, hold=self._is_together)

    def _blocks(self, frontier: Frontier) -> Stmt:
        merge, carrying = self._merge, self._carrying
        if any(variable in frontier.place.threads for variable in self._virtual_threads):
            cause = f"virtual threads cannot each take the blocks of {merge.loop.label} by themselves"
            raise refusal(f"{cause}; move their loop inside it, and unroll that", merge.at)
        top, *sums = merge.carried
        attempt = self._computation.numbering.variable("attempt")
        if merge.unbounded:
            frontier = replace(frontier, place=frontier.place.inside(attempt, ZERO, Const(2), sequential=False))
        work = block([*map(carrying.sweep, sums), (self._with_state if self._middle else self._at_once)(frontier)])
        if not merge.unbounded:
            return block([carrying.sweep(top), work])
        dtype, width = self._probe.dtype, self._lanes.width if self._lanes else 1
        lane = self._computation.numbering.variable("lane")
        lanes = [Load(self._probe, (Const(n),)) for n in range(width)]
        clear = Store((Write(self._probe, (lane,), Const(0.0, dtype)),))
        verdict = self._computation.numbering.buffer(f"{merge.host}.verdict", dtype)
        steps = [
            Lanes(lane, width, Const(width), clear) if self._lanes else For(lane, ZERO, Const(1), clear, "unrolled"),
            work,
            *[carrying.sweep(name, lanes[0]) for name in sums if name in merge.unbounded],
            Store((Write(verdict, (), sum(lanes[1:], lanes[0])),)),
        ]
        if self._is_together:
            steps.append(AllReduce((verdict,), (), self._reducer, THREAD_INDICES))
        once = Allocate(self._probe, (Const(width),), "local", block(steps))
        is_needed = (attempt <= 0) | build.apply("isnan", Load(verdict, ()))
        attempts = For(attempt, ZERO, Const(2), when(is_needed, once))
        unknown = Store((Write(verdict, (), Const(nan, dtype)),))
        return block([carrying.sweep(top), Allocate(verdict, (), "register", block([unknown, attempts]))])

    def _probing(self, total: Expr) -> Stmt:
        """The probe becomes NaN unless the total is finite."""
        if self._merge.host not in self._merge.unbounded:
            return block([])
        probe = Load(self._probe, (self._lanes.variable if self._lanes else ZERO,))
        return Store((Write(self._probe, probe.children, probe + total * 0),))

    def _wrap(self, run: int, frontier: Frontier, body: Body, loops: Sequence[Loop] | None = None) -> Stmt:
        before, after = (*self._levels, len(self._loops.loops))[run - 1 : run + 1]
        loops = self._loops.loops[before:after] if loops is None else loops
        if not loops or loops[0].variable is not self._step:
            return super()._wrap(run, frontier, body, loops)
        meeting = self._computation.meeting - before
        hold = self._computation.meeting > after or (run < 2 and bool(self._across))

        def rest(at: Frontier) -> Stmt:
            inner = self._nest.wrap(loops[1:], at, body, attach=True, meeting=meeting - 1, hold=hold)
            return block([self._rescale(at), inner])

        return self._nest.wrap(loops[:1], frontier, rest, attach=True, meeting=meeting, hold=hold or meeting > 1)

    def _rescaling(self, entry: Frontier, state: Element, loops: Sequence[Loop], *, in_memory: bool) -> Body:
        points = [guard for guard in entry.guards if not guard.counts_term]
        old = Load(*state)
        factor = self._loops.lowered(self._merge.scale(self._merge.host, old.dtype))

        def rescale(at: Frontier) -> Stmt:
            # A thread that has no term in this block has not updated the factor either.
            idle = [g.condition for g in at.guards if at.unbound.isdisjoint(g.condition.variables)]
            guards = [*[Guard(condition) for condition in idle], *points]
            scale = factor
            if self._loops.plan.roles and not in_memory:  # The tensor cores' totals stay clear of branches.
                is_real = build.in_turn([guard.condition for guard in guards])
                scale, guards = build.select(is_real, factor, build.constant(1, old.dtype)), []
            store = Store((Write(*state, old * scale),))
            spanned = [loop for loop in loops if not loop.reduces or (loop.kind == "lanes" and not in_memory)]
            body = self._owned(store) if in_memory else store
            return self._nest.wrap(spanned, replace(at, guards=tuple(guards)), lambda _: body)

        return rescale

    def _at_once(self, frontier: Frontier) -> Stmt:
        def finish(totals: tuple[Expr, ...]) -> Stmt:
            return block([self._probing(totals[0]), self._owned(self._computation.finish(totals))])

        self._entry = frontier
        return self._accumulate(frontier.with_guards(self._term_guards), None, finish)

    def _advance(self, frontier: Frontier, loops: Sequence[Loop], accumulators: list[Element]) -> Stmt:
        if not self._middle:
            self._rescale = self._rescaling(self._entry, accumulators[0], loops, in_memory=False)
        return super()._advance(frontier, loops, accumulators)

    def _passes(self, frontier: Frontier, state: list[Element]) -> Stmt:
        rest = [*self._middle, *self._inner]
        self._rescale = self._rescaling(frontier, state[0], rest, in_memory=True)
        clear = Store((Write(*state[0], self._reducer.identity[0]),))
        return block(
            [
                self._each_point(rest, frontier, self._owned(clear)),
                self._wrap(1, frontier.with_guards(self._term_guards), lambda at: self._resume(at, state, FALSE)),
                self._each_point(rest, frontier, self._owned(self._probing(Load(*state[0])))),
            ]
        )


class _RescalingProducts(Rescaling, Multiplying):
    """On the tensor cores."""


def rescaling(
    computation: Computation, reduction: Reduction, place: Place, carrying: Carrying, virtual_threads: Sequence[Expr]
) -> Reducing:
    instruction = computation.loops.plan.instruction
    parts = computation, reduction, place
    reducing = _RescalingProducts(*parts, instruction) if instruction else Rescaling(*parts)
    reducing.follow(carrying, virtual_threads)
    return reducing
