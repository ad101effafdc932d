"""The steps that spread a loop over a GPU's blocks and threads."""

from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.ir.stmt import BLOCK_INDICES, THREAD_INDICES
from loopwright_compiler.schedule.loops import marked, require_room_for_vector
from loopwright_compiler.schedule.state import Mark, Plan, Schedule, listed, refusal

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
