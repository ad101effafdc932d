"""The step that gives one factor of a stage's product a stage of its own, laid out by the product's loops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import TRUE, Expr, Load, Op, Reduction, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import rewriter, substituter, with_children
from loopwright_compiler.pipeline.stage import Numbering, Stage, Tensor
from loopwright_compiler.schedule.numerics import out_of_order
from loopwright_compiler.schedule.state import Fuse, Plan, Relation, Schedule, Split, listed, refusal
from loopwright_compiler.schedule.teams import half_factors, in_half
from loopwright_compiler.schedule.unfold import Unfolding, highest
from loopwright_runtime.dtypes import BF16, F16

ROW_BYTES: Final = 32
"""Rows are lengthened with zeros to a multiple of this, so that a copy at the root is aligned whatever its source."""


def cache_operand(
    schedule: Schedule, plan: Plan, names: tuple[str, ...], source: Plan | Tensor, *loops: Var
) -> Schedule:
    if plan.stage.reduction is None:
        raise refusal(f"{plan.name} has no reduction, so it has no operands; use cache_read")
    if not loops or len(set(loops)) < len(loops):
        raise refusal(f"cache_operand takes what to cache, then loops of {plan.name} ({listed(plan.loops)}), each once")
    for loop in loops:
        if loop in plan.reducing and loop not in plan.stage.reduction_variables:
            plan = _with_one_variable(schedule, plan, loop)
    operand = _Operand(schedule, plan, loops)
    factor = operand.factor(source)
    numbering = Numbering(schedule.next_id)
    stage = operand.stage(names[0], factor, numbering)
    read = build.cast(Load(stage.buffers[0], operand.indices), factor.dtype)
    assert plan.stage.reduction is not None
    terms = tuple([_with_factor(term, factor, read) for term in plan.stage.reduction.terms])
    host = replace(plan, stage=_as_whole_product(plan.stage, replace(plan.stage.reduction, terms=terms)))
    axes = {name: stage.axes[loops.index(loop)] for name, loop in plan.names.items() if loop in loops}
    cache = replace(Plan.plain(stage), names=axes, scope="shared", scope_at=schedule.at)
    plans = [new for old in schedule.plans.values() for new in ((cache, host) if old.name == plan.name else (old,))]
    return replace(schedule.with_plans(plans), next_id=numbering.next_id)


def picks_points(reduction: Reduction, condition: Expr) -> bool:
    """Whether a condition on terms holds for all of a point's or for none, as in `sum(...) if j <= i else -inf`."""
    return not condition.from_data and condition.variables.isdisjoint(reduction.variables)


def _as_whole_product(stage: Stage, reduction: Reduction) -> Stage:
    """Operands can be read anywhere. Once the terms read nothing else, a point with none can ignore its total."""
    picking = [condition for condition in reduction.conditions if picks_points(reduction, condition)]
    is_safe = all(buffer.zero_from is not None for term in reduction.terms for buffer in term.buffers)
    if not is_safe or not picking or len(picking) < len(reduction.conditions):
        return replace(stage, reduction=reduction)
    states, counts = zip(reduction.reducer.left, reduction.reducer.identity, strict=True), build.all_of(picking)
    finish = substituter({state: build.select(counts, state, identity) for state, identity in states})
    values = tuple([simplify(finish(value), Facts()) for value in stage.values])
    return replace(stage, values=values, reduction=replace(reduction, conditions=()))


def factors(term: Expr) -> Iterator[Expr]:
    """The operands of a product, and of the products among them, the larger first."""
    for factor in term.children if build.is_op(term, "mul") else ():
        yield factor
        yield from factors(factor)


def narrowest(value: Expr) -> Expr:
    """The same value in 16 bits if it is sure to fit, or at least without the conversion that widens an integer."""
    if value.dtype.is_float:
        return next((half for dtype in (F16, BF16) if (half := in_half(value, dtype)) is not None), value)
    match value:
        case Op("cast", (operand,)) if operand.dtype.is_integer and operand.dtype.bits < value.dtype.bits:
            return operand
    return value


def _with_factor(term: Expr, old: Expr, new: Expr) -> Expr:
    if not build.is_op(term, "mul"):
        return term
    return with_children(term, [new if factor is old else _with_factor(factor, old, new) for factor in term.children])


def fuses_behind(plan: Plan, loop: Var) -> list[Fuse] | None:
    """The steps that made the loop from the stage's own variables, in order. None if a split is among them."""
    wanted, found = {loop}, list[Fuse]()
    for relation in reversed(plan.relations):
        if wanted.intersection(relation.products):
            if isinstance(relation, Split):
                return None
            wanted.update(relation.parts)
            found.insert(0, relation)
    return found


def _fuses(plan: Plan, loop: Var) -> list[Fuse]:
    fuses = fuses_behind(plan, loop)
    if fuses is None:
        raise refusal(
            f"an operand is indexed by whole loops, fused or not, and {loop.label} comes from a split; name the loop"
            " that was split"
        )
    return fuses


