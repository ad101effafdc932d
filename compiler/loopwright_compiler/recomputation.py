"""Estimates how many times over a schedule computes each stage, from a sample of the lowered nest's iterations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import ZERO, Buffer, Expr, Fold, Load, Op, Var
from loopwright_compiler.ir.numeric import Array, evaluate_index
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    THREAD_INDICES,
    AllReduce,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Produce,
    Stmt,
    Store,
    children,
)
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import Position
from loopwright_compiler.lower.passes import OUTLINE, lower
from loopwright_compiler.lower.program import Machine, Program
from loopwright_compiler.lower.sites import describe
from loopwright_compiler.pipeline.stage import Pipeline, Stage
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.state import Schedule
from loopwright_compiler.variants import lower_variants

THRESHOLD: Final = 8
"""Overlapping tiles stay well under this. A 3x3 stencil's input, computed anew for each point, is over it."""

NOMINAL_SIZE: Final = 256

_SAMPLES: Final = 1 << 14
_COSTLY: Final = frozenset({"exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos", "pow", "sqrt", "rsqrt"})


@dataclass(frozen=True, slots=True)
class Recomputation:
    """`assumed` gives values to the symbolic sizes. `position` is that of the schedule's step that placed the stage."""

    stage: str
    times: float
    assumed: Mapping[str, int]
    advice: str
    position: Position | None

    @property
    def message(self) -> str:
        sizes = ", ".join([f"{name}={value}" for name, value in self.assumed.items()])
        where = f" (at {sizes})" if sizes else ""
        return f"{self.stage} is computed about {float(f'{self.times:.2g}'):,.0f} times over{where}; {self.advice}"


@deep_recursion()
def find_recomputation(
    problem: Problem, text: str, machine: Machine, threshold: float = THRESHOLD
) -> list[Recomputation]:
    """The stages that are computed at least `threshold` times over, but for copies and cheap inlined stages."""
    _, variants = lower_variants(problem, text, lambda schedule: lower(schedule, machine, OUTLINE))
    return [found for variant in variants for found in _recomputed(variant.schedule, variant.program, threshold)]


def _recomputed(schedule: Schedule, program: Program, threshold: float) -> list[Recomputation]:
    sizes = _nominal_sizes(schedule.pipeline)
    if sizes is None:
        return []
    start = _Sample({size: np.array([value]) for size, value in sizes.items()}, np.ones(1), np.ones(1))
    census = _Census(schedule)
    for routine in (program.prepare, program.run):
        census.visit(routine.body, start)
    stages = {stage.name: stage for stage in (*schedule.pipeline.stages, *[p.stage for p in schedule.plans.values()])}
    times = _times_computed(schedule, census.points, start)
    assumed = {size.label: value for size, value in sizes.items()}
    found = []
    for name, stage in stages.items():
        if times.get(name, 0) < threshold:
            continue
        if name in schedule.inlined and _is_costly(stage):
            advice = "inlining repeats it at each read, so give it a place with compute_at or compute_root"
            found.append(Recomputation(name, times[name], assumed, advice, schedule.inlined[name]))
        elif name in schedule.plans and not _is_repeated_by_design(schedule, stage):
            site = schedule.plans[name].compute
            advice = f"compute it further out than {describe(site)}, or reuse its values with store_at or store_root"
            found.append(Recomputation(name, times[name], assumed, advice, site.at))
    return found


def _is_repeated_by_design(schedule: Schedule, stage: Stage) -> bool:
    """Each block fills its own tiles, with their padding, and an online softmax updates its sums at every step."""
    is_added = all(stage.name != written.name for written in schedule.pipeline.stages)
    is_carried = any(stage.name in merge.carried for merge in schedule.merges)
    return _is_copy(stage) or (is_added and not _is_costly(stage)) or is_carried


def _is_copy(stage: Stage) -> bool:
    return not stage.reduction and all(isinstance(v, Load) and v.children == stage.axes for v in stage.values)


def _is_costly(stage: Stage) -> bool:
    return stage.reduction is not None or any(
        isinstance(node, Fold) or (isinstance(node, Op) and node.name in _COSTLY) for node in nodes(stage.values)
    )


def _nominal_sizes(pipeline: Pipeline) -> dict[Var, int] | None:
    """Of some powers of two that the operator accepts, those nearest the nominal size. None if it accepts none."""
    random = np.random.default_rng(0)
    shifts = random.integers(-8, 3, (_SAMPLES, len(pipeline.sizes))) * random.uniform(size=(_SAMPLES, 1))
    shifts = shifts.round()[np.argsort(np.square(shifts.round()).sum(axis=1), kind="stable")]
    values = dict(zip(pipeline.sizes, (NOMINAL_SIZE * 2.0**shifts).astype(np.int64).T, strict=True))
    values |= {size: np.full(_SAMPLES, value) for size, value in pipeline.typical.items() if value < 2**24}
    allowed = np.ones(_SAMPLES, bool)
    for condition in (pipeline.has_work, *[requirement.condition for requirement in pipeline.requirements]):
        allowed &= evaluate_index(condition, values)
    return {size: int(column[allowed.argmax()]) for size, column in values.items()} if allowed.any() else None


