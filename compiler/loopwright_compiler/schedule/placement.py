"""The steps that say where a stage is computed and how it is stored."""

from dataclasses import replace
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Expr, Fold, Load, Var
from loopwright_compiler.ir.stmt import Scope
from loopwright_compiler.ir.walk import nodes, rewriter, substituter
from loopwright_compiler.pipeline.stage import Stage
from loopwright_compiler.schedule.state import Layout, Plan, Relation, Schedule, Site, listed, refusal

MOST_NODES: Final = 20_000
DEEPEST_EXPRESSION: Final = 1500
LONGEST_PAD: Final = 1 << 16


def require_intermediate(plan: Plan) -> None:
    if plan.stage.results:
        raise refusal(
            f"{plan.name} is a result, so it is computed whole, at the root, into the caller's array; write"
            f' W = {plan.name}.cache_write("local") and apply this step to W'
        )


def _site(schedule: Schedule, plan: Plan, host: Plan | None = None, loop: Var | None = None) -> Site:
    if host is None:
        return Site(at=schedule.at)
    require_intermediate(plan)
    order = list(schedule.plans)
    if order.index(host.name) <= order.index(plan.name):
        readers = ", ".join([reader.name for reader in schedule.readers(plan)]) or "none"
        raise refusal(f"{host.name} does not use {plan.name}; choose a loop around its readers ({readers})")
    return Site(host.name, loop, schedule.at)


def compute_at(schedule: Schedule, plan: Plan, host: Plan, loop: Var) -> Schedule:
    return schedule.with_plan(replace(plan, compute=_site(schedule, plan, host, loop)))


def compute_root(schedule: Schedule, plan: Plan) -> Schedule:
    return schedule.with_plan(replace(plan, compute=_site(schedule, plan)))


def store_at(schedule: Schedule, plan: Plan, host: Plan, loop: Var) -> Schedule:
    return schedule.with_plan(replace(plan, store=_site(schedule, plan, host, loop)))


def store_root(schedule: Schedule, plan: Plan) -> Schedule:
    return schedule.with_plan(replace(plan, store=_site(schedule, plan)))


def hoist_storage(schedule: Schedule, plan: Plan, host: Plan, loop: Var) -> Schedule:
    return schedule.with_plan(replace(plan, hoist=_site(schedule, plan, host, loop)))


def hoist_storage_root(schedule: Schedule, plan: Plan) -> Schedule:
    return schedule.with_plan(replace(plan, hoist=_site(schedule, plan)))


def store_in(schedule: Schedule, plan: Plan, scope: str) -> Schedule:
    if scope != "global":
        require_intermediate(plan)
    return schedule.with_plan(replace(plan, scope=checked_scope(scope), scope_at=schedule.at))


def checked_scope(name: str) -> Scope:
    match name:
        case "global" | "shared" | "local":
            return name
    raise refusal(f'there is no memory {name!r}; use "global", "shared" or "local"')


def precompute(schedule: Schedule, plan: Plan) -> Schedule:
    require_intermediate(plan)
    return schedule.with_plan(replace(plan, precomputed_at=schedule.at))


def layout(schedule: Schedule, plan: Plan, *loops: Var, pad: int = 0) -> Schedule:
    require_intermediate(plan)
    if not 0 <= pad <= LONGEST_PAD:
        raise refusal(f"rows cannot be padded by {pad}; use a number from 0 to {LONGEST_PAD}")
    relations = _derivation(plan, loops)
    if relations is None:
        raise refusal(
            f"a layout takes spatial loops that together cover each axis of {plan.name} once, such as"
            f" {listed(plan.spatial_loops)}"
        )
    return schedule.with_plan(replace(plan, layout=Layout(loops, relations, pad)))


