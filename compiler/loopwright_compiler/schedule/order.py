"""What the order of a stage's reduction loops allows."""

from collections.abc import Sequence

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.language.tree import Position
from loopwright_compiler.schedule.state import Plan, Relation, refusal
from loopwright_compiler.schedule.unfold import Unfolding


def keeps_order(variables: Sequence[Var], relations: Sequence[Relation], loops: Sequence[Var]) -> bool:
    """Whether `loops` meet the terms in the order of the text, while any other loop of the reduction stands still."""
    order = list(variables)
    for relation in relations:
        if relation.sources and relation.sources[0] in order:
            start, count = order.index(relation.sources[0]), len(relation.sources)
            if tuple(order[start : start + count]) != relation.sources:
                return False
            order[start : start + count] = relation.products
    return [loop for loop in order if loop in loops] == list(loops)


def require_safe_order(
    plan: Plan, unfolding: Unfolding, loops: Sequence[Var], at: Position | None, *, any_order: bool = False
) -> None:
    """A bound that reads a tensor is proved safe only where the loops before it in the text have a step to take.

    With `any_order`, the bound is about to be used outside all the reduction's loops.
    """
    variables = plan.stage.reduction_variables
    for place, loop in enumerate(loops):
        if loop not in plan.reducing or not unfolding.extents[loop].buffers:
            continue
        reading = [
            n
            for n, root in enumerate(variables)
            if root in unfolding.made_from[loop] and unfolding.extents[root].buffers
        ]
        for other in loops if any_order else loops[place:]:
            earlier = [root for root in variables[: max(reading, default=0)] if root in unfolding.made_from[other]]
            if earlier:
                raise refusal(
                    f"the length of {loop.label} is read from a tensor, which is safe only inside the loop over"
                    f" {earlier[0].label}; keep the two apart, and in the order of the operator's text",
                    at,
                )
