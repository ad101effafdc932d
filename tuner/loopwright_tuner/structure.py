"""What the rules know of a stage: its loops' lengths, its arithmetic, and how its reads move with each loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import Final, TypeAlias

import numpy as np

from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import Buffer, Const, Expr, Fold, Load, Op, Var
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.numeric import evaluate_index
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.pipeline.stage import Pipeline, Stage

NOMINAL_SIZE: Final = 240
"""What the model takes a symbolic size to be, and a loop whose length comes from data to be a tenth of."""

_SHORTEST_GROUP: Final = 8
_INSTRUCTIONS: Final = {
    "div": 8, "sqrt": 10, "rsqrt": 18, "floordiv": 8, "mod": 10, "exp": 13, "log": 18, "log1p": 22, "tanh": 18,
    "erf": 20, "sigmoid": 22, "sin": 30, "cos": 30, "pow": 4, "min": 2, "max": 2, "bitcast": 0,
    "minimum": 5, "maximum": 5,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Span:
    centre: float
    length: float


Region: TypeAlias = Mapping[Var, Span]
"""A typical box of a stage's points. A variable that is left out runs whole."""


@dataclass(frozen=True, slots=True, eq=False)
class Index:
    """An index as a straight line through the middle of the stage's domain."""

    expr: Expr
    centre: float
    slopes: Mapping[Var, float]


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    buffer: Buffer
    indices: tuple[Index, ...]
    variables: frozenset[Var]

    @property
    def is_gathered(self) -> bool:
        return any(index.expr.from_data for index in self.indices)


def instructions(exprs: Iterable[Expr], moving: Iterable[Var]) -> float:
    """Roughly the instructions for the arithmetic that changes with `moving`. A product rides on the sum after it."""
    every = [node for node in nodes(exprs) if not node.variables.isdisjoint(moving)]
    operations = [node for node in every if isinstance(node, Op) and node.dtype is not INDEX and node.from_data]
    fused = sum(
        node.name == "add" and any(isinstance(c, Op) and c.name == "mul" for c in node.children) for node in operations
    )
    return (
        sum(_INSTRUCTIONS.get(node.name, 1) for node in operations)
        - fused
        + 30 * sum(isinstance(n, Fold) for n in every)
    )


