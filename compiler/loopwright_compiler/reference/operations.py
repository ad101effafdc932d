"""Operations and casts on values of any type. Faults are the caller's to pass on."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from loopwright_compiler.reference.floats import apply_float
from loopwright_compiler.reference.integers import apply_integer, wrap
from loopwright_compiler.reference.values import Array, Value, bounded, ends, exact, spread
from loopwright_runtime.dtypes import F32, DType

_COMPARISONS: Final[dict[str, Callable[[Array, Array], Array]]] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


def apply(operation: str, operands: Sequence[Value], dtype: DType, reordered: float | None = None) -> Value:
    """`dtype` is the operands' type. For `reordered`, see `apply_float`."""
    if operation == "isnan":
        return bounded(np.isnan(operands[0].nominal), operands[0].unknown.astype(np.float64))
    if operation in _COMPARISONS:
        return _compare(operation, operands[0], operands[1], dtype)
    if dtype.is_float:
        return apply_float(operation, operands, dtype, reordered)
    return apply_integer(operation, operands, dtype)


def _compare(operation: str, left: Value, right: Value, dtype: DType) -> Value:
    function = _COMPARISONS[operation]
    nominal = function(left.nominal, right.nominal)
    if left.error is None and right.error is None:
        return Value(nominal)
    (left_low, left_high), (right_low, right_high) = ends(left, dtype), ends(right, dtype)
    if operation in ("eq", "ne"):
        either = (left_low <= right_high) & (right_low <= left_high) & (left.uncertain | right.uncertain)
    else:
        either = function(left_low, right_high) != function(left_high, right_low)
    if dtype.is_float:
        either = either | left.unknown | right.unknown
    return bounded(nominal, either.astype(np.float64))


def cast(value: Value, source: DType, target: DType) -> Value:
    if target == source or (source.is_float and target.is_float and target.bits > source.bits):
        return Value(value.nominal, value.error, value.residues)
    if target.kind == "bool":
        return _compare("ne", value, exact(0, source), source)
    if target.is_float:
        return _to_float(value, source, target)
    convert = _saturate if source.is_float else _wrap
    nominal = convert(value.nominal, target)
    if value.error is None:
        return Value(nominal)
    low, high = ends(value, source)
    error = spread(nominal, (convert(low, target), convert(high, target)))
    if source.is_float:
        return bounded(nominal, error)
    wraps = value.uncertain & ((low < target.lowest) | (high > target.highest))
    return Value(nominal, np.where(wraps, np.inf, error), value.residues)  # Wrapping keeps the low bits.


def _to_float(value: Value, source: DType, target: DType) -> Value:
    def rounded(numbers: Array, *steps: DType) -> Array:
        for step in steps:
            numbers = numbers.astype(step.numpy)
        return numbers.astype(np.float64)

    if not source.is_float and not source.is_integer:
        return Value(value.nominal.astype(np.float64), value.error)
    nominal = rounded(value.nominal, target)
    # A kernel may reach a 16-bit type through f32, and so round twice.
    routes = [(target,), (F32, target)] if target.bits == 16 else [(target,)]
    if value.error is None and (target.bits > 16 or source == F32):
        return Value(nominal)
    error = spread(nominal, (rounded(end, *route) for end in ends(value, source) for route in routes))
    return bounded(nominal, error).unknown_where(value.unknown)


def _wrap(integers: Array, target: DType) -> Array:
    return wrap(integers.astype(np.int64, copy=False), target)


def _saturate(floats: Array, target: DType) -> Array:
    too_high = floats >= float(target.highest)
    inside = np.where(too_high | np.isnan(floats), 0, np.maximum(floats, float(target.lowest)))
    return np.where(too_high, target.highest, inside.astype(np.int64))
