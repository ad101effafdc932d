"""Operations on integers and bool: exact, unless an operand came from a float that could go either way."""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Final

import numpy as np

from loopwright_compiler.reference.values import Array, Value, bounded, ends, spread
from loopwright_runtime.dtypes import DType


def _power(base: Array, exponent: Array) -> Array:
    """A negative power is cut toward zero, so only 1 and -1 survive it."""
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


# In int64, NumPy's division by 0 gives 0, and its shifts by a count outside [0, 64) shift every bit out.
_FUNCTIONS: Final[dict[str, Callable[..., Array]]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "pow": _power,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "invert": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
_MONOTONIC: Final = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max"})
_MONOTONIC_IN_FIRST: Final = frozenset({"floordiv", "shr"})
_SAFE_IN_INT64: Final = 2**31


def wrap(integers: Array, dtype: DType) -> Array:
    return integers if dtype.bits == 64 or not dtype.is_integer else integers.astype(dtype.numpy).astype(np.int64)


def wrap_bounded(integers: Array, error: Array | None, dtype: DType) -> Value:
    """Wrap into `dtype`. A bound that crosses the type's end says nothing any more."""
    nominal = wrap(integers, dtype)
    if error is None:
        return Value(nominal)
    crosses = (error > 0) & ((nominal - error < dtype.lowest) | (nominal + error > dtype.highest))
    return bounded(nominal, np.where(crosses, np.inf, error))


def apply_integer(operation: str, operands: Sequence[Value], dtype: DType) -> Value:
    function = _FUNCTIONS[operation]
    unwrapped = function(*(operand.nominal for operand in operands))
    if all(operand.error is None for operand in operands):
        return Value(wrap(unwrapped, dtype))

    choices = [list(ends(operand, dtype)) for operand in operands]
    if operation == "abs":
        choices[0].append(np.clip(0, *choices[0]))
    corners = [function(*corner) for corner in itertools.product(*choices)]
    error = spread(unwrapped, corners)
    if not dtype.is_integer:
        return bounded(unwrapped, error)

    # The corners are the extremes only if the function is monotonic and none of them wraps.
    doubts = [wrap(corner, dtype) != corner for corner in corners]
    if operation not in ("min", "max"):
        doubts += [(end > _SAFE_IN_INT64) | (end < -_SAFE_IN_INT64) for choice in choices for end in choice]
    if operation not in _MONOTONIC:
        doubts.append(operands[-1].uncertain if operation in _MONOTONIC_IN_FIRST else np.asarray(True))
    uncertain: Array = reduce(np.logical_or, (operand.uncertain for operand in operands))
    return bounded(wrap(unwrapped, dtype), np.where(uncertain & reduce(np.logical_or, doubts), np.inf, error))
