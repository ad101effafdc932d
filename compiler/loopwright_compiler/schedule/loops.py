"""The steps that change one stage's loops."""

from dataclasses import replace
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.schedule.state import Fuse, Mark, Plan, Relation, Schedule, Site, Split, listed, refusal

LARGEST_FACTOR: Final = 1 << 31
MOST_LANES: Final = 256
MOST_LOOPS: Final = 48


def split(
    schedule: Schedule,
    plan: Plan,
    names: tuple[str, ...],
    loop: Var,
    factor: int | None = None,
    *,
    nparts: int | None = None,
) -> Schedule:
    count = factor if nparts is None else nparts
    if count is None or (factor is not None and nparts is not None):
        raise refusal(f"split takes a factor or nparts: {plan.name}.split({loop.label}, 8), or nparts=4 in place of 8")
    if not 1 <= count <= LARGEST_FACTOR:
        raise refusal(f"a loop cannot be split by {count}; use a number from 1 to 2**31")
    if len(plan.loops) >= MOST_LOOPS:
        raise refusal(f"{plan.name} has {MOST_LOOPS} loops, which is the limit; split less")
    schedule, (outer, inner) = schedule.with_variables(names)
    return _derive(schedule, plan, Split(loop, outer, inner, count, nparts is not None, schedule.at))


def fuse(schedule: Schedule, plan: Plan, names: tuple[str, ...], *loops: Var) -> Schedule:
    start = plan.loops.index(loops[0]) if loops else 0
    if plan.loops[start : start + len(loops)] != loops:
        raise refusal(
            f"only adjacent loops can be fused, outermost first, and {plan.name}'s are {listed(plan.loops)}; reorder"
            f" them so that {listed(loops)} follow each other"
        )
    if len({loop in plan.reducing for loop in loops}) > 1:
        raise refusal(
            f"a spatial loop cannot be fused with a reduction loop ({listed(plan.reduction_loops)}); fuse each kind"
            " on its own, or rfactor the reduction loop first"
        )
    schedule, (fused,) = schedule.with_variables(names)
    return _derive(schedule, plan, Fuse(loops, fused, schedule.at))


def _derive(schedule: Schedule, plan: Plan, relation: Relation) -> Schedule:
    sources, products = relation.sources, relation.products
    for loop in sources:
        if mark := plan.marks.get(loop):
            raise refusal(f"line {mark.at.line} applies {mark.step} to {loop.label}; split and fuse before that step")
    start = plan.loops.index(sources[0]) if sources else 0
    plan = replace(
        plan,
        loops=(*plan.loops[:start], *products, *plan.loops[start + len(sources) :]),
        reducing=plan.reducing.union(products) if plan.reducing.intersection(sources) else plan.reducing,
        relations=(*plan.relations, relation),
    )
    moves = {Site(plan.name, loop): Site(plan.name, products[-1]) for loop in sources}
    return _named(schedule, plan, tuple([loop.label for loop in products]), products).with_sites_moved(moves)


def _named(schedule: Schedule, plan: Plan, names: tuple[str, ...], loops: tuple[Var, ...]) -> Schedule:
    renamed = {**plan.names, **dict(zip(names, loops, strict=True))}
    for name in names:
        lost = plan.names.get(name)
        if lost is not None and lost in plan.loops and lost not in renamed.values():
            raise refusal(f"{name} already names a loop of {plan.name}; choose another name")
    return schedule.with_plan(replace(plan, names=renamed))


def axes(schedule: Schedule, plan: Plan, names: tuple[str, ...]) -> Schedule:
    return _name_all(schedule, plan, names, plan.spatial_loops, "spatial")


def reduce_axes(schedule: Schedule, plan: Plan, names: tuple[str, ...]) -> Schedule:
    return _name_all(schedule, plan, names, plan.reduction_loops, "reduction")


def _name_all(schedule: Schedule, plan: Plan, names: tuple[str, ...], loops: tuple[Var, ...], kind: str) -> Schedule:
    if len(names) != len(loops):
        raise refusal(f"{plan.name} has {len(loops)} {kind} loops ({listed(loops)}), not {len(names)}; name each once")
    return _named(schedule, plan, names, loops)


def reorder(schedule: Schedule, plan: Plan, *loops: Var) -> Schedule:
    if not loops or len(set(loops)) < len(loops):
        raise refusal(f"reorder takes some of {plan.name}'s loops ({listed(plan.loops)}), each once")
    incoming = iter(loops)
    order = tuple([next(incoming) if loop in loops else loop for loop in plan.loops])
    return schedule.with_plan(replace(plan, loops=order, reordered_at=schedule.at))


def parallel(schedule: Schedule, plan: Plan, loop: Var) -> Schedule:
    if loop in plan.reducing:
        raise refusal(
            f"every step of the reduction loop {loop.label} updates the same results, so threads would race; write"
            f" P = {plan.name}.rfactor({loop.label}) and P.parallel({loop.label}), or choose a spatial loop"
            f" ({listed(plan.spatial_loops)})"
        )
    return marked(schedule, plan, loop, Mark("parallel", schedule.at))


def vectorize(schedule: Schedule, plan: Plan, loop: Var, lanes: int | None = None) -> Schedule:
    require_room_for_vector(plan, loop, lanes)
    return marked(schedule, plan, loop, Mark("vectorize", schedule.at, lanes))


def require_room_for_vector(plan: Plan, loop: Var, lanes: int | None) -> None:
    if lanes is not None and not 1 <= lanes <= MOST_LANES:
        raise refusal(f"a vector cannot have {lanes} lanes; use a number from 1 to {MOST_LANES}")
    for other, mark in plan.marks.items():
        if (mark.step == "vectorize" or mark.lanes) and other is not loop:
            raise refusal(
                f"{plan.name} has one vector loop, and line {mark.at.line} made that {other.label}; unroll"
                f" {loop.label}, or fuse the two first"
            )


def unroll(schedule: Schedule, plan: Plan, loop: Var) -> Schedule:
    return marked(schedule, plan, loop, Mark("unroll", schedule.at))


def marked(schedule: Schedule, plan: Plan, loop: Var, mark: Mark) -> Schedule:
    if earlier := plan.marks.get(loop):
        raise refusal(
            f"line {earlier.at.line} already applies {earlier.step} to {loop.label}; split the loop first, and give"
            " each part its own step"
        )
    return schedule.with_plan(replace(plan, marks={**plan.marks, loop: mark}))
