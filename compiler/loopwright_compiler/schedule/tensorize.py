"""Hardware instructions that stand for a small nest of loops."""

from dataclasses import replace
from typing import Final, NamedTuple

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr, Load, Op, Reduction, Var
from loopwright_compiler.ir.folds import product_factors
from loopwright_compiler.ir.matrix import INSTRUCTIONS, MMA
from loopwright_compiler.ir.walk import substitute
from loopwright_compiler.schedule.loops import marked, vectorize
from loopwright_compiler.schedule.state import Mark, Plan, Schedule, listed, refusal
from loopwright_compiler.schedule.teams import multiply
from loopwright_runtime.dtypes import I16, I32

PAIRWISE_DOT: Final = "dot2_i16"
"""In each lane, adds two products of 16-bit integers to a 32-bit sum: x86's `pmaddwd`."""

DOT_TERMS: Final = 2


def dot_factors(reduction: Reduction | None) -> tuple[Expr, ...] | None:
    """The two factors of each term, in their narrow types, if the reduction is a sum that the instruction can do."""
    factors = [_in_16_bits(factor) for factor in product_factors(reduction, I32) or ()]
    fitting = tuple([factor.value for factor in factors if factor])
    return fitting if len(fitting) == len(factors) == 2 else None


class _Narrow(NamedTuple):
    value: Expr
    lowest: float
    highest: float


def _in_16_bits(expr: Expr) -> _Narrow | None:
    """The same value in a narrow type, if it is one, or a sum or difference of such that is sure to fit."""
    narrow: _Narrow | None = None
    match expr:
        case Const(value):
            narrow = _Narrow(build.constant(value, I16), value, value) if abs(value) <= I16.highest else None
        case Op("cast", (operand,)) if operand.dtype.is_integer and operand.dtype.bits <= I16.bits:
            dtype = (isinstance(operand, Load) and operand.buffer.holds) or operand.dtype
            narrow = _Narrow(operand, dtype.lowest, dtype.highest)
        case Op("add" | "sub" as name, (first, second)) if (left := _in_16_bits(first)) and (
            right := _in_16_bits(second)
        ):
            least, most = (right.lowest, right.highest) if name == "add" else (-right.highest, -right.lowest)
            value16 = build.apply(name, build.cast(left.value, I16), build.cast(right.value, I16))
            narrow = _Narrow(value16, left.lowest + least, left.highest + most)
    return narrow if narrow and I16.lowest <= narrow.lowest and narrow.highest <= I16.highest else None


def tensorize(schedule: Schedule, plan: Plan, loop: Var, name: str) -> Schedule:
    if name in INSTRUCTIONS:
        return multiply(schedule, plan, loop, INSTRUCTIONS[name])
    if name != PAIRWISE_DOT:
        raise refusal(
            f'there is no instruction {name!r}; there are "{PAIRWISE_DOT}", "{MMA.name}", and "wgmma_m64nNk16" with a'
            " multiple of 8 up to 256 for N"
        )
    if dot_factors(plan.stage.reduction) is None:
        raise refusal(
            f"{PAIRWISE_DOT} computes sum(i32(a) * i32(b) for ...) with a and b of the types i8, u8 or i16, or"
            f" differences of such that fit in i16, and {plan.name} is something else; use vectorize"
        )
    inward = plan.loops[plan.loops.index(loop) :]
    if [other in plan.reducing for other in inward] != [False, True]:
        raise refusal(
            f"{PAIRWISE_DOT} takes a spatial loop around a reduction loop of {DOT_TERMS} steps, and the loops from"
            f" {loop.label} inward are {listed(inward)}; split the reduction by {DOT_TERMS}, and reorder"
        )
    schedule = vectorize(schedule, plan, loop)
    return marked(schedule, schedule.plans[plan.name], inward[1], Mark("tensorize", schedule.at))


def as_dot(reduction: Reduction, step: Var, conditions: list[Expr]) -> Reduction:
    """One term for both values of `step`. A pair for which the conditions fail reads nothing, and adds 0."""
    factors = dot_factors(reduction)
    assert factors is not None
    counts = build.in_turn(conditions)
    guarded = [build.select(counts, factor, build.constant(0, factor.dtype)) for factor in factors]
    operands = [substitute(factor, {step: build.index(n)}) for n in range(DOT_TERMS) for factor in guarded]
    return replace(reduction, terms=(build.apply("dot", *operands),))