def _derivation(plan: Plan, loops: tuple[Var, ...]) -> tuple[Relation, ...] | None:
    """The relations that lead from the axes to exactly these loops, if there are such."""
    needed: list[Relation] = []
    wanted = set(loops)
    for relation in reversed(plan.relations):
        if wanted.intersection(relation.products):
            if not wanted.issuperset(relation.products) or wanted.intersection(relation.sources):
                return None
            wanted = wanted.difference(relation.products).union(relation.sources)
            needed.insert(0, relation)
    return tuple(needed) if wanted == set(plan.stage.axes) and len(set(loops)) == len(loops) else None


def inline(schedule: Schedule, plan: Plan) -> Schedule:
    require_intermediate(plan)
    if (
        plan.relations
        or plan.marks
        or plan.reordered_at
        or plan.layout
        or plan.store
        or plan.hoist
        or plan.precomputed_at
        or plan.pipeline
        or plan.swizzle
        or plan.lookaheads
    ):
        raise refusal(f"an inlined stage has no loops or storage; remove the earlier steps on {plan.name}, or this one")
    for other in schedule.plans.values():
        if any(site.stage == plan.name for site in other.sites):
            raise refusal(f"{other.name} is placed in a loop of {plan.name}, which inlining removes; move it first")
    schedule, fresh = schedule.with_variables([variable.label for variable in plan.stage.reduction_variables])
    producer = _without_loops(plan.stage, fresh)
    for reader in schedule.readers(plan):
        schedule = schedule.with_plan(replace(reader, stage=inlined_in(producer, reader.stage)))
    rest = [other for other in schedule.plans.values() if other is not plan]
    return replace(schedule.with_plans(rest), inlined={**schedule.inlined, plan.name: schedule.at})


def _without_loops(stage: Stage, variables: tuple[Var, ...]) -> Stage:
    """The stage with its reduction as part of its values, over variables that no other stage has."""
    if stage.reduction is None:
        return stage
    rename = substituter(dict(zip(stage.reduction.variables, variables, strict=True)))
    reduction = replace(stage.reduction.with_parts(tuple(map(rename, stage.reduction.parts))), variables=variables)
    finish = substituter({state: Fold(reduction, n) for n, state in enumerate(reduction.reducer.left)})
    return replace(stage, values=tuple(map(finish, stage.values)), reduction=None)


def inlined_in(producer: Stage, reader: Stage) -> Stage:
    def expand(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in producer.buffers:
            at_indices = substituter(dict(zip(producer.axes, node.children, strict=True)))
            return at_indices(producer.values[producer.buffers.index(node.buffer)])
        return node

    def size(stage: Stage) -> int:
        return sum(1 for _ in nodes(stage.expressions))

    too_large = refusal(
        f"inlining {producer.name} would make {reader.name} larger than the limit of {MOST_NODES:,} operations, or"
        f" deeper than {DEEPEST_EXPRESSION}; give {producer.name} a place with compute_at instead"
    )
    reads = sum(isinstance(node, Load) and node.buffer in producer.buffers for node in nodes(reader.expressions))
    # Copies often share nodes, so the exact size is known only afterwards. This keeps the attempt itself short.
    if reads * size(producer) > 10 * MOST_NODES:
        raise too_large
    stage = reader.rewritten(rewriter(expand, lambda expr: not expr.buffers.isdisjoint(producer.buffers)))
    if size(stage) > MOST_NODES or max(expr.depth for expr in stage.expressions) > DEEPEST_EXPRESSION:
        raise too_large
    return stage


def prepared_for_all_sizes(schedule: Schedule) -> Schedule:
    """Constants are prepared once for a whole range, so a stage that changes within it is computed at each call."""
    varying = schedule.pipeline.typical.keys() - schedule.pipeline.sizes_of_constants
    changing = set[Buffer]()
    for plan in schedule.plans.values() if varying else ():
        stage = plan.stage
        limits = [stage.live, *[end for span in stage.domain for end in (span.first, span.last)]]
        if changing & stage.reads or any(map(stage.uses, varying)) or any(varying & end.variables for end in limits):
            changing.update(stage.buffers)
            schedule = schedule.with_plan(replace(plan, precomputed_at=None))
    return schedule
