"""Floating-point operations in float64, with the error that a kernel may make in the operator's own type."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Final

import numpy as np

from loopwright_compiler.reference.values import Array, Value, bounded, distance, ends, spread
from loopwright_runtime.dtypes import DType


@dataclass(frozen=True, slots=True)
class Format:
    roundoff: float
    tiny: float
    """The least normal number. Anything smaller may be flushed to 0."""
    largest: float
    integers: float
    """Integers up to this are held exactly."""


FORMATS: Final = {
    32: Format(2.0**-24, 2.0**-126, float(np.finfo(np.float32).max), 2.0**24),
    # The roundoff is doubled, because here the reference errs as much as the kernel.
    64: Format(2.0**-52, 2.0**-1022, float(np.finfo(np.float64).max), 2.0**53),
}

_erf: Final = np.frompyfunc(math.erf, 1, 1)

# Each function, and the error in ulp that a kernel's may have.
_FUNCTIONS: Final[dict[str, tuple[Callable[..., Array], int]]] = {
    "add": (np.add, 1),
    "sub": (np.subtract, 1),
    "mul": (np.multiply, 1),
    "div": (np.divide, 1),
    "sqrt": (np.sqrt, 1),
    "min": (np.minimum, 0),
    "max": (np.maximum, 0),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
    "round": (np.rint, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 4),
    "exp": (np.exp, 4),
    "log": (np.log, 4),
    "log1p": (np.log1p, 4),
    "tanh": (np.tanh, 4),
    "erf": (lambda x: np.asarray(_erf(x), np.float64), 4),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "sin": (np.sin, 4),
    "cos": (np.cos, 4),
    "pow": (np.power, 8),
}
_ERROR_NEAR_ZEROS_OF_SINE: Final = 1e-7
_SMALL_INTEGER: Final = 4096


def apply_float(operation: str, operands: Sequence[Value], dtype: DType, reordered: float | None = None) -> Value:
    """`reordered` is for a custom reducer, which a kernel applies to other operands: it multiplies each rounding."""
    if operation in ("neg", "abs"):
        return Value(-operands[0].nominal if operation == "neg" else np.abs(operands[0].nominal), operands[0].error)
    if operation in ("floordiv", "mod"):
        return _divide_with_remainder(operation, operands, dtype)
    function, ulps = _FUNCTIONS[operation]
    nominal = function(*(operand.nominal for operand in operands))
    inherited = _inherited_error(operation, nominal, operands, dtype)
    if ulps == 0:
        return Value(nominal) if inherited is None else bounded(nominal, inherited)

    form = FORMATS[dtype.bits]
    magnitude = np.abs(nominal)
    if reordered and operation in ("add", "sub"):
        magnitude = np.abs(operands[0].nominal) + np.abs(operands[1].nominal)  # They may not cancel in another order.
    if inherited is not None:
        magnitude = magnitude + inherited
    error = magnitude * (2 * ulps * form.roundoff * (reordered or 1)) + form.tiny
    if operation in ("sin", "cos"):
        error = error + _ERROR_NEAR_ZEROS_OF_SINE * form.roundoff / FORMATS[32].roundoff
    if ulps == 1 and (inherited is None or not inherited.all()):
        unrounded = _needs_no_rounding(nominal, operands, dtype, bool(reordered))
        error = error * ~(unrounded if inherited is None else unrounded & (inherited == 0))
    if inherited is not None:
        error = error + inherited
    if magnitude.max(initial=0) < form.largest / 2:
        return bounded(nominal, error)
    error = np.where(np.isfinite(nominal), error, 0 if inherited is None else inherited)
    if reordered:
        error = np.where(np.isfinite(magnitude) & (magnitude > form.largest), np.inf, error)
    # A product that is fused with an addition can come back from just past the limit.
    return overflow(nominal, error, form, margin=2 if operation == "mul" else 1)


def overflow(nominal: Array, error: Array, form: Format, margin: float = 1) -> Value:
    """Turn what is surely too large into an infinity, and what may be so into an unknown."""
    magnitude = np.abs(nominal)
    error = np.where(np.isnan(error), np.inf, error)
    surely = np.isfinite(nominal) & (magnitude - error > form.largest * margin)
    maybe = np.isfinite(nominal) & (magnitude + error > form.largest)
    return bounded(
        np.where(magnitude > form.largest * (1 + form.roundoff), np.copysign(np.inf, nominal), nominal),
        np.where(surely, 0, np.where(maybe, np.inf, error)),
    )


def _needs_no_rounding(nominal: Array, operands: Sequence[Value], dtype: DType, reordered: bool) -> Array:
    numbers = [nominal]
    if reordered or dtype.bits == 64:
        numbers += [operand.nominal for operand in operands]
    if reordered:
        fits = [(np.rint(x) == x) & (np.abs(x) <= _SMALL_INTEGER) for x in numbers]
    else:
        # The product of two numbers that fit float32 is exact in float64, so fusing it changes nothing.
        fits = [x.astype(np.float32) == x for x in numbers]
    return np.asarray(reduce(np.logical_and, fits))


def _inherited_error(operation: str, nominal: Array, operands: Sequence[Value], dtype: DType) -> Array | None:
    """How far the operands' errors can move the unrounded result."""
    errors = [operand.error for operand in operands if operand.error is not None]
    if not errors:
        return None
    left, right = operands[0], operands[-1]
    if operation in ("sin", "cos"):
        return left.error
    if operation in ("add", "sub", "mul"):
        if operation != "mul":
            error: Array = reduce(np.add, errors)
        elif right.error is None or left.error is None:
            error = errors[0] * np.abs((right if right.error is None else left).nominal)
        else:
            error = left.error * (np.abs(right.nominal) + right.error) + right.error * np.abs(left.nominal)
        if np.isfinite(error.max(initial=0) + nominal.sum()):
            return error

    # The rest are monotonic in each operand, on either side of 0: the extremes are at the corners.
    choices = [[operand.nominal] if operand.error is None else list(ends(operand, dtype)) for operand in operands]
    unknown: Array = reduce(np.logical_or, (operand.unknown for operand in operands))
    if operation == "div" and right.error is not None:
        unknown = unknown | (right.uncertain & (np.abs(right.nominal) <= right.error))
    if operation == "pow":
        # 0 ** y is an extreme, and x ** 0 and 1 ** y are 1 even for NaN.
        for choice, specials in zip(choices, ((0, 1), (0,)), strict=True):
            choice += [np.clip(special, *choice) for special in specials if len(choice) == 2]
    function = _FUNCTIONS[operation][0]
    error = spread(nominal, (function(*corner) for corner in itertools.product(*choices)))
    return np.where(unknown, np.inf, error) if unknown.any() else error


def _divide_with_remainder(operation: str, operands: Sequence[Value], dtype: DType) -> Value:
    """Python's result, with a bound that also admits the one from `floor(a / b)`."""
    left, right = operands
    plain = apply_float("floor", [apply_float("div", operands, dtype)], dtype)
    if operation == "mod":
        plain = apply_float("sub", [left, apply_float("mul", [right, plain], dtype)], dtype)
    nominal = (np.mod if operation == "mod" else np.floor_divide)(left.nominal, right.nominal)
    error = distance(nominal, plain.nominal) + plain.radius
    if operation == "floordiv":
        form = FORMATS[dtype.bits]
        error = error + np.where(np.abs(nominal) > form.integers / 4, 4 * form.roundoff * np.abs(nominal), 0)
    # Against an infinite divisor the result jumps with the dividend's sign, which the quotient does not show.
    return bounded(nominal, error).unknown_where(np.isinf(right.nominal) & left.uncertain)
