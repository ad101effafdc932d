"""The step that takes a maximum, and the sums that depend on it, in one pass over blocks of their terms.

The stages that it leaves are still plain ones, with the whole range and a factor of 1. Lowering cuts them to a block.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from math import inf, nan

import numpy as np

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import ZERO, Buffer, Const, Expr, Fold, Load, Reduction, Var
from loopwright_compiler.ir.interval import Box, solve
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import rewriter, substitute, substituter
from loopwright_compiler.pipeline.reducers import simple_reducer
from loopwright_compiler.pipeline.stage import Numbering, Stage, Tensor
from loopwright_compiler.schedule.placement import inline
from loopwright_compiler.schedule.softmax import Softmax, Terms, facts_within, recognise
from loopwright_compiler.schedule.state import Merge, Plan, Schedule, Site, Split, refusal
from loopwright_runtime.dtypes import BOOL


def online(schedule: Schedule, host: Plan, top: Plan | Tensor, loop: Var) -> Schedule:
    if isinstance(top, Tensor):
        raise refusal(f"{top.buffer.name} is an input; name the stage that takes the maximum of the scores")
    _require_whole(schedule, [host.name, top.name])
    softmax = recognise(schedule, host, top)
    _require_whole(schedule, softmax.sums)
    length = _block_length(host, loop)
    rewriting = _Rewriting(schedule, softmax)
    site = Site(host.name, loop, schedule.at)
    for stage in rewriting.stages():
        plan = replace(schedule.plans[stage.name], stage=stage)
        if stage.name != host.name and plan.compute.at is None:
            plan = replace(plan, compute=site)
        schedule = schedule.with_plan(plan)
    for name in reversed(softmax.inlined):
        schedule = inline(schedule, schedule.plans[name])
    carried = [schedule.plans[name].stage for name in (softmax.top, *softmax.sums)]
    merge = Merge(
        host=host.name,
        loop=loop,
        length=length,
        variable=host.stage.reduction_variables[0],
        carried={stage.name: stage for stage in carried},
        rows={name: softmax.parts[name].rows for name in (*softmax.sums, host.name)},
        unbounded=frozenset([name for name in (*softmax.sums, host.name) if softmax.parts[name].has_factor]),
        at=schedule.at,
    )
    schedule = schedule.with_plans(_after_their_sources(schedule.plans.values()))
    return replace(schedule, next_id=rewriting.numbering.next_id, merges=(*schedule.merges, merge))


def _require_whole(schedule: Schedule, names: Iterable[str]) -> None:
    for name, earlier in product(names, schedule.merges):
        if name in (earlier.host, *earlier.carried):
            raise refusal(f"line {earlier.at.line} already takes {name} in blocks; remove one of the two steps")


def _block_length(host: Plan, loop: Var) -> int:
    (variable,) = host.stage.reduction_variables
    for relation in host.relations:
        if isinstance(relation, Split) and (relation.whole, relation.outer, relation.nparts) == (variable, loop, False):
            return relation.factor
    raise refusal(
        f"{loop.label} must count blocks of {host.name}'s terms; write outer, inner ="
        f" {host.name}.split({variable.label}, 64), and give the outer loop here"
    )


def _after_their_sources(plans: Iterable[Plan]) -> list[Plan]:
    """Readers of a final value now come after the host. The rest keep their order."""
    waiting, done = list(plans), list[Plan]()
    while waiting:
        unmade = {buffer for plan in waiting for buffer in plan.stage.buffers}
        done.append(next(plan for plan in waiting if unmade.isdisjoint(plan.stage.reads)))
        waiting.remove(done[-1])
    return done


class _Rewriting:
    """The maximum and the other sums get new buffers for their running values. The host fills the old ones."""

    def __init__(self, schedule: Schedule, softmax: Softmax) -> None:
        self._schedule, self._softmax = schedule, softmax
        self.numbering = Numbering(schedule.next_id)
        self._top = schedule.plans[softmax.top].stage
        dtype = self._top.buffers[0].dtype
        self._maximum, self._shift, self._scale = [
            self.numbering.buffer(f"{softmax.top}.{role}", dtype) for role in ("running", "shift", "scale")
        ]
        self._totals = {
            name: self.numbering.buffer(f"{name}.running", softmax.parts[name].bare.dtype) for name in softmax.sums
        }
        self._finals: dict[Buffer, tuple[tuple[Var, ...], Expr]] = {
            self._top.buffers[0]: (self._top.axes, Load(self._maximum, self._top.axes))
        }

    def stages(self) -> list[Stage]:
        softmax, plans = self._softmax, self._schedule.plans
        stages = [self._running_maximum()]
        stages += [replace(plans[name].stage, values=(self._shifted(name),)) for name in softmax.weights]
        for name in softmax.sums:
            stage, reduction = softmax.flat[name], self._sum(name)
            values = self._finish(stage, Load(self._totals[name], stage.axes))
            self._finals.update({old: (stage.axes, value) for old, value in zip(stage.buffers, values, strict=True)})
            state = reduction.reducer.left
            stages.append(replace(stage, buffers=(self._totals[name],), values=state, reduction=reduction))
        host, reduction = softmax.flat[softmax.host], self._sum(softmax.host)
        exported = [buffer for name in softmax.exported for buffer in plans[name].stage.buffers]
        values = self._finish(host, reduction.reducer.left[0])
        values += tuple([self._final(Load(buffer, host.axes)) for buffer in exported])
        return [*stages, replace(host, buffers=(*host.buffers, *exported), values=values, reduction=reduction)]

    def _running_maximum(self) -> Stage:
        """What the weights subtract is never -inf, so that a row may start with blocks that are masked."""
        top, host = self._top, self._softmax.flat[self._softmax.host]
        assert top.reduction is not None
        (state,) = top.values
        lowest = float(np.finfo(state.dtype.numpy).min)
        return replace(
            top,
            buffers=(self._maximum, self._shift, self._scale),
            values=(state, build.apply("max", state, lowest), build.constant(1, state.dtype)),
            reduction=_with_bounds_as_extent(top.reduction),
            domain=self._rows_of(host),
            live=host.live,
        )

    def _rows_of(self, host: Stage) -> Box:
        """The host rescales even rows that have no term. There the maximum has none either, and so reads nothing."""
        rows, spans = self._softmax.rows, dict(zip(host.axes, host.domain, strict=True))
        points = Iterations(spans, self._schedule.pipeline.facts.assume(host.live, self._top.live))
        box = []
        for row, span in zip(rows, self._top.domain, strict=True):
            if isinstance(row, Var) and row in spans and rows.count(row) == 1:
                box.append(spans[row])
                continue
            first, last = points.bounds(row)
            facts = points.facts
            if (
                first is None
                or last is None
                or not (facts.at_most(span.first, first) and facts.at_most(last, span.last))
            ):
                raise refusal(
                    f"{self._top.name} may not be safe to compute at every {row}; give that index its own axis"
                )
            box.append(span)
        return tuple(box)

    def _shifted(self, name: str) -> Expr:
        def redirect(node: Expr) -> Expr:
            is_top = isinstance(node, Load) and node.buffer in self._top.buffers
            return Load(self._shift, node.children) if is_top else node

        return rewriter(redirect)(self._softmax.parts[name].bare)

    def _sum(self, name: str) -> Reduction:
        reduction = self._softmax.flat[name].reduction
        assert reduction is not None
        return replace(_with_bounds_as_extent(reduction), terms=(self._shifted(name),))

    def _final(self, expr: Expr) -> Expr:
        def replaced(node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer in self._finals:
                axes, value = self._finals[node.buffer]
                return substitute(value, dict(zip(axes, node.children, strict=True)))
            return node

        return rewriter(replaced)(expr)

    def _finish(self, stage: Stage, running: Expr) -> tuple[Expr, ...]:
        """The stage's values, from its running sum after the last block."""
        assert stage.reduction is not None
        part = self._softmax.parts[stage.name]
        total = running
        for divisor in part.divisors:
            total = total / build.cast(self._final(divisor), running.dtype)
        # Where every score is -inf, plain loops subtract -inf from each. With no term at all, they divide nothing.
        if part.divisors or not part.is_shifted:
            masked = total if part.is_shifted else Const(nan, running.dtype)
            masked = build.select(self._has_terms(stage), masked, running)
            if masked is not total:
                total = build.select(build.apply("eq", Load(self._maximum, part.rows), -inf), masked, total)
        finish = substituter({stage.reduction.reducer.left[0]: total})
        return tuple([finish(self._final(value)) for value in stage.values])

    def _has_terms(self, stage: Stage) -> Expr:
        assert stage.reduction is not None
        (variable,) = stage.reduction.variables
        terms = Terms.of(stage.reduction, self._softmax.parts[stage.name].guards)
        facts = facts_within(stage, self._schedule.pipeline.facts)
        starts = [None if c.from_data else solve(c, variable)[0] for c in terms.conditions]
        if None not in starts:
            return simplify(build.maximum(ZERO, *[s for s in starts if s is not None]) < terms.extent, facts)
        own = self.numbering.variable(variable.label)
        holds = substitute(build.in_turn(terms.conditions), {variable: own})
        return Fold(Reduction((own,), (terms.extent,), (), (holds,), simple_reducer("any", BOOL, self.numbering)), 0)


def _with_bounds_as_extent(reduction: Reduction) -> Reduction:
    """Then no loop comes to a block that lies wholly past a bound, such as the diagonal of a causal mask."""
    terms = Terms.of(reduction)
    return replace(reduction, extents=(terms.extent,), conditions=terms.conditions)
