"""The steps that add a stage: caches, and the partial results of a reduction."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import TRUE, ZERO, Buffer, Expr, Load, Op, Reduction, Var
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import rewriter, substituter
from loopwright_compiler.pipeline.reads import cover, regions_read
from loopwright_compiler.pipeline.stage import Numbering, Stage, Tensor
from loopwright_compiler.schedule.numerics import out_of_order
from loopwright_compiler.schedule.order import keeps_order, require_safe_order
from loopwright_compiler.schedule.placement import checked_scope
from loopwright_compiler.schedule.state import Layout, Plan, Relation, Schedule, Site, listed, refusal
from loopwright_compiler.schedule.unfold import Unfolding, highest
from loopwright_runtime.dtypes import DTYPES, DType

_Item = TypeVar("_Item")


def _buffers(name: str, like: Iterable[Buffer | Var], numbering: Numbering) -> tuple[Buffer, ...]:
    dtypes = [model.dtype for model in like]
    return tuple([numbering.buffer(f"{name}.{n}" if n else name, dtype) for n, dtype in enumerate(dtypes)])


def _inserted(items: Iterable[_Item], place: int, item: _Item) -> tuple[_Item, ...]:
    result = list(items)
    result.insert(place, item)
    return tuple(result)


def _with_stage_before(schedule: Schedule, new: Plan, follower: str, numbering: Numbering) -> Schedule:
    plans = _inserted(schedule.plans.values(), list(schedule.plans).index(follower), new)
    return replace(schedule.with_plans(plans), next_id=numbering.next_id)


def cache_read(
    schedule: Schedule,
    source: Plan | Tensor,
    names: tuple[str, ...],
    scope: str = "local",
    readers: list[Plan] | None = None,
    dtype: str | None = None,
) -> Schedule:
    numbering = Numbering(schedule.next_id)
    if isinstance(source, Plan):
        originals, limits, live = source.stage.buffers, source.stage.domain, source.stage.live
        labels = [axis.label for axis in source.stage.axes]
    else:
        originals, limits, live = (source.buffer,), tuple(map(Interval.of_extent, source.shape)), TRUE
        labels = [f"i{n}" for n in range(len(limits))]
    candidates = [plan for plan in schedule.plans.values() if not plan.stage.reads.isdisjoint(originals)]
    strangers = [reader.name for reader in readers or () if reader not in candidates]
    chosen = [plan for plan in candidates if readers is None or plan in readers]
    if strangers or not chosen:
        who = ", ".join([plan.name for plan in candidates]) or "none"
        cause = f"{strangers[0]} does not read {originals[0].name}" if strangers else "the copy would have no reader"
        raise refusal(f"{cause}; the readers of {originals[0].name} are: {who}")
    facts = schedule.pipeline.facts
    reads = [
        read for plan in chosen for read in regions_read(plan.stage, frozenset(originals), _whole(plan.stage), facts)
    ]
    axes = tuple([numbering.variable(label) for label in labels])
    copies = _buffers(names[0], originals, numbering)
    if dtype is not None:
        copies = tuple([_widened(copy, dtype) for copy in copies])
    values = tuple([build.cast(Load(old, axes), new.dtype) for old, new in zip(originals, copies, strict=True)])
    stage = Stage(names[0], axes, copies, values, domain=cover(reads, limits, facts), live=live)
    renamed = dict(zip(originals, copies, strict=True))

    def redirect(node: Expr) -> Expr:
        match node:
            case Load(buffer, indices) if buffer in renamed:
                return build.cast(Load(renamed[buffer], indices), buffer.dtype)
            case Op("cast", (Op("cast", (Load(buffer) as load,)) as narrow,)) if narrow.dtype is buffer.holds:
                return build.cast(load, node.dtype)
        return node

    for plan in chosen:
        rewrite = rewriter(redirect, lambda expr: not expr.buffers.isdisjoint(originals))
        schedule = schedule.with_plan(replace(plan, stage=plan.stage.rewritten(rewrite)))
    copy = replace(Plan.plain(stage), scope=checked_scope(scope), scope_at=schedule.at)
    return _with_stage_before(schedule, copy, chosen[0].name, numbering)


def _widened(buffer: Buffer, name: str) -> Buffer:
    narrow = buffer.dtype
    wider = [dtype for dtype in DTYPES.values() if _has_every_value(dtype, narrow)]
    if DTYPES.get(name) not in wider:
        names = ", ".join([f'"{dtype.name}"' for dtype in wider])
        raise refusal(f"a copy must keep every value, and {name!r} is no type that does; for {narrow.name} use {names}")
    return buffer if DTYPES[name] is narrow else replace(buffer, dtype=DTYPES[name], holds=narrow)


def _has_every_value(dtype: DType, other: DType) -> bool:
    if dtype.is_integer and other.is_integer:
        return dtype.lowest <= other.lowest and other.highest <= dtype.highest
    return dtype is other or (dtype.is_float and other.is_float and dtype.bits > other.bits)


def _whole(stage: Stage) -> dict[Var, Interval]:
    return dict(zip(stage.axes, stage.domain, strict=True))


def _spatial_relations(plan: Plan) -> tuple[Relation, ...]:
    return tuple([relation for relation in plan.relations if relation.products[0] not in plan.reducing])


def _taking_over(plan: Plan, stage: Stage) -> Plan:
    """A plan for a stage that does `plan`'s work, in its place. Threads stay with the stage that keeps the result."""
    marks = {v: mark for v, mark in plan.marks.items() if v in plan.reducing or mark.step in ("vectorize", "unroll")}
    unstored = replace(
        plan, store=None, hoist=None, scope=None, scope_at=None, layout=None, pipeline=None, swizzle=None
    )
    return replace(unstored, stage=stage, marks=marks)


