"""The step that asks for memory before it is needed."""

from dataclasses import replace
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.pipeline.stage import Tensor
from loopwright_compiler.schedule.state import Lookahead, Plan, Schedule, listed, refusal

FARTHEST: Final = 1 << 20


def prefetch(schedule: Schedule, plan: Plan, source: Plan | Tensor, variable: Var, distance: int = 1) -> Schedule:
    """Whether the stage reads the source is settled in lowering, since later steps may change what it reads."""
    own = (*plan.stage.axes, *plan.stage.reduction_variables)
    if variable not in own:
        raise refusal(f"the distance is along one of the variables that {plan.name} started with: {listed(own)}")
    if not 1 <= distance <= FARTHEST:
        raise refusal(f"the distance is {distance}; use a number from 1 to {FARTHEST}")
    buffers = (source.buffer,) if isinstance(source, Tensor) else source.stage.buffers
    lookahead = Lookahead(buffers, variable, distance, schedule.at)
    return schedule.with_plan(replace(plan, lookaheads=(*plan.lookaheads, lookahead)))
