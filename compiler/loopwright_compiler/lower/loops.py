"""One stage's loops over one region: their variables, their extents, and the guards that they need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final, Literal, TypeAlias

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import ONE, ZERO, Const, Expr, Load, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import nodes, substituter
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.lower.cores.teams import digits_of
from loopwright_compiler.lower.operands import by_fused_loops
from loopwright_compiler.lower.place import Place
from loopwright_compiler.pipeline.stage import Numbering, Stage
from loopwright_compiler.schedule.numerics import require_fixed_order
from loopwright_compiler.schedule.order import keeps_order, require_safe_order
from loopwright_compiler.schedule.state import Fuse, Mark, Plan, Relation, Split, refusal
from loopwright_compiler.schedule.tensorize import DOT_TERMS, dot_factors
from loopwright_compiler.schedule.unfold import Unfolding, highest
from loopwright_runtime.dtypes import BOOL

Kind: TypeAlias = Literal["serial", "parallel", "unrolled", "lanes", "bound"]

LONGEST_UNROLL: Final = 1024
_VECTORS_UNROLLED: Final = 4
_VECTORS_UNROLLED_IN_REDUCTION: Final = 16
_TURNS_UNROLLED: Final = 16


@dataclass(frozen=True, slots=True)
class Loop:
    """`variable` runs from 0 up to `stop`. `site` is the schedule's loop that stages attach to here."""

    variable: Var
    stop: Expr
    kind: Kind
    reduces: bool
    site: Var | None
    mark: Mark | None
    width: int = 1
    lane: Expr | None = None
    """The one step that a thread takes, in a tile that is dealt out to its team."""


@dataclass(frozen=True, slots=True)
class Guard:
    """One that `counts_term` picks terms of the reduction; any other picks points of the stage.

    If it holds one of the schedule's variables below its extent, that is `variable`.
    """

    condition: Expr
    counts_term: bool = False
    variable: Var | None = None


@dataclass(frozen=True, slots=True)
class Binding:
    variable: Var
    value: Expr
    stop: Expr


