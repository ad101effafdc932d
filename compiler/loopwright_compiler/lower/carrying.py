"""The stages that an online softmax carries from block to block: its maximum, and its other sums.

Each reduces one block, and then updates its storage in place. That storage lies just outside the loop over blocks.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import e, inf, log2, prod
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import ZERO, Buffer, Const, Expr, Load, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    For,
    Launch,
    Produce,
    Stmt,
    Store,
    Write,
    map_children,
    map_expressions,
    when,
)
from loopwright_compiler.ir.walk import rewriter, substitute, substituter
from loopwright_compiler.lower.place import Place
from loopwright_compiler.lower.sites import Sites
from loopwright_compiler.pipeline.reads import RegionRead, regions_read
from loopwright_compiler.pipeline.stage import Numbering, Stage
from loopwright_compiler.schedule.state import Merge, Plan, Schedule, Site, refusal
from loopwright_runtime.dtypes import F32

_MOST_UNROLLED: Final = 32


@dataclass(frozen=True, slots=True)
class _Sweep:
    """For each element of the buffers: a store of its starting value or, with a `probe`, an addition of it times 0."""

    stage: str
    starts: Mapping[Buffer, Expr]
    probe: Load | None


class Carrying:
    """`schedule` has the carried stages as they run in a block, but for their range."""

    def __init__(self, schedule: Schedule, numbering: Numbering) -> None:
        self._plain, self._numbering = schedule, numbering
        self._blocks: dict[Var, Merge] = {}
        self._sweeps: dict[str, _Sweep] = {}
        self.merges = {merge.host: merge for merge in schedule.merges}
        for merge in schedule.merges:
            _check_intact(schedule, merge)
            for plan in _updating(schedule, merge):
                schedule = schedule.with_plan(plan)
        self.schedule = schedule

    def check(self, sites: Sites) -> None:
        """No weight may outlive the maximum that it was taken from."""
        for merge in self.merges.values():
            stale, site = {*merge.carried}, Site(merge.host, merge.loop)
            for plan in sites.plans.values():
                if plan.name in stale and plan.name != merge.host:
                    stale.update([reader.name for reader in sites.readers[plan.name]])
                    if plan.store and not plan.is_carried and site not in sites.storage[plan.name]:
                        cause = f"{plan.name} changes with {merge.top} in each step of {merge.loop.label}"
                        raise refusal(f"{cause}, so it cannot be stored further out; remove this step", plan.store.at)

    def enter(self, merge: Merge, step: Var) -> None:
        """`step` is the lowered loop over this merge's blocks."""
        self._blocks[step] = merge

    def in_block(self, plan: Plan, place: Place) -> Plan:
        """Inside the loop over blocks, a carried stage reduces only the present one."""
        for loop in place.loops if plan.is_carried else ():
            if (merge := self._blocks.get(loop.variable)) and plan.name in merge.carried:
                reduction, first = plan.stage.reduction, loop.variable * merge.length
                assert reduction is not None
                (variable,), (extent,) = reduction.variables, reduction.extents
                moved = reduction.with_parts(tuple(map(substituter({variable: first + variable}), reduction.parts)))
                moved = replace(moved, extents=(build.minimum(extent - first, merge.length),))
                return replace(plan, stage=replace(plan.stage, reduction=moved))
        return plan

    def reads(
        self, stage: Stage, buffers: frozenset[Buffer], ranges: Mapping[Var, Interval], facts: Facts
    ) -> Iterator[RegionRead]:
        """All the rows read alike, even where a mask leaves some without a term. So tiles start where the host's do."""
        reduction = stage.reduction
        if reduction and any(stage.name in (merge.host, *merge.carried) for merge in self.merges.values()):
            (variable,), (extent,) = reduction.variables, reduction.extents
            span = ranges.get(variable) or Interval.of_extent(extent)
            last = Iterations({axis: ranges[axis] for axis in stage.axes}, facts).highest(span.last)
            ranges = {**ranges, variable: Interval(span.first, span.last if last is None else last)}
            conditions = tuple([condition for condition in reduction.conditions if condition.from_data])
            stage = replace(stage, reduction=replace(reduction, conditions=conditions))
        return regions_read(stage, buffers, ranges, facts)

    def sweep(self, name: str, probe: Load | None = None) -> Stmt:
        """A stand-in for a statement over all of a stage's storage, whose shape and layout are not yet settled."""
        stage = self._plain.plans[name].stage
        assert stage.reduction is not None
        empty = substituter(dict(zip(stage.reduction.reducer.left, stage.reduction.reducer.identity, strict=True)))
        label = f"{name} {len(self._sweeps)}"
        self._sweeps[label] = _Sweep(name, dict(zip(stage.buffers, map(empty, stage.values), strict=True)), probe)
        return Produce(label, Store(()))

    def swept(self, root: Stmt) -> Stmt:
        """Puts the real statements in place of the stand-ins, and gives a GPU's weights their cheaper `exp`."""
        allocations: dict[Buffer, Allocate] = {}
        shifts = frozenset([merge.carried[merge.top].buffers[1] for merge in self.merges.values()])

        def rough(node: Expr) -> Expr:
            match node:
                case Op("exp", (Op("sub", (_, Load(shift))) as exponent,)) if shift in shifts and node.dtype is F32:
                    return build.apply("rough_exp2", exponent * log2(e))
            return node

        roughly = rewriter(rough, lambda expr: not shifts.isdisjoint(expr.buffers))

        def visit(statement: Stmt, in_launch: bool) -> Stmt:
            if isinstance(statement, Allocate):
                allocations[statement.buffer] = statement
            if isinstance(statement, Produce) and statement.stage in self._sweeps:
                sweep = self._sweeps[statement.stage]
                return self._each_element(sweep, allocations[next(iter(sweep.starts))], in_launch)
            statement = map_expressions(statement, roughly) if in_launch else statement
            return map_children(statement, lambda child: visit(child, in_launch or isinstance(statement, Launch)))

        return visit(root, False) if self._sweeps else root

    def _each_element(self, sweep: _Sweep, storage: Allocate, in_launch: bool) -> Stmt:
        indices = tuple([self._numbering.variable(f"{sweep.stage}.{axis}") for axis in range(len(storage.shape))])
        writes = [Write(buffer, indices, start) for buffer, start in sweep.starts.items()]
        if (probe := sweep.probe) is not None:
            element = build.cast(Load(storage.buffer, indices) * 0, probe.dtype)
            writes = [Write(probe.buffer, probe.children, probe + element)]
        body: Stmt = Store(tuple(writes))
        size = prod([extent.value if isinstance(extent, Const) else inf for extent in storage.shape])
        for index, extent in reversed(list(zip(indices, storage.shape, strict=True))):
            body = For(index, ZERO, extent, body, "unrolled" if size <= _MOST_UNROLLED else "serial")
        if probe is not None:
            return body
        is_first = build.all_of([index <= 0 for index in THREAD_INDICES if in_launch and storage.scope == "shared"])
        return Produce(sweep.stage, when(is_first, body))


