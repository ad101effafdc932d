"""Finds the sums that can share one pass with a maximum, and checks that rescaling them changes only their rounding.

Such a sum covers the maximum's own range, and each term is linear in the weight `exp(score - maximum)`. A larger
maximum then multiplies all the terms so far by one factor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import inf, isfinite

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Const, Expr, Load, Op, Reduction, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import solve
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.walk import nodes, rewriter, substituter
from loopwright_compiler.pipeline.reducers import is_simple
from loopwright_compiler.pipeline.stage import Stage
from loopwright_compiler.schedule.placement import inlined_in
from loopwright_compiler.schedule.state import Plan, Schedule, refusal
from loopwright_runtime.errors import ScheduleError


@dataclass(frozen=True, slots=True)
class Weighted:
    """An expression that is linear in `exp(score - maximum[rows])`, and 0 unless its `guards` hold.

    `bare` is the expression without its `divisors`, which are totals of the weights, and with the maximum as it is. One
    that `is_shifted` subtracts a finite number where the maximum is -inf. One that `has_factor` may be any number.
    """

    bare: Expr
    score: Expr
    rows: tuple[Expr, ...]
    is_shifted: bool
    guards: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()
    has_factor: bool = False
    is_scaled: bool = False


@dataclass(frozen=True, slots=True)
class Terms:
    """The steps below `extent` at which the conditions hold. None of those is a bound from above."""

    extent: Expr
    conditions: tuple[Expr, ...]

    @staticmethod
    def of(reduction: Reduction, guards: Iterable[Expr] = ()) -> Terms:
        (variable,), (extent,), rest = reduction.variables, reduction.extents, []
        for part in [part for whole in (*reduction.conditions, *guards) for part in build.conjuncts(whole)]:
            if part.from_data or (last := solve(part, variable)[1]) is None:
                rest.append(part)
            else:
                extent = build.minimum(extent, last + 1)
        return Terms(extent, tuple(rest))


@dataclass(frozen=True, slots=True)
class Softmax:
    """The `host` is a weighted sum, whose finish needs the other `sums`. They all follow the maximum `top`.

    `weights` are the stages between that only these sums read. Their terms, and those stages' values, are in `parts`.
    `flat` has the sums with all other stages between written out, and `inlined` names those that nothing else reads.
    `exported` are those of `top` and `sums` that later stages read.
    """

    host: str
    top: str
    sums: tuple[str, ...]
    weights: tuple[str, ...]
    inlined: tuple[str, ...]
    exported: tuple[str, ...]
    parts: Mapping[str, Weighted]
    flat: Mapping[str, Stage]

    @property
    def rows(self) -> tuple[Expr, ...]:
        """Where the host reads the maximum."""
        return self.parts[self.host].rows


def softmax_in(schedule: Schedule, host: Plan) -> Softmax | None:
    """The softmax that `online` would accept for this host, if there is one."""
    for plan in schedule.plans.values():
        if _is_simple(plan.stage, "max") and _is_simple(host.stage, "add"):
            try:
                return recognise(schedule, host, plan)
            except ScheduleError:
                pass
    return None


def recognise(schedule: Schedule, host: Plan, top: Plan) -> Softmax:
    if schedule.pipeline.has_fixed_numerics:
        raise refusal("with fixed numerics, no sum may be rescaled, since that rounds differently; remove this step")
    if not _is_simple(top.stage, "max") or not _is_bare(top.stage):
        raise refusal(f"{top.name} must be just max(... for k in range(...)), of floats and with one `for`")
    if top.stage.results:
        raise refusal(f"{top.name} is a result, and would hold only a running value; return a copy of it")
    return _Recognition(schedule, host, top.stage).softmax()


def _is_simple(stage: Stage, operation: str) -> bool:
    reduction = stage.reduction
    if reduction is None or len(reduction.variables) != 1:
        return False
    return reduction.terms[0].dtype.is_float and is_simple(reduction.reducer, operation)


def _is_bare(stage: Stage) -> bool:
    return stage.reduction is not None and stage.values == stage.reduction.reducer.left


def _anonymous(expr: Expr) -> Expr:
    """Without the places in the text, so that equal reads are one node."""
    return rewriter(lambda node: Load(node.buffer, node.children) if isinstance(node, Load) else node)(expr)


def facts_within(stage: Stage, facts: Facts) -> Facts:
    spans = [(axis >= span.first) & (axis <= span.last) for axis, span in zip(stage.axes, stage.domain, strict=True)]
    return facts.assume(stage.live, *spans)


class _Recognition:
    def __init__(self, schedule: Schedule, host: Plan, top: Stage) -> None:
        self._schedule, self._host, self._top = schedule, host.stage, top
        self._makers: dict[Buffer, Stage] = {top.buffers[0]: top}
        """The maximum, and all the stages that depend on it."""
        for plan in schedule.plans.values():
            if not plan.stage.reads.isdisjoint(self._makers):
                self._makers.update(dict.fromkeys(plan.stage.buffers, plan.stage))
        self._after = list({stage.name: stage for stage in self._makers.values()}.values())[1:]
        self._parts: dict[str, Weighted] = {}
        self._weights: dict[str, Stage] = {}

    def softmax(self) -> Softmax:
        host, top = self._host, self._top
        if host.reduction is None:
            raise refusal(
                f"{host.name} has no reduction; absorb its weighted sum first, or apply this step to that sum"
            )
        flat = {host.name: self._flat(host)}
        for stage in reversed(self._after):
            if stage.reduction and any(not other.reads.isdisjoint(stage.buffers) for other in flat.values()):
                flat[stage.name] = self._flat(stage)
        for stage in reversed(flat.values()):
            self._parts[stage.name] = self._check_sum(stage)
        for stage in flat.values():
            self._check_finish(stage)
        inner = {*flat, top.name}
        still_read = self._read_by_others(inner)
        for stage in self._after:
            if stage.name not in still_read:
                self._try_as_weights(stage, flat)
        for name in flat:
            flat[name] = self._flat(self._schedule.plans[name].stage)
            self._parts[name] = self._check_sum(flat[name])
        weights = {stage.name for stage in self._weights.values() if self._feeds(stage, flat.values())}
        gone = [s.name for s in self._after if s.name not in {*inner, *still_read, *weights} and self._is_between(s)]
        sums = tuple(reversed(flat))[:-1]
        exported = tuple([name for name in (top.name, *sums) if name in still_read])
        for name in exported:
            self._check_export(self._schedule.plans[name].stage)
        in_order = tuple([name for name in self._weights if name in weights])
        return Softmax(host.name, top.name, sums, in_order, tuple(gone), exported, self._parts, flat)

    def _flat(self, stage: Stage) -> Stage:
        """With the pointwise stages between it and the maximum written out, but for those that stay as weights."""
        for other in reversed(self._after):
            if not other.reduction and other.name not in self._weights and not stage.reads.isdisjoint(other.buffers):
                stage = inlined_in(other, stage)
        return stage

    def _read_by_others(self, inner: set[str]) -> set[str]:
        """The stages that the results need by some way other than through these."""
        read, needed = set[Buffer](), set[str]()
        for plan in reversed(list(self._schedule.plans.values())):
            if plan.stage.results or not read.isdisjoint(plan.stage.buffers):
                needed.add(plan.name)
                read |= plan.stage.reads if plan.name not in inner else set()
        return needed

    def _is_between(self, stage: Stage) -> bool:
        return self._feeds(stage, [self._host], self._after)

    def _feeds(self, stage: Stage, readers: Iterable[Stage], through: Iterable[Stage] | None = None) -> bool:
        read = set[Buffer]().union(*[reader.reads for reader in readers])
        for other in reversed(list(self._weights.values() if through is None else through)):
            read |= set() if read.isdisjoint(other.buffers) else other.reads
        return not read.isdisjoint(stage.buffers)

    def _try_as_weights(self, stage: Stage, sums: Mapping[str, Stage]) -> None:
        """It stays a stage if it is linear by itself, needs no total, and is read only in terms."""
        if stage.reduction or len(stage.values) > 1:
            return
        finishes = [replace(self._schedule.plans[name].stage, reduction=None) for name in sums]
        if self._feeds(stage, finishes, [other for other in self._after if not other.reduction]):
            return
        flat = self._flat(stage)
        try:
            weighted = self._weighted(flat.values[0], stage.name)
        except ScheduleError:
            return
        if not weighted.divisors:
            self._weights[stage.name], self._parts[stage.name] = flat, weighted

    def _depends(self, expr: Expr) -> bool:
        return not expr.buffers.isdisjoint(self._makers)

    def _check_sum(self, stage: Stage) -> Weighted:
        top, reduction = self._top, stage.reduction
        assert reduction is not None and top.reduction is not None
        if not _is_simple(stage, "add"):
            raise refusal(f"{stage.name} must be a sum of floats with one `for`, to be rescaled as {top.name} grows")
        if stage.results and stage.name != self._host.name:
            raise refusal(f"{stage.name} is a result, and would hold only a running value; return a copy of it")
        (variable,), (term,) = reduction.variables, reduction.terms
        if not self._depends(term):
            raise refusal(f"the terms of {stage.name} do not depend on {top.name}; name the maximum that they subtract")
        weighted = self._weighted(term, stage.name)
        if any(variable in expr.variables for expr in (*weighted.rows, *weighted.divisors)):
            raise refusal(f"{stage.name} reads {top.name}, or a total, at a place that changes with {variable.label}")
        here = substituter(dict(zip((*top.axes, *top.reduction_variables), (*weighted.rows, variable), strict=True)))
        maximum = replace(top.reduction.with_parts(tuple(map(here, top.reduction.parts))), variables=(variable,))
        if _anonymous(weighted.score) is not _anonymous(maximum.terms[0]):
            raise refusal(
                f"{stage.name} subtracts {top.name} from {weighted.score}, but that is the maximum of"
                f" {maximum.terms[0]}; give the scores a stage, and read it in both"
            )
        facts = facts_within(stage, self._schedule.pipeline.facts)
        if not _are_same(Terms.of(reduction, weighted.guards), Terms.of(maximum), variable, facts):
            raise refusal(f"{stage.name} and {top.name} cover different terms; give both the same range and conditions")
        if weighted.guards and (weighted.divisors or (weighted.has_factor and stage.name != self._host.name)):
            self._check_masked(stage, weighted, Terms.of(maximum), facts)
        return weighted

    def _check_masked(self, stage: Stage, weighted: Weighted, terms: Terms, facts: Facts) -> None:
        """A term that is 0 by a conditional still counts: it is NaN if its factor is infinite, or its total is 0."""
        has_terms = not terms.conditions and proves(facts, terms.extent > 0)
        if not has_terms or stage.name != self._host.name:
            raise refusal(
                f"{stage.name} has weights that are 0 unless {weighted.guards[0]}, and those could make it NaN; write"
                " that as a condition on the terms of each sum"
            )

    def _weighted(self, expr: Expr, owner: str) -> Weighted:
        match expr:
            case Op("exp", (Op("sub", (score, shift)),)) if not self._depends(score) and (top := self._top_in(shift)):
                return Weighted(build.apply("exp", score - top[0]), score, top[0].children, top[0] is not shift)
            case Load(buffer, indices) if self._makers[buffer].name in self._weights and not any(
                map(self._depends, indices)
            ):
                stage = self._makers[buffer]
                inner, here = self._parts[stage.name], substituter(dict(zip(stage.axes, indices, strict=True)))
                rows, guards = tuple(map(here, inner.rows)), tuple(map(here, inner.guards))
                return replace(inner, bare=expr, score=here(inner.score), rows=rows, guards=guards)
            case Op("cast", (operand,)) if expr.dtype.is_float and operand.dtype.is_float:
                inner = self._weighted(operand, owner)
                if inner.has_factor and expr.dtype.bits <= operand.dtype.bits:
                    raise refusal(
                        f"{owner} rounds {operand} to {expr.dtype.name}, which might overflow before it is rescaled;"
                        " multiply after the cast"
                    )
                return replace(inner, bare=build.cast(inner.bare, expr.dtype))
            case Op("neg", (operand,)):
                inner = self._weighted(operand, owner)
                return replace(inner, bare=-inner.bare, is_scaled=True)
            case Op("select", (test, then, Const(0))) if not self._depends(test):
                inner = self._weighted(then, owner)
                return replace(
                    inner, bare=build.select(test, inner.bare, expr.children[2]), guards=(test, *inner.guards)
                )
            case Op("select", (test, Const(0) as zero, otherwise)) if not self._depends(test):
                return self._weighted(build.select(~test, otherwise, zero), owner)
            case Op("mul" | "div" as name, (left, right)):
                return self._product(name, left, right, owner)
        raise refusal(
            f"a term of {owner} must be linear in exp(score - {self._top.name}), and {expr} is not; only factors, casts"
            " and a division by the weights' total may stand around that"
        )

    def _product(self, name: str, left: Expr, right: Expr, owner: str) -> Weighted:
        is_swapped = name == "mul" and (not self._depends(left) or self._inverted_total(left) is not None)
        weights, other = (right, left) if is_swapped else (left, right)
        if not self._depends(other):
            inner = self._weighted(weights, owner)
            bare = build.apply(name, *((other, inner.bare) if is_swapped else (inner.bare, other)))
            # Weights are at most 1, and stay so.
            shrinks = isinstance(other, Const) and (abs(other.value) <= 1 if name == "mul" else abs(other.value) >= 1)
            return replace(inner, bare=bare, has_factor=inner.has_factor or not shrinks, is_scaled=True)
        divisor = self._inverted_total(other) if name == "mul" else other if self._is_total(other) else None
        if divisor is None or not self._depends(weights):
            raise refusal(
                f"a term of {owner} must be linear in exp(score - {self._top.name}), but {other} depends on"
                f" {self._top.name} too, and is not the weights' total; apply it after the sum"
            )
        inner = self._weighted(weights, owner)
        return replace(inner, divisors=(*inner.divisors, divisor))

    def _top_in(self, shift: Expr) -> tuple[Load] | None:
        """The read of the maximum, if `shift` is just that wherever it is not -inf."""
        match shift:
            case Op("select", (Op("eq", sides), Const(stand_in), top)) | Op(
                "select", (Op("invert", (Op("eq", sides),)) | Op("lt", (Const(), _) as sides), top, Const(stand_in))
            ):
                tested = {_anonymous(side) for side in sides}
                if not isfinite(stand_in) or tested != {_anonymous(top), Const(-inf, top.dtype)}:
                    return None
                shift = top
        if isinstance(shift, Load) and shift.buffer is self._top.buffers[0]:
            return None if any(index.from_data for index in shift.children) else (shift,)
        return None

    def _inverted_total(self, expr: Expr) -> Expr | None:
        match expr:
            case Op("div", (Const(1), divisor)) if self._is_total(divisor):
                return divisor
        return None

    def _is_total(self, expr: Expr) -> bool:
        """A plain sum of the weights is at least 1 if any of them counts, so it can divide before the sum or after."""
        match expr:
            case Op("max" | "add", (total, Const(least)) | (Const(least), total)):
                return 0 <= least <= 1 and self._is_total(total)
            case Load(buffer) if buffer in self._makers and _is_bare(stage := self._makers[buffer]):
                part = self._parts.get(stage.name)
                return part is not None and not part.is_scaled and not part.divisors
        return False

    def _check_finish(self, stage: Stage) -> None:
        """All that it reads must be complete when its own row is."""
        own = self._parts[stage.name]
        for node in nodes((*stage.values, *own.divisors)):
            if isinstance(node, Load) and node.buffer in self._makers:
                source, rows = self._makers[node.buffer], node.children
                if source is not self._top:
                    here = substituter(dict(zip(source.axes, rows, strict=True)))
                    rows = tuple(map(here, self._parts[source.name].rows))
                if rows != own.rows:
                    raise refusal(f"{stage.name} reads {node}, which belongs to another row than its own terms do")

    def _check_export(self, stage: Stage) -> None:
        """The host keeps the final values, so it must have exactly their points."""
        host, facts = self._host, self._schedule.pipeline.facts
        rows = stage.axes if stage is self._top else self._parts[stage.name].rows
        if self._parts[host.name].rows == host.axes and rows == stage.axes:
            facts = facts.assume(stage.live | host.live)
            ends = [(a.first, b.first) for a, b in zip(stage.domain, host.domain, strict=True)]
            ends += [(a.last, b.last) for a, b in zip(stage.domain, host.domain, strict=True)]
            is_within = proves(facts.assume(stage.live), host.live)
            covers = stage is self._top or proves(facts.assume(host.live), stage.live)
            if is_within and covers and all(_are_equal(a, b, facts) for a, b in ends):
                return
        raise refusal(
            f"{stage.name} is also needed outside {host.name}, whose points are not the same; apply this step to a"
            f" stage that has absorbed {host.name} and is the last to need {stage.name}"
        )


def _are_equal(left: Expr, right: Expr, facts: Facts) -> bool:
    left, right = _anonymous(left), _anonymous(right)
    return left is right or (facts.at_most(left, right) and facts.at_most(right, left))


def _are_same(one: Terms, other: Terms, variable: Var, facts: Facts) -> bool:
    inside = facts.assume(variable >= 0, variable < one.extent)
    first, second = [{_anonymous(c) for c in terms.conditions if not proves(inside, c)} for terms in (one, other)]
    return first == second and _are_equal(one.extent, other.extent, facts)
