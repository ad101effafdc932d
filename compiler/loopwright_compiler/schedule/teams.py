"""The steps that deal a tile out to a team of threads: the tensor cores' products, and the stages around them."""

from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr, Load, Op, Reduction, Var
from loopwright_compiler.ir.folds import product_factors
from loopwright_compiler.ir.matrix import TERMS, Instruction
from loopwright_compiler.ir.stmt import THREAD_INDICES
from loopwright_compiler.schedule.loops import marked
from loopwright_compiler.schedule.state import Mark, Marking, Plan, Role, Schedule, listed, refusal
from loopwright_runtime.dtypes import BF16, F16, F32, DType

_ROLES: Final[tuple[Role, ...]] = ("rows", "columns", "terms")


def in_half(expr: Expr, dtype: DType) -> Expr | None:
    """The same value in a 16-bit float type, if that is sure to hold it."""
    match expr:
        case _ if expr.dtype is dtype:
            return expr
        case Const(value):
            return narrow if (narrow := build.constant(value, dtype)).value == value else None
        case Op("cast", (operand,)) if operand.dtype.is_float and operand.dtype.bits < expr.dtype.bits:
            return in_half(operand, dtype)
        case Op("cast", (operand,)) if not operand.dtype.is_float and operand.dtype.bits <= 8:
            return build.cast(expr, dtype)
        case Load(buffer) if buffer.holds is dtype:
            return build.cast(expr, dtype)
        case Op("select", (condition, then, otherwise)):
            first, second = in_half(then, dtype), in_half(otherwise, dtype)
            return None if first is None or second is None else build.select(condition, first, second)
        case Op("neg" | "abs" | "min" | "max", operands) if all(in_half(part, dtype) is not None for part in operands):
            return build.cast(expr, dtype)
    return None


def half_factors(reduction: Reduction | None) -> tuple[Expr, ...] | None:
    """The two factors of each term in their 16-bit type, if the reduction is a sum that tensor cores can do."""
    factors = product_factors(reduction, F32) or ()
    for dtype in (F16, BF16):
        if len(narrow := [half for factor in factors if (half := in_half(factor, dtype)) is not None]) == 2:
            return tuple(narrow)
    return None


def multiply(schedule: Schedule, plan: Plan, loop: Var, instruction: Instruction) -> Schedule:
    if half_factors(plan.stage.reduction) is None:
        raise refusal(
            f"{instruction.name} computes sum(a * b for ...) with a and b both f16 or both bf16, and {plan.name} is"
            " something else; round a wider factor in the operator, as f16(a) does"
        )
    inward = plan.loops[plan.loops.index(loop) :]
    if [other in plan.reducing for other in inward] != [False, False, True]:
        raise refusal(
            f"{instruction.name} takes loops over {instruction.rows} rows and {instruction.columns} columns around a"
            f" reduction loop of {TERMS} steps, and the loops from {loop.label} inward are {listed(inward)}; split and"
            " reorder them"
        )
    return _dealt(schedule, plan, inward, "tensorize", instruction)


def distribute(schedule: Schedule, plan: Plan, rows: Var, columns: Var | None = None) -> Schedule:
    if rows in plan.reducing:
        raise refusal(f"rows are a spatial loop ({listed(plan.spatial_loops)}); only columns may be a reduction's")
    return _dealt(schedule, plan, (rows,) if columns is None else (rows, columns), "distribute", None)


def _dealt(
    schedule: Schedule, plan: Plan, loops: tuple[Var, ...], step: Marking, instruction: Instruction | None
) -> Schedule:
    for other, mark in plan.marks.items():
        if THREAD_INDICES[0] in mark.thread_indices and other not in loops:
            raise refusal(
                f"{step} deals the tile out along threadIdx.x, which line {mark.at.line} already gives to"
                f" {other.label}; bind teams to threadIdx.y"
            )
    for loop, role in zip(loops, _ROLES, strict=False):
        mark = Mark(step, schedule.at, role=role, instruction=instruction)
        schedule = marked(schedule, schedule.plans[plan.name], loop, mark)
    return schedule