class Profile:
    def __init__(self, stage: Stage, pipeline: Pipeline) -> None:
        self.stage, self._pipeline = stage, pipeline
        self._middle = {size: pipeline.typical.get(size, NOMINAL_SIZE) for size in pipeline.sizes}
        self.extents: dict[Var, int] = {}
        self.fixed = {
            axis for axis, span in zip(stage.axes, stage.domain, strict=True) if isinstance(span.extent, Const)
        }
        """The axes whose extent is certain, and not just nominal."""
        self.whole: dict[Var, Span] = {}
        self.lengths = dict(zip(stage.reduction_variables, stage.expressions, strict=False))
        spans = dict(zip(stage.axes, stage.domain, strict=True)) | {
            v: Interval.of_extent(n) for v, n in self.lengths.items()
        }
        for variable, span in spans.items():
            extent = self.extents[variable] = max(self.number(span.extent), 1)
            self._middle[variable] = self.number(span.first) + extent // 2
            self.whole[variable] = Span(self._middle[variable], extent)
        facts = Iterations(spans, pipeline.facts).facts
        self.longest = {variable: facts.upper(length) for variable, length in self.lengths.items()}
        """A constant bound on each reduction loop, or infinity."""
        self.points = prod(self.extents[axis] for axis in stage.axes)
        self.terms = prod(self.extents[variable] for variable in self.lengths)

    @property
    def is_ordered(self) -> bool:
        """Whether fixed numerics keep lanes, threads and partial results from dividing its terms."""
        return self.stage.reduction is not None and self.stage.reduction.reducer.is_ordered

    def lengths_of(self, region: Region) -> dict[Var, float]:
        return {axis: round(region[axis].length) for axis in self.stage.axes}

    def reuse(self, access: Access) -> int:
        """How many of the stage's points read each element."""
        return prod(self.extents[axis] for axis in self.stage.axes if axis not in access.variables)

    def number(self, expr: Expr) -> int:
        """The value of an index in the middle of the domain."""
        if isinstance(expr, Const):
            return int(expr.value)
        if expr.from_data:
            return NOMINAL_SIZE // 10
        return int(evaluate_index(expr, {variable: self._middle.get(variable, 0) for variable in expr.variables}))

    def along(self, expr: Expr, variable: Var, steps: Iterable[int]) -> list[int]:
        """The values of an index that is not from data, at some steps from the middle."""
        values: dict[Var, object] = {other: self._middle.get(other, 0) for other in expr.variables}
        values[variable] = self._middle[variable] + np.array(list(steps))
        return [int(value) for value in evaluate_index(expr, values)]

    @cached_property
    def work(self) -> float:
        """The instructions for one term of the reduction or, without one, for one point."""
        reduction = self.stage.reduction
        if reduction is None:
            return instructions(self.stage.values, self.stage.axes[-1:])
        is_product = isinstance(term := reduction.terms[0], Op) and term.name == "mul"
        terms = instructions([*reduction.terms, *reduction.conditions], reduction.variables)
        reducer = reduction.reducer
        return max(terms + instructions(reducer.advance, (*reducer.left, *reducer.right)) - is_product, 1)

    @cached_property
    def accesses(self) -> list[Access]:
        loads = {(node.buffer, node.children): node for node in nodes(self.stage.expressions) if isinstance(node, Load)}
        return [
            Access(
                load.buffer,
                tuple(map(self._index, load.children)),
                load.variables.intersection(self.extents).difference(self._groups_in(load)),
            )
            for load in loads.values()
        ]

    @cached_property
    def groups(self) -> dict[Var, int]:
        """The axes along which some operand changes only once in so many steps, as in a convolution with groups.

        A tile that divides that number shares the operand, so its access counts as not moving with the axis.
        """
        groups: dict[Var, int] = {}
        for load in [node for node in nodes(self.stage.expressions) if isinstance(node, Load)]:
            groups |= {axis: gcd(length, groups.get(axis, 0)) for axis, length in self._groups_in(load).items()}
        return {axis: length for axis, length in groups.items() if length < self.extents[axis]}

    def _groups_in(self, load: Load) -> dict[Var, int]:
        groups: dict[Var, int] = {}
        for axis in self.stage.axes if self.lengths and not any(index.from_data for index in load.children) else ():
            users = [node for node in nodes([load]) if axis in set(node.children)]
            match users:
                case [Op("floordiv", (_, Const(length)))] if length % _SHORTEST_GROUP == 0:
                    groups[axis] = int(length)
        return groups

    def _index(self, expr: Expr) -> Index:
        variables = [variable for variable in self.extents if variable in expr.variables]
        if expr.from_data:
            return Index(expr, 0, dict.fromkeys(variables, 1.0))
        slopes: dict[Var, float] = {}
        for variable in variables:
            reach = max(self.extents[variable] // 4, 1)
            before, after = self.along(expr, variable, (-reach, reach))
            slopes[variable] = (after - before) / (2 * reach)
        return Index(expr, self.number(expr), slopes)

    def reach(self, accesses: Iterable[Access], region: Region) -> list[list[tuple[float, float]]]:
        """For each access, the ends of what each of its indices covers over a region of this stage."""

        def ends(index: Index) -> tuple[float, float]:
            centre, radius = index.centre, 0.0
            for variable, slope in index.slopes.items():
                span = region.get(variable) or self.whole[variable]
                centre += slope * (span.centre - self._middle[variable])
                radius += abs(slope) * (span.length - 1) / 2
            return centre - radius, centre + radius

        return [[ends(index) for index in access.indices] for access in accesses]


@lru_cache(maxsize=512)
def profile_of(stage: Stage, pipeline: Pipeline) -> Profile:
    return Profile(stage, pipeline)


def hull(reached: list[list[tuple[float, float]]], shape: Iterable[int]) -> list[Span]:
    spans: list[Span] = []
    for axis, extent in enumerate(shape):
        first, last = min(ends[axis][0] for ends in reached), max(ends[axis][1] for ends in reached)
        spans.append(Span((first + last) / 2, min(last - first + 1, extent)))
    return spans


class Graph:
    """The stages that a result needs, who reads them, and the shape of every buffer."""

    def __init__(self, stages: Iterable[Stage], pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.profiles: dict[str, Profile] = {}
        self._readers: dict[Buffer, list[Profile]] = {}
        self.makers: dict[Buffer, Profile] = {}
        for stage in reversed(list(stages)):
            if stage.results or any(buffer in self._readers for buffer in stage.buffers):
                profile = self.profiles[stage.name] = profile_of(stage, pipeline)
                self.makers.update(dict.fromkeys(stage.buffers, profile))
                for buffer in stage.reads:
                    self._readers.setdefault(buffer, []).append(profile)
        self.constants = set(pipeline.constants)
        """The constant inputs, and the stages that can be computed from them once and for all."""
        for profile in list(self.profiles.values())[::-1] if pipeline.constants else []:
            stage = profile.stage
            if stage.reads <= self.constants and not stage.results and not any(map(stage.uses, pipeline.scalars)):
                self.constants.update(stage.buffers)
        self._inputs = {tensor.buffer: tensor.shape for tensor in pipeline.inputs}

    def readers_of(self, buffer: Buffer) -> list[Profile]:
        return self._readers.get(buffer, [])

    def readers(self, profile: Profile) -> list[Profile]:
        return list(dict.fromkeys([r for buffer in profile.stage.buffers for r in self.readers_of(buffer)]))

    def shape(self, buffer: Buffer) -> list[int]:
        if maker := self.makers.get(buffer):
            return [maker.extents[axis] for axis in maker.stage.axes]
        return [max(next(iter(self.profiles.values())).number(extent), 1) for extent in self._inputs[buffer]]

    def region(self, profile: Profile, regions: Mapping[str, Region]) -> Region:
        """What a stage must cover while its readers cover their `regions`."""
        stage = profile.stage
        reached = [
            ends
            for reader in self.readers(profile)
            for ends in reader.reach(
                [a for a in reader.accesses if a.buffer in stage.buffers], regions[reader.stage.name]
            )
        ]
        return dict(zip(stage.axes, hull(reached, [profile.extents[axis] for axis in stage.axes]), strict=True))