def native_lanes(stage: Stage, vector_bytes: int) -> int:
    """As many as fill a register with the type that the stage mostly computes in."""
    if stage.reduction:
        dtypes = [stage.reduction.terms[0].dtype]
    else:
        dtypes = [node.dtype for node in nodes(stage.values) if isinstance(node, Load | Op)]
    dtypes = [dtype for dtype in dtypes if dtype is not INDEX and dtype is not BOOL]
    widths = [max(dtype.bytes, 4) for dtype in dtypes if dtype.is_float] or [min(dtype.bytes, 4) for dtype in dtypes]
    return max(vector_bytes // max(widths, default=4), 1)


class StageLoops:
    """A vectorized loop becomes a loop over vectors, in its place, and a loop over lanes, innermost of all."""

    def __init__(
        self,
        plan: Plan,
        region: Box,
        place: Place,
        numbering: Numbering,
        *,
        vector_bytes: int,
        block_threads: int | None,
        team: int | None,
    ) -> None:
        self.plan, self._numbering, self._team = plan, numbering, team
        stage, facts = plan.stage, place.facts
        self._axes = dict(zip(stage.axes, region, strict=True))
        self._reductions = dict(zip(stage.reduction_variables, stage.expressions, strict=False))
        self._relations: list[Relation] = list(plan.relations)
        self._facts = facts
        self._values: dict[Var, Expr] = {}
        self._digits: set[Var] = set()
        self._unfolding = self._unfold()
        self.plan, self.fused = by_fused_loops(plan, region, facts)
        require_safe_order(plan, self._unfolding, plan.loops, plan.reordered_at)
        leaves = self._leaves(vector_bytes, block_threads)
        if len(self._relations) > len(plan.relations):
            self._unfolding = self._unfold()
        reducing = [leaf.variable for leaf in leaves if leaf.reduces and leaf.kind not in ("lanes", "bound")]
        self.in_order = keeps_order(stage.reduction_variables, self._relations, reducing)
        """Whether each accumulator meets its terms in the order of the text."""
        require_fixed_order(plan, keeps_order=self.in_order)
        self._named: dict[Var, Var] = {}
        self.bindings: list[Binding] = []
        self._leaf_order = [leaf.variable for leaf in leaves]
        self._name_variables(leaves, place, substitutes_fused=block_threads is not None)
        roots = {axis: span.first + self._values[axis] for axis, span in self._axes.items()}
        self.point = tuple(roots.values())
        """The stage's indices."""
        self.lowered = substituter(roots | {root: self._values[root] for root in (*self._reductions, *self.fused)})
        """Turns an expression of the stage's own variables into one of these loops."""
        self.loops = [self._loop(leaf, level, facts) for level, leaf in enumerate(leaves)]
        # Only a fragment's region may start before its domain.
        floors = zip(stage.axes, self.point, stage.domain, strict=True) if plan.roles else ()
        self.guards = [Guard(at >= span.first, False, axis) for axis, at, span in floors if span.first is not ZERO]
        self.guards += [
            Guard(part, not self._unfolding.made_from[variable].isdisjoint(self._reductions), variable)
            for variable in self._unfolding.guarded
            if variable not in self._digits
            for part in build.conjuncts(self._values[variable] < self.lowered(self._unfolding.extents[variable]))
        ]

    def _unfold(self) -> Unfolding:
        return Unfolding(self._axes, self._reductions, self._relations, self._facts)

    def _longest(self, loop: Var) -> float:
        extent = self._unfolding.extents[loop]
        return self._unfolding.facts_on(extent).upper(extent)

    def _split(self, whole: Var, factor: int, label: str, mark: Mark) -> tuple[Var, Var]:
        outer, inner = Var(-1 - 2 * len(self._relations), whole.label), Var(-2 - 2 * len(self._relations), label)
        self._relations.append(Split(whole, outer, inner, factor, False, mark.at))
        return outer, inner

    def _leaves(self, vector_bytes: int, block_threads: int | None) -> list[Loop]:
        plan = self.plan
        leaves: list[Loop] = []
        lanes: list[Loop] = []
        for loop in plan.loops:
            mark, reduces, extent = plan.marks.get(loop), loop in plan.reducing, self._unfolding.extents[loop]
            leaf, kind = loop, _kind(mark)
            if mark and mark.role:
                # An instruction's rows and columns are accumulators, so they come inside its terms.
                (lanes if mark.instruction and not reduces else leaves).extend(self._dealt(loop, mark))
                continue
            if mark and mark.step == "tensorize":
                self._check_instruction(loop, mark)
            if mark and (mark.step == "vectorize" or mark.lanes):
                longest = self._longest(loop)
                width = mark.lanes or native_lanes(plan.stage, vector_bytes)
                if longest < width:
                    width = min(1 << max(int(longest) - 1, 0).bit_length(), width)
                leaf, lane = self._split(loop, width, f"{loop.label}.lane", mark)
                lanes.append(Loop(lane, extent, "lanes", reduces, None, mark, width))
                holds_accumulators = not reduces and any(other.reduces for other in leaves)
                few = _VECTORS_UNROLLED_IN_REDUCTION if holds_accumulators else _VECTORS_UNROLLED
                kind = "unrolled" if longest <= few * width and mark.step == "vectorize" else kind
            if mark and mark.step == "cooperate":
                turn, leaf = self._split(leaf, block_threads or 1, f"{loop.label}.thread", mark)
                is_short = self._longest(loop) <= _TURNS_UNROLLED * (block_threads or 1) * (mark.lanes or 1)
                turns: Kind = "unrolled" if is_short and not plan.stage.reduction else "serial"
                leaves.append(Loop(turn, extent, turns, False, None, None))
            leaves.append(Loop(leaf, extent, kind, reduces, loop, mark))
        return leaves + lanes

    def _dealt(self, loop: Var, mark: Mark) -> list[Loop]:
        """A loop of a team's tile, as its digits: first those that the thread's lane gives, then its own."""
        assert self._team is not None
        reduces, places = loop in self.plan.reducing, digits_of(loop, mark, self._longest(loop), self._team)
        if not places:
            return [Loop(loop, ONE, "unrolled", reduces, None, mark)]
        leaves: list[Loop] = []
        rest = loop
        for place in places:
            label = f"{loop.label}.{place.label}"
            rest, digit = self._split(rest, place.radix, label, mark)
            self._digits.update((rest, digit))
            kind: Kind = "unrolled" if place.lane is None else "bound"
            leaves.insert(0, Loop(digit, Const(place.radix), kind, reduces, None, mark, lane=place.lane))
        self._values[rest] = ZERO
        return sorted(leaves, key=lambda leaf: leaf.lane is None)

    def _check_instruction(self, loop: Var, mark: Mark) -> None:
        """Later steps may have moved its loops, and only now is the length known."""
        plan = self.plan
        vector = plan.marks.get(plan.loops[-2])
        if (
            plan.loops[-1] is not loop
            or vector is None
            or vector.at != mark.at
            or not dot_factors(plan.stage.reduction)
        ):
            cause = f"a later step breaks up the loops of this instruction, or changes what {plan.name} multiplies"
            raise refusal(f"{cause}; tensorize last", mark.at)
        if self._longest(loop) > DOT_TERMS:
            cause = f"the instruction adds {DOT_TERMS} terms, and {loop.label} may have more steps"
            raise refusal(f"{cause}; split it by {DOT_TERMS}, and use the inner loop", mark.at)

    def _name_variables(self, leaves: list[Loop], place: Place, *, substitutes_fused: bool) -> None:
        """Gives each variable of the unfolding a value, in terms of new loops and named parts of fused ones."""
        in_scope = {loop.variable.label for loop in place.loops}
        # A part of a fused loop is named right after the last loop that it depends on.
        levels = {leaf.variable: level for level, leaf in enumerate(leaves)}
        parts: dict[int, list[Var]] = {}
        for relation in reversed(self._relations):
            level = max(levels.get(product, 0) for product in relation.products)
            levels.update(dict.fromkeys(relation.sources, level))
            if not isinstance(relation, Fuse) or substitutes_fused or leaves[level].kind not in ("serial", "parallel"):
                continue
            if all(self._unfolding.steps[part].variables.isdisjoint(self._axes) for part in relation.parts):
                parts.setdefault(level, []).extend(relation.parts)
        for level, leaf in enumerate(leaves):
            for variable in (leaf.variable, *parts.get(level, ())):
                label = variable.label if variable.label not in in_scope else f"{self.plan.name}.{variable.label}"
                in_scope.add(label)
                self._values[variable] = self._named[variable] = self._numbering.variable(label)
        definitions = list(reversed(self._unfolding.definitions.items()))
        # The steps of a reduction's loops may depend on the axes, so those come first.
        definitions.sort(key=lambda entry: self._unfolding.made_from[entry[0]].isdisjoint(self._axes))
        for variable, definition in definitions:
            axes = {axis: span.first + self._values[axis] for axis, span in self._axes.items() if axis in self._values}
            value = substituter(self._values | axes)(definition)
            if variable in self._named:
                self.bindings.append(Binding(self._named[variable], value, self._unfolding.steps[variable]))
            else:
                self._values[variable] = value
        self.bindings.sort(key=lambda binding: binding.variable.id)

    def _loop(self, leaf: Loop, level: int, facts: Facts) -> Loop:
        variable, extent = self._named[leaf.variable], self._unfolding.extents[leaf.variable]
        if leaf.mark and leaf.mark.role:
            return replace(leaf, variable=variable)
        stop: Expr | None = self.lowered(extent)
        assert stop is not None
        if any(variable.id <= other.id < self._numbering.next_id for other in stop.variables):
            stop = highest(extent, Iterations(self.ranges(level - 1, facts), facts))
        if leaf.mark and leaf.mark.step == "tensorize":
            stop = ONE  # The instruction does the work of all the steps.
        if stop is None:
            vector = next(
                (mark.at for mark in self.plan.marks.values() if mark.step == "vectorize" or mark.lanes), None
            )
            raise refusal(
                f"the length of {self.plan.name}'s loop {leaf.variable.label} is read from a tensor, at a place that"
                " changes in the loops or vector lanes inside it; keep those loops outside it, and vectorize another",
                self.plan.reordered_at or vector,
            )
        return Loop(variable, stop, leaf.kind, leaf.reduces, leaf.site, leaf.mark, leaf.width)

    def value(self, variable: Var) -> Expr:
        """One of the schedule's variables, in terms of these loops."""
        return self._values[variable]

    def roots(self, variable: Var) -> frozenset[Var]:
        return self._unfolding.made_from[variable]

    def of_whole_tiles(self, guards: Sequence[Guard]) -> list[Guard]:
        """The guards without those that only repeat, for the parts of a split, what holds for the whole."""
        splits = [relation for relation in self._relations if isinstance(relation, Split)]
        implied = {split.outer for split in splits}
        factors = {split.inner: split.factor for split in splits if not split.nparts}
        return [
            replace(guard, condition=self._values[variable] < factors[variable]) if variable in factors else guard
            for guard in guards
            if (variable := guard.variable) not in implied
        ]

    def ranges(self, level: int, facts: Facts) -> Mapping[Var, Interval]:
        """What the stage's own variables cover in one step of the loop at this level."""
        inner = self._leaf_order[level + 1 :]
        limit = self._named[inner[0]].id if inner else self._numbering.next_id
        fixed = {variable: named for variable, named in self._named.items() if named.id < limit}
        return self._unfolding.ranges(fixed, facts, self.fused)

    def longest(self, loop: Loop, facts: Facts) -> int:
        """The constant bound of an unrolled loop."""
        ceiling = facts.upper(simplify(loop.stop, facts))
        if ceiling > LONGEST_UNROLL:
            length = f"takes up to {ceiling} steps" if isinstance(ceiling, int) else "has no constant bound"
            raise refusal(
                f"{self.plan.name}'s loop {loop.variable.label} {length}, and at most {LONGEST_UNROLL} steps can be"
                " unrolled; split it, and unroll the inner loop",
                loop.mark.at if loop.mark else None,
            )
        return max(int(ceiling), 1)


def _kind(mark: Mark | None) -> Kind:
    if mark is None or mark.step == "vectorize":
        return "serial"
    if mark.step == "parallel":
        return "parallel"
    return "bound" if mark.is_concurrent and not mark.is_virtual else "unrolled"