def _handed_over(schedule: Schedule, old: Plan, new: Plan, kept: frozenset[Buffer]) -> Schedule:
    """Stages in `old`'s loops follow the work to `new`, unless they make something in `kept`."""
    moves = {Site(old.name, loop): Site(new.name, loop) for loop in old.loops}
    staying = [plan for plan in schedule.plans.values() if not kept.isdisjoint(plan.stage.buffers)]
    schedule = schedule.with_sites_moved(moves)
    for plan in staying:
        if all(site.loop not in old.reducing for site in plan.sites):
            schedule = schedule.with_plan(plan)
    return schedule


def cache_write(schedule: Schedule, plan: Plan, names: tuple[str, ...], scope: str = "local") -> Schedule:
    numbering, old = Numbering(schedule.next_id), plan.stage
    buffers = _buffers(names[0], old.buffers, numbering)
    relations = _spatial_relations(plan)
    cache = replace(
        _taking_over(plan, replace(old, name=names[0], buffers=buffers, results=())),
        scope=checked_scope(scope),
        scope_at=schedule.at,
        layout=Layout(plan.spatial_loops, relations),
    )
    copy = replace(
        plan,
        stage=replace(old, values=tuple([_copied(buffer, old) for buffer in buffers]), reduction=None),
        loops=plan.spatial_loops,
        reducing=frozenset(),
        lookaheads=(),
        relations=relations,
        names={name: loop for name, loop in plan.names.items() if loop not in plan.reducing},
        marks={loop: mark for loop, mark in plan.marks.items() if loop not in plan.reducing},
    )
    schedule = _handed_over(schedule.with_plan(copy), plan, cache, frozenset())
    return _with_stage_before(schedule, cache, plan.name, numbering)


def _copied(cache: Buffer, stage: Stage) -> Expr:
    """An operand's tiles run on past its domain, and its cache's do not."""
    ends = zip(stage.axes, stage.buffers[0].zero_from or (), strict=False)
    inside = build.all_of([axis < end for axis, end in ends])
    return build.select(inside, Load(cache, stage.axes), build.constant(0, cache.dtype))