def _parts(fuses: Sequence[Fuse], loop: Var) -> list[Var]:
    """The stage's own variables that a loop counts through, the last fastest."""
    made = {fuse.fused: fuse.parts for fuse in fuses}
    return [root for part in made[loop] for root in _parts(fuses, part)] if loop in made else [loop]


def _digits(number: Expr, parts: Sequence[Var], extents: Mapping[Var, Expr]) -> dict[Var, Expr]:
    values: dict[Var, Expr] = {}
    for part in reversed(parts[1:]):
        values[part], number = number % extents[part], number // extents[part]
    return values | dict.fromkeys(parts[:1], number)


def _with_one_variable(schedule: Schedule, plan: Plan, loop: Var) -> Plan:
    """The same plan, where a fused loop has become one of the reduction's variables in place of its parts."""
    reduction, fuses = plan.stage.reduction, _fuses(plan, loop)
    assert reduction is not None
    parts, extents = _parts(fuses, loop), dict(zip(reduction.variables, reduction.extents, strict=True))
    if not parts or not extents.keys() >= set(parts):
        raise refusal(f"{loop.label} is no longer a loop of {plan.name}'s terms; use {listed(plan.reduction_loops)}")
    own = {*plan.stage.axes, *reduction.variables}
    if any(extent.from_data or not own.isdisjoint(extent.variables) for extent in reduction.extents):
        raise refusal(
            f"the lengths of {plan.name}'s reduction loops vary, so {loop.label} does not count through a matrix;"
            f" name its parts ({listed(parts)}) instead"
        )
    reducer = reduction.reducer
    others: list[Relation] = [relation for relation in plan.relations if relation not in fuses]
    kept = [loop if old is parts[0] else old for old in reduction.variables if old not in parts[1:]]
    start = reduction.variables.index(parts[0])
    if reduction.variables[start : start + len(parts)] != tuple(parts):
        if reducer.is_ordered:
            raise out_of_order(plan, f"{loop.label} takes them in another")
        reducer = replace(reducer, advance=reducer.combine)
    lengths = {part: simplify(build.maximum(extents[part], 0), schedule.pipeline.facts) for part in parts}
    extents[loop] = build.product(lengths.values())
    in_loop = substituter(_digits(loop, parts, lengths))
    merged = replace(
        reduction,
        variables=tuple(kept),
        extents=tuple([extents[variable] for variable in kept]),
        conditions=tuple(map(in_loop, reduction.conditions)),
        terms=tuple(map(in_loop, reduction.terms)),
        reducer=reducer,
    )
    return replace(plan, stage=replace(plan.stage, reduction=merged), relations=tuple(others))