def _check_intact(schedule: Schedule, merge: Merge) -> None:
    """Later steps may have taken the stages apart, or moved them."""
    host = schedule.plans.get(merge.host)
    if host is None or host.stage.reduction_variables != (merge.variable,):
        raise refusal(f"a later step takes {merge.host}'s reduction from it; apply that step first", merge.at)
    loop, mark = merge.loop.label, host.marks.get(merge.loop)
    if host.reduction_loops[0] is not merge.loop or (mark and mark.step != "unroll"):
        cause = f"{loop} takes the blocks one after another, and must stay {host.name}'s outermost reduction loop"
        raise refusal(f"{cause}; it may be unrolled, but not split, fused, vectorized or bound", merge.at)
    for inner in host.loops[host.loops.index(merge.loop) :]:
        if (mark := host.marks.get(inner)) and mark.step == "parallel":
            cause = f"threads would have to meet in each step of {loop}"
            raise refusal(f"{cause}; reorder {inner.label} to lie outside it", mark.at)
    for name, stage in merge.carried.items():
        plan = schedule.plans.get(name)
        is_same = plan and (plan.stage.buffers, plan.stage.reduction_variables) == (
            stage.buffers,
            stage.reduction_variables,
        )
        if not plan or not is_same or plan.sites != (Site(host.name, merge.loop),):
            raise refusal(
                f"{name} is carried through the steps of {host.name}'s loop {loop}, and has its place there; do not"
                " place, inline, cache_write or rfactor it",
                merge.at,
            )


def _updating(schedule: Schedule, merge: Merge) -> list[Plan]:
    host = schedule.plans[merge.host]
    level = host.loops.index(merge.loop)
    outside = replace(Site(host.name, host.loops[level - 1]) if level else host.compute, at=merge.at)
    stages = [_maximum(schedule.plans[merge.top].stage)]
    for name in [*merge.carried][1:]:
        stage = schedule.plans[name].stage
        (buffer,), (state,) = stage.buffers, stage.values
        stages.append(replace(stage, values=(Load(buffer, stage.axes) * merge.scale(name, state.dtype) + state,)))
    plans = [replace(schedule.plans[stage.name], stage=stage, store=outside) for stage in stages]
    # The host reads the factor in every row. A value that nobody stores lets the regions know of that.
    factor = merge.scale(host.name, stages[0].buffers[0].dtype)
    buffers, values = (*host.stage.buffers, Buffer(-2, "unused", factor.dtype)), (*host.stage.values, factor)
    return [*plans, replace(host, stage=replace(host.stage, buffers=buffers, values=values))]


def _maximum(stage: Stage) -> Stage:
    state, shift, _ = stage.values
    assert isinstance(state, Var)
    old_maximum, old_shift, _ = [Load(buffer, stage.axes) for buffer in stage.buffers]
    assert stage.reduction is not None
    score, factor = _unscaled(stage.reduction.terms[0])
    maximum = build.apply("max", old_maximum, state if factor is None else state * factor)
    shift = substitute(shift, {state: maximum})
    values = maximum, shift, build.apply("exp", old_shift - shift)
    return replace(stage, values=values, reduction=replace(stage.reduction, terms=(score,)))


def _unscaled(score: Expr) -> tuple[Expr, Expr | None]:
    """Rounding keeps the order of numbers, so a positive factor can wait until the maximum is known."""
    match score:
        case Op("select", (test, then, Const(masked) as otherwise)) if masked == -inf:
            then, factor = _unscaled(then)
            return build.select(test, then, otherwise), factor
        case Op("mul", (rest, Const(number) | Op("rsqrt", (Const(number),)) as factor)) if 0 < number < inf:
            return rest, factor
    return score, None
