"""The step that fuses a pointwise stage with the reduction that it reads."""

from dataclasses import replace

from loopwright_compiler.ir.expr import Expr, Load
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.walk import nodes, rewriter, substituter
from loopwright_compiler.pipeline.naming import unused_name
from loopwright_compiler.schedule.placement import require_intermediate
from loopwright_compiler.schedule.state import Plan, Schedule, listed, refusal


def absorb(schedule: Schedule, plan: Plan, source: Plan) -> Schedule:
    stage, reduction = plan.stage, source.stage.reduction
    if stage.reduction is not None:
        raise refusal(f"{plan.name} has a reduction of its own, and a stage has only one; use compute_at")
    if reduction is None:
        raise refusal(f"{source.name} has no reduction to take over; use {source.name}.inline()")
    require_intermediate(source)
    if schedule.readers(source) != [plan]:
        readers = ", ".join([reader.name for reader in schedule.readers(source)]) or "none"
        raise refusal(f"{plan.name} must be the only reader of {source.name}, whose readers are: {readers}")
    _require_untouched(schedule, source)
    point = _point(schedule, plan, source)
    names = dict(plan.names)
    for variable in reduction.variables:
        names[unused_name(variable.label, names)] = variable
    schedule, variables = schedule.with_variables(list(names)[len(plan.names) :])
    names.update({variable.label: variable for variable in variables})
    here = substituter(dict(zip((*source.stage.axes, *reduction.variables), (*point, *variables), strict=True)))
    values = dict(zip(source.stage.buffers, map(here, source.stage.values), strict=True))
    finish = rewriter(lambda node: values.get(node.buffer, node) if isinstance(node, Load) else node)
    moved = replace(reduction.with_parts(tuple(map(here, reduction.parts))), variables=variables)
    merged = replace(
        plan,
        stage=replace(stage, values=tuple(map(finish, stage.values)), reduction=moved),
        loops=(*plan.loops, *variables),
        reducing=frozenset(variables),
        names=names,
    )
    rest = [other for other in schedule.with_plan(merged).plans.values() if other is not source]
    return replace(schedule.with_plans(rest), inlined={**schedule.inlined, source.name: schedule.at})


def _require_untouched(schedule: Schedule, source: Plan) -> None:
    plain = Plan.plain(source.stage)
    settings = (source.marks, source.layout, source.precomputed_at, source.pipeline, source.swizzle, source.lookaheads)
    is_host = any(site.stage == source.name for other in schedule.plans.values() for site in other.sites)
    if is_host or any(settings) or (source.loops, source.sites) != (plain.loops, plain.sites):
        raise refusal(f"{source.name}'s loops and storage are about to go; absorb it before any step that uses them")


def _point(schedule: Schedule, plan: Plan, source: Plan) -> tuple[Expr, ...]:
    """The one place at which the stage reads its source, where that is sure to be safe to compute."""
    stage = plan.stage
    loads = [node for node in nodes(stage.values) if isinstance(node, Load) and node.buffer in source.stage.buffers]
    point = loads[0].children
    if any(load.children != point for load in loads) or len(point) != len(stage.axes) or set(point) != set(stage.axes):
        raise refusal(
            f"{plan.name} must read {source.name} only at its own point ({listed(stage.axes)}, in any order); use"
            f" {source.name}.compute_at({plan.name}, ...)"
        )
    facts = schedule.pipeline.facts.assume(stage.live)
    for span in stage.domain:
        facts = facts.assume(span.first <= span.last)
    conditions = [source.stage.live]
    for axis, span in zip(stage.axes, stage.domain, strict=True):
        limit = source.stage.domain[point.index(axis)]
        conditions += [limit.first <= span.first, span.last <= limit.last]
    if not all(proves(facts, condition) for condition in conditions):
        raise refusal(
            f"{plan.name} needs {source.name} at only some of its points, and the rest may not be safe to compute; use"
            f" {source.name}.compute_at({plan.name}, ...)"
        )
    return point
