"""What fixed numerics forbid a schedule."""

from loopwright_compiler.language.tree import Position
from loopwright_compiler.schedule.state import Plan, refusal
from loopwright_runtime.errors import ScheduleError


def out_of_order(plan: Plan, cause: str, at: Position | None = None) -> ScheduleError:
    return refusal(
        f"with fixed numerics, {plan.name} takes its terms one by one in the order of the text, and {cause};"
        " divide its spatial loops among lanes and threads instead",
        at,
    )


def require_fixed_order(plan: Plan, *, keeps_order: bool) -> None:
    if plan.stage.reduction is None or not plan.stage.reduction.reducer.is_ordered:
        return
    for loop in plan.reduction_loops:
        if (mark := plan.marks.get(loop)) and mark.step != "unroll":
            raise out_of_order(plan, f"{mark.step} would take several steps of {loop.label} at once", mark.at)
    if not keeps_order:
        raise out_of_order(plan, "its reduction loops are in another", plan.reordered_at)
