"""The steps that spread a loop over a GPU's blocks and threads, and that arrange its shared memory."""

from dataclasses import replace
from typing import Final, get_args

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.ir.stmt import BLOCK_INDICES, THREAD_INDICES
from loopwright_compiler.schedule.loops import marked, require_room_for_vector
from loopwright_compiler.schedule.placement import require_intermediate
from loopwright_compiler.schedule.state import Ahead, Fill, Mark, Plan, Schedule, Setting, listed, refusal

MOST_COPIES: Final = 16
MOST_SWIZZLED_ROWS: Final = 1024

_FILLS: Final[dict[str, Fill]] = {fill: fill for fill in get_args(Fill)}
_INDICES: Final[dict[str, Var | None]] = {index.label: index for index in (*BLOCK_INDICES, *THREAD_INDICES)} | {
    "vthread": None
}


def bind(schedule: Schedule, plan: Plan, loop: Var, index: str) -> Schedule:
    if index not in _INDICES:
        raise refusal(f"there is no index {index!r}; use one of {', '.join(_INDICES)}")
    mark = Mark("bind", schedule.at, index=_INDICES[index])
    if loop in plan.reducing and not mark.thread_indices:
        raise refusal(
            f"the reduction loop {loop.label} cannot be bound to {index}, because only the threads of one block can"
            f" combine their results; bind it to a thread index, or rfactor it first"
        )
    return _bound(schedule, plan, loop, mark)


def cooperate(schedule: Schedule, plan: Plan, loop: Var, vector: int = 1) -> Schedule:
    if loop in plan.reducing:
        raise refusal(
            f"cooperate takes a spatial loop ({listed(plan.spatial_loops)}); bind {loop.label} to a thread index"
        )
    if vector != 1:
        require_room_for_vector(plan, loop, vector)
    return _bound(schedule, plan, loop, Mark("cooperate", schedule.at, vector if vector > 1 else None))


def pipeline(schedule: Schedule, plan: Plan, stages: int, fill: str = "threads") -> Schedule:
    require_intermediate(plan)
    if not 1 <= stages <= MOST_COPIES:
        raise refusal(f"a pipeline cannot have {stages} stages; use a number from 1 to {MOST_COPIES}")
    if fill not in _FILLS:
        raise refusal(f'there is no fill {fill!r}; use "threads", "bulk" or "producer"')
    if fill != "threads" and stages < 2:
        raise refusal(f"bulk copies run ahead of their readers; use a pipeline of 2 to {MOST_COPIES} stages")
    _require_unset(plan, "pipeline", plan.pipeline)
    return schedule.with_plan(replace(plan, pipeline=Ahead(stages, schedule.at, _FILLS[fill])))


def swizzle(schedule: Schedule, plan: Plan, rows: int = 1) -> Schedule:
    require_intermediate(plan)
    if not 1 <= rows <= MOST_SWIZZLED_ROWS:
        raise refusal(f"a swizzle cannot change every {rows} rows; use a number from 1 to {MOST_SWIZZLED_ROWS}")
    _require_unset(plan, "swizzle", plan.swizzle)
    return schedule.with_plan(replace(plan, swizzle=Setting(rows, schedule.at)))


def _require_unset(plan: Plan, step: str, earlier: Setting | None) -> None:
    if earlier:
        raise refusal(f"line {earlier.at.line} already applies {step} to {plan.name}; remove one of the two steps")


def _bound(schedule: Schedule, plan: Plan, loop: Var, mark: Mark) -> Schedule:
    for other, earlier in plan.marks.items():
        shared = [
            index
            for index in mark.thread_indices or [mark.index]
            if index in (earlier.thread_indices or [earlier.index])
        ]
        if other is not loop and shared and shared[0] is not None:
            raise refusal(
                f"line {earlier.at.line} already gives {shared[0].label} to {other.label}, and nested loops cannot"
                f" share an index; use another index for {loop.label}, or fuse the two loops first"
            )
    return marked(schedule, plan, loop, mark)