def rfactor(schedule: Schedule, plan: Plan, names: tuple[str, ...], loop: Var, factor_axis: int = 0) -> Schedule:
    old, spatial = plan.stage, plan.spatial_loops
    if old.reduction is None or loop not in plan.reducing:
        raise refusal(f"rfactor takes a reduction loop, and {plan.name}'s are: {listed(plan.reduction_loops)}")
    if old.reduction.reducer.is_ordered:
        raise out_of_order(plan, "rfactor would take them in parts")
    if not -len(spatial) - 1 <= factor_axis <= len(spatial):
        raise refusal(
            f"factor_axis must be from 0 to {len(spatial)}, a place among the spatial loops {listed(spatial)}"
        )
    if mark := plan.marks.get(loop):
        raise refusal(f"line {mark.at.line} applies {mark.step} to {loop.label}; rfactor before that step")
    place = factor_axis % (len(spatial) + 1)
    numbering = Numbering(schedule.next_id)
    others = tuple([other for other in plan.reduction_loops if other is not loop])
    partial, extent, longest = _factored(schedule, plan, old.reduction, loop, others)
    state = old.reduction.reducer.left
    buffers = _buffers(names[0], state, numbering)
    axes = _inserted(old.axes, place, loop)
    domain = _inserted(old.domain, place, Interval.of_extent(longest))
    rest = [other for other in plan.loops if other is not loop]
    position = rest.index(spatial[place]) if place < len(spatial) else rest.index(spatial[-1]) + 1 if spatial else 0
    stage = Stage(names[0], axes, buffers, state, partial, domain=domain, live=old.live)
    if not others:
        counts = build.in_turn(partial.conditions)
        values = [build.select(counts, *pair) for pair in zip(partial.terms, partial.reducer.identity, strict=True)]
        stage = replace(stage, values=tuple(values), reduction=None)
    factor = replace(
        _taking_over(plan, stage),
        loops=_inserted(rest, position, loop),
        reducing=frozenset(others),
        relations=_spatial_relations(plan),
        names={name: v for name, v in plan.names.items() if v not in plan.reducing or v in plan.loops},
    )
    terms = tuple([Load(buffer, axes) for buffer in buffers])
    merge = Reduction((loop,), (extent,), (), terms, replace(partial.reducer, advance=partial.reducer.combine))
    loops = tuple([other for other in plan.loops if other not in others])
    merging = replace(
        plan,
        stage=replace(old, reduction=merge),
        loops=loops,
        reducing=frozenset([loop]),
        lookaheads=(),
        relations=_spatial_relations(plan),
        names={name: v for name, v in plan.names.items() if v not in plan.reducing or v is loop},
        marks={v: mark for v, mark in plan.marks.items() if v not in others},
    )
    still_read = frozenset[Buffer]().union(*[expr.buffers for expr in (extent, *old.values)])
    schedule = _handed_over(schedule.with_plan(merging), plan, factor, still_read)
    return _with_stage_before(schedule, factor, plan.name, numbering)


def _factored(
    schedule: Schedule, plan: Plan, reduction: Reduction, loop: Var, others: tuple[Var, ...]
) -> tuple[Reduction, Expr, Expr]:
    """The reduction over the `others`; the extent of `loop`; and its greatest extent anywhere in the stage."""
    whole = Iterations(_whole(plan.stage), schedule.pipeline.facts)
    extents = dict(zip(reduction.variables, reduction.extents, strict=True))
    relations = [relation for relation in plan.relations if relation.products[0] in plan.reducing]
    unfolding = Unfolding({}, extents, relations, whole.facts)
    require_safe_order(plan, unfolding, (loop, *others), schedule.at, any_order=True)
    extent = unfolding.invariant(loop, schedule.at)
    longest = highest(extent, whole)
    if longest is None or longest.from_data:
        raise refusal(
            f"the length of {loop.label} comes from tensor values, so there is no telling how many partial results to"
            f" keep; split {loop.label} by a factor, and rfactor the inner loop"
        )
    values: dict[Var, Expr] = {}
    for variable, definition in reversed(unfolding.definitions.items()):
        values[variable] = substituter(values)(definition)
    in_loops = substituter(values)
    guards = [in_loops(variable < unfolding.extents[variable]) for variable in unfolding.guarded]
    lengths = tuple([unfolding.invariant(other, schedule.at) for other in others])
    facts = whole.facts
    for variable, length in zip((loop, *others), (longest, *lengths), strict=True):
        facts = facts.inside(variable, ZERO, length)
    conditions = [simplify(c, facts) for c in (*guards, *map(in_loops, reduction.conditions))]
    reducer = reduction.reducer
    if not keeps_order(reduction.variables, relations, others):
        reducer = replace(reducer, advance=reducer.combine)
    terms = tuple([simplify(in_loops(term), facts) for term in reduction.terms])
    return Reduction(others, lengths, tuple([c for c in conditions if c is not TRUE]), terms, reducer), extent, longest
