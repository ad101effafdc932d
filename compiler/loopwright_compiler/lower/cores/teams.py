"""How a tile is dealt out to a team of threads, and what a schedule that does so must keep to."""

from collections.abc import Sequence
from math import ceil, prod
from typing import Final, NamedTuple

from loopwright_compiler.ir.expr import Expr, Var
from loopwright_compiler.ir.matrix import TERMS
from loopwright_compiler.ir.stmt import THREAD_INDICES
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.schedule.state import Mark, Plan, Role, refusal
from loopwright_compiler.schedule.teams import half_factors
from loopwright_runtime.cuda.target import WARP

LANES_IN_A_ROW: Final = 4
MEMBER: Final = THREAD_INDICES[0]

_LONGEST_DEALT: Final = 1024


class Digit(NamedTuple):
    """One place of a row's or a column's number. Each thread takes all its values, or only its own `lane`."""

    label: str
    radix: int
    lane: Expr | None = None


def digits(role: Role, threads: int) -> list[Digit]:
    """The lowest first. What is left above them is the number of an instruction's tile."""
    if role == "columns":
        return [Digit("pair", 2), Digit("lane", LANES_IN_A_ROW, MEMBER % LANES_IN_A_ROW)]
    warps = [Digit("warp", threads // WARP, MEMBER // WARP)] if threads > WARP else []
    return [Digit("lane", WARP // LANES_IN_A_ROW, MEMBER % WARP // LANES_IN_A_ROW), Digit("half", 2), *warps]


def digits_of(loop: Var, mark: Mark, longest: float, threads: int) -> list[Digit]:
    """All the places of a loop that takes at most so many steps. An instruction's terms have none."""
    assert mark.role is not None
    if instruction := mark.instruction:
        steps = {"rows": instruction.rows, "columns": instruction.columns, "terms": TERMS}[mark.role]
        if longest > steps:
            cause = f"{instruction.name} takes {steps} {mark.role}, and {loop.label} may have more steps"
            raise refusal(f"{cause}; split it by {steps}, and use the inner loop", mark.at)
        longest = steps
    elif longest > _LONGEST_DEALT:
        cause = f"a team unrolls {loop.label}, which may have more than {_LONGEST_DEALT} steps"
        raise refusal(f"{cause}; split it, and distribute the inner loop", mark.at)
    if mark.role == "terms":
        return []
    places = digits(mark.role, threads)
    tiles = ceil(max(longest, 1) / prod([place.radix for place in places]))
    return [*places, Digit("tile", tiles)] if tiles > 1 else places


def own_position(role: Role, threads: int, steps: Sequence[Expr]) -> Expr:
    """The row or column that this thread holds at these values of the digits that it counts through, lowest first."""
    *lower, position = steps
    for digit in reversed(digits(role, threads)):
        position = position * digit.radix + (lower.pop() if digit.lane is None else digit.lane)
    return position


def team_size(plans: Sequence[Plan], machine: Machine) -> int | None:
    """The threads along `threadIdx.x` in a launch of these stages, if any is dealt out to teams."""
    marks = [mark for plan in plans for mark in plan.marks.values()]
    if not any(mark.role for mark in marks):
        return None
    for plan in plans:
        _check_intact(plan)
    products = [(mark, mark.instruction) for mark in marks if mark.instruction]
    for mark, instruction in products:
        if not machine.has_instruction(instruction):
            needs = "cuda:sm_90 and no other" if instruction.is_asynchronous else "cuda:sm_80 or later"
            raise refusal(f"{instruction.name} needs {needs}, and the target is {machine.name}", mark.at)
        if instruction.threads != (first := products[0][1]).threads:
            cause = f"{instruction.name} and {first.name} take teams of different sizes"
            raise refusal(f"{cause}; use one kind in a launch", mark.at)
    for mark in marks:
        if mark.is_virtual:
            raise refusal("a launch with teams has no virtual threads; unroll this loop inside the team", mark.at)
    return products[0][1].threads if products else WARP


def _check_intact(plan: Plan) -> None:
    """Later steps may have moved the tile's loops, or handed some of them to another stage."""
    roles = plan.roles
    if not roles:
        return
    mark = plan.marks[next(iter(roles.values()))]
    if plan.instruction:
        is_innermost = plan.loops[-3:] == (roles.get("rows"), roles.get("columns"), roles.get("terms"))
        is_intact = is_innermost and half_factors(plan.stage.reduction) is not None
    else:
        is_intact = "rows" in roles
    if not is_intact:
        cause = f"a later step breaks up the loops of this tile, or changes what {plan.name} computes"
        raise refusal(f"{cause}; {mark.step} last", mark.at)
    for loop, other in plan.marks.items():
        if other.step == "vectorize":
            raise refusal(f"{plan.name} is dealt out to a team, and has no vector lanes; unroll {loop.label}", other.at)
        if other.thread_indices and loop in plan.reducing and not other.role:
            raise refusal(f"teams do not combine their results; rfactor {loop.label} first", other.at)
