"""The built-in reductions, as reducers."""

from collections.abc import Callable
from math import inf
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr, Reducer
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_runtime.dtypes import BOOL, DType


def _lowest(dtype: DType) -> float:
    return -inf if dtype.is_float else dtype.lowest


def _highest(dtype: DType) -> float:
    return inf if dtype.is_float else dtype.highest


_SIMPLE: Final[dict[str, tuple[str, Callable[[DType], float]]]] = {
    "sum": ("add", lambda _: 0),
    "prod": ("mul", lambda _: 1),
    "max": ("max", _lowest),
    "min": ("min", _highest),
    "any": ("or", _lowest),
    "all": ("and", _highest),
}


def simple_reducer(kind: str, dtype: DType, numbering: Numbering) -> Reducer:
    if dtype is BOOL:
        kind = {"max": "any", "min": "all"}.get(kind, kind)
    operation, identity = _SIMPLE[kind]
    left, right = numbering.variable("state", dtype), numbering.variable("term", dtype)
    combine = (build.apply(operation, left, right),)
    return Reducer((left,), (right,), combine, combine, (build.constant(identity(dtype), dtype),))


def search_reducer(kind: str, dtype: DType, counter: DType, numbering: Numbering) -> Reducer:
    """`argmax` or `argmin`, on pairs of a value and its position in the loop. Position -1 marks the identity."""
    best, place = numbering.variable("value", dtype), numbering.variable("position", counter)
    value, position = numbering.variable("term", dtype), numbering.variable("term_position", counter)

    def beats(challenger: Expr, holder: Expr) -> Expr:
        no_better = challenger <= holder if kind == "argmax" else holder <= challenger
        return ~no_better & ~build.apply("isnan", holder) if dtype.is_float else ~no_better

    def choose(take: Expr) -> tuple[Expr, ...]:
        return build.select(take, value, best), build.select(take, position, place)

    wins = beats(value, best) | (place < 0)
    wins_tie = ~beats(best, value) & (position < place)
    worst = _lowest(dtype) if kind == "argmax" else _highest(dtype)
    identity = (build.constant(worst, dtype), Const(-1, counter))
    return Reducer(
        (best, place), (value, position), choose((wins | wins_tie) & (position >= 0)), choose(wins), identity
    )


def is_simple(reducer: Reducer, operation: str) -> bool:
    """Whether it is the built-in reducer that applies this operation, and no custom one that looks like it."""
    return reducer.left[0].label == "state" and build.is_op(reducer.combine[0], operation)