@dataclass(frozen=True, slots=True)
class _Sample:
    """Some iterations of a nest. Each stands for `steps` of them, and for `points` of the stage being produced."""

    values: Mapping[Var, Array]
    steps: Array
    points: Array

    def value(self, expr: Expr) -> Array | None:
        """None for one that depends on data."""
        if expr.buffers or not expr.variables <= self.values.keys():
            return None
        return np.broadcast_to(evaluate_index(expr, self.values), self.steps.shape)

    def pick(self, chosen: Array) -> _Sample:
        values = {variable: value[chosen] for variable, value in self.values.items()}
        return _Sample(values, self.steps[chosen], self.points[chosen])

    def where(self, condition: Expr) -> _Sample:
        match condition:
            case Op("or", (usual, Op("isnan"))):  # Such as an online softmax's second pass, which is rare.
                condition = usual
        holds = self.value(condition)
        return self if holds is None else self.pick(holds)

    def named(self, variable: Var, value: Array | None) -> _Sample:
        return self if value is None else replace(self, values={**self.values, variable: value})

    def inside(self, variable: Var, start: Expr, stop: Expr, *, reduces: bool = False) -> _Sample:
        """Takes every step of a loop while there is room, and then one from each of some equal parts of it."""
        first, extent = self.value(start), self.value(stop - start)
        if first is None or extent is None or not len(extent):
            return self
        parts = np.clip(extent, 0, max(1, _SAMPLES // len(extent)))
        chosen = np.repeat(np.arange(len(parts)), parts)
        part = np.arange(len(chosen)) - (np.cumsum(parts) - parts)[chosen]
        inner, length = self.pick(chosen), extent[chosen] / parts[chosen]
        offset = (part + np.random.default_rng(abs(variable.id)).uniform(size=len(chosen))) * length
        points = inner.points / parts[chosen] if reduces else inner.points * length
        return _Sample(
            {**inner.values, variable: first[chosen] + offset.astype(np.int64)}, inner.steps * length, points
        )

    def across(self, stage: Stage, *, terms: bool = False) -> float:
        """The number of points in the stage's domain, or of the `terms` that they combine."""
        sample = self
        for axis, span in zip(stage.axes, stage.domain, strict=True):
            sample = sample.inside(axis, span.first, span.last + 1)
        for variable, extent in zip(stage.reduction_variables if terms else (), stage.expressions, strict=False):
            sample = sample.inside(variable, ZERO, extent)
        return float(sample.steps.sum())


class _Census:
    """Counts the `points` that each stage stores. A reduction may store a point from several statements."""

    def __init__(self, schedule: Schedule) -> None:
        self.points: dict[str, float] = defaultdict(float)
        self._stages: dict[Buffer, str] = {}
        for name, plan in schedule.plans.items():
            self._stages |= dict.fromkeys([*plan.stage.buffers, *[result for _, result in plan.stage.results]], name)

    def visit(self, statement: Stmt, sample: _Sample) -> None:
        match statement:
            case Store(writes):
                for stage in {self._stages[write.buffer] for write in writes if write.buffer in self._stages}:
                    self.points[stage] = max(self.points[stage], float(sample.points.sum()))
            case If(condition, then, otherwise):
                self.visit(then, sample.where(condition))
                self.visit(otherwise, sample.where(~condition))
                return
            case For(variable, start, stop):
                sample = sample.inside(variable, start, stop, reduces=statement.reduces)
            case Lanes(variable, _, count):
                sample = sample.inside(variable, ZERO, count)
            case Let(variable, value):
                sample = sample.named(variable, sample.value(value))
            case Launch(grid, block):
                for index, extent in zip((*THREAD_INDICES, *BLOCK_INDICES), (*block, *grid), strict=True):
                    sample = sample.inside(index, ZERO, extent)
            case Produce(_, body):
                # Threads that share a reduction compute its point once, though each may keep a copy.
                is_first = np.prod([sample.values[axis] == 0 for axis in set(_reduction_axes(body))], axis=0)
                sample = replace(sample, points=sample.steps * is_first)
        for child in children(statement):
            self.visit(child, sample)


def _reduction_axes(statement: Stmt) -> Iterator[Var]:
    """Those along which threads combine a value that they go on to store, and not just a vote."""
    if isinstance(statement, AllReduce):
        yield from statement.axes
    elif not isinstance(statement, Produce):
        parts = list(children(statement))
        for child in parts[:-1] if parts and isinstance(parts[-1], AllReduce) else parts:
            yield from _reduction_axes(child)


def _times_computed(schedule: Schedule, points: Mapping[str, float], start: _Sample) -> dict[str, float]:
    """An inlined stage is computed once for each read of it."""
    times = {name: points.get(name, 0) / max(start.across(plan.stage), 1) for name, plan in schedule.plans.items()}
    stages = schedule.pipeline.stages
    for stage in reversed([stage for stage in stages if stage.name in schedule.inlined]):
        reads = [
            times.get(reader.name, 0) * _reads(stage, reader, start, is_inlined=reader.name in schedule.inlined)
            for reader in stages
            if not reader.reads.isdisjoint(stage.buffers)
        ]
        times[stage.name] = sum(reads) / max(start.across(stage), 1)
    return times


def _reads(stage: Stage, reader: Stage, start: _Sample, *, is_inlined: bool) -> float:
    """Copies of an inlined reader share most of their reads, so only one read of each is counted."""

    def places(exprs: tuple[Expr, ...]) -> int:
        found = {node.children for node in nodes(exprs) if isinstance(node, Load) and node.buffer in stage.buffers}
        return min(len(found), 1) if is_inlined else len(found)

    in_terms = places(reader.reduction.parts) * start.across(reader, terms=True) if reader.reduction else 0
    return in_terms + places(reader.values) * start.across(reader)