class _Operand:
    """How a stage's variables and the axes of one of its operands, which are some of its `loops`, give each other."""

    def __init__(self, schedule: Schedule, plan: Plan, loops: Sequence[Var]) -> None:
        stage, reduction = plan.stage, plan.stage.reduction
        assert reduction is not None
        self._schedule, self._plan, self._loops, self._reduction = schedule, plan, loops, reduction
        roots = [root for loop in loops for root in _parts(_fuses(plan, loop), loop)]
        self._ranges = dict(zip(stage.axes, stage.domain, strict=True))
        self._ranges.update(zip(reduction.variables, map(Interval.of_extent, reduction.extents), strict=True))
        if len(set(roots)) < len(roots) or not self._ranges.keys() >= set(roots):
            raise refusal(f"some of {listed(loops)} were fused into another loop; name the fused loop alone")
        self._foreign = frozenset(self._ranges.keys() - roots)
        axes = dict(zip(stage.axes, stage.domain, strict=True))
        spatial = [relation for relation in plan.relations if relation.products[0] not in plan.reducing]
        self._unfolding = Unfolding(axes, {}, spatial, schedule.pipeline.facts)
        positions = self._unfolding.positions({axis: axis for axis in stage.axes})
        self.indices = tuple([loop if loop in self._ranges else positions[loop] for loop in loops])

    def factor(self, source: Plan | Tensor) -> Expr:
        plan, buffers = self._plan, source.stage.buffers if isinstance(source, Plan) else (source.buffer,)
        reading = [f for term in self._reduction.terms for f in factors(term) if not f.buffers.isdisjoint(buffers)]
        if not reading:
            raise refusal(f"no factor of a product in {plan.name}'s terms reads {buffers[0].name}; use cache_read")
        nearest = min(reading, key=lambda factor: len(factor.variables & self._foreign))
        if missing := [variable for variable in self._ranges if variable in nearest.variables & self._foreign]:
            raise refusal(
                f"the factor that reads {buffers[0].name} also changes with {listed(missing)}; name those too"
            )
        return nearest

    def _widest(self, variable: Var) -> Interval:
        """All that a variable covers, anywhere in the stage."""
        if variable not in self._ranges:
            return Interval.of_extent(self._unfolding.extents[variable])
        span = self._ranges[variable]
        if span.last.variables.isdisjoint(self._ranges) and not span.last.from_data:
            return span
        extent = highest(span.extent, Iterations(self._ranges, self._schedule.pipeline.facts))
        if extent is None or extent.from_data:
            cause = f"the length of {variable.label} comes from tensor values, so the terms form no matrix"
            raise refusal(f"{cause}; use cache_read")
        return Interval.of_extent(extent)

    def stage(self, name: str, factor: Expr, numbering: Numbering) -> Stage:
        axes = tuple([numbering.variable(loop.label) for loop in self._loops])
        spans = [self._widest(loop) for loop in self._loops]
        ends, value = tuple([span.last + 1 for span in spans]), self._narrowed(factor)
        buffer = replace(numbering.buffer(name, value.dtype), zero_from=ends)
        padded, row = self._padded(value, axes, spans), ROW_BYTES // value.dtype.bytes
        spans[-1] = Interval(spans[-1].first, spans[-1].first + build.ceil_divide(spans[-1].extent, row) * row - 1)
        # The proof of the factor's reads says nothing where the stage has no terms.
        has_terms = [self._widest(variable).extent > 0 for variable in self._ranges if variable in self._foreign]
        live = simplify(build.in_turn([self._plan.stage.live, *has_terms]), self._schedule.pipeline.facts)
        return Stage(name, axes, (buffer,), (padded,), domain=tuple(spans), live=live)

    def _narrowed(self, factor: Expr) -> Expr:
        """A small integer fits both 16-bit types, and takes that of the other factor."""
        halves = half_factors(self._reduction)
        half = in_half(factor, halves[0].dtype) if halves else None
        return narrowest(factor) if half is None else half

    def _at(self, axes: Sequence[Var]) -> dict[Var, Expr]:
        """The stage's variables at a point of the operand."""
        values = dict[Var, Expr](zip(self._loops, axes, strict=True))
        for fuse in reversed([fuse for loop in self._loops for fuse in _fuses(self._plan, loop)]):
            for part, digit in _digits(values.pop(fuse.fused), fuse.parts, self._unfolding.steps).items():
                values[part] = digit + self._ranges[part].first if part in self._ranges else digit
        return values

    def _padded(self, value: Expr, axes: tuple[Var, ...], spans: Sequence[Interval]) -> Expr:
        """The value at a point of the operand: the factor where the stage has such a term, and elsewhere 0."""
        own, ends = substituter(self._at(axes)), tuple([span.last + 1 for span in spans])
        wanted = [
            variable <= span.last if variable not in self._foreign else span.first <= span.last
            for variable, span in self._ranges.items()
            if variable not in self._foreign or not span.last.variables.isdisjoint(self._ranges)
        ]
        wanted += [part for condition in self._reduction.conditions for part in build.clauses(condition)]
        usable = [part for part in wanted if self._foreign.isdisjoint(part.variables) and not part.from_data]
        if len(usable) < len(wanted):
            value = self._within_bounds(value)
        value = own(value)
        inside = [*[axis < end for axis, end in zip(axes, ends, strict=True)], *map(own, usable)]
        if isinstance(value, Load) and (value.buffer.zero_from, value.children) == (ends, axes):
            # Another operand has its zeros already, and a whole run of its row can be copied at once.
            inside = [axis <= span.last for axis, span in zip(axes, self._extents_of(value), strict=True)]
        facts = self._schedule.pipeline.facts.assume(*[a >= span.first for a, span in zip(axes, spans, strict=True)])
        guards: list[Expr] = []
        for condition in inside:
            guards.append(simplify(condition, facts))
            facts = facts.assume(guards[-1])
        return build.select(build.all_of(guards), simplify(value, facts), build.constant(0, value.dtype))

    def _extents_of(self, load: Expr) -> Box:
        assert isinstance(load, Load)
        for tensor in self._schedule.pipeline.inputs:
            if tensor.buffer is load.buffer:
                return tuple(map(Interval.of_extent, tensor.shape))
        return next(plan.stage.domain for plan in self._schedule.plans.values() if load.buffer in plan.stage.buffers)

    def _within_bounds(self, value: Expr) -> Expr:
        """For a factor that is about to be computed at points where its own stage would have skipped it."""

        def guarded(node: Expr) -> Expr:
            if not isinstance(node, Load):
                return node
            pairs = [pair for pair in zip(node.children, self._extents_of(node), strict=True) if not pair[0].from_data]
            fits = build.all_of([test for index, span in pairs for test in (index >= span.first, index <= span.last)])
            return node if fits is TRUE else build.select(fits, node, build.constant(0, node.dtype))

        return rewriter(guarded, lambda expr: expr.buffers)(value)
