"""Single numbers: rounding them to a type, and folding arithmetic among literals."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright_compiler.language.tree import INDEX, Operation
from loopwright_runtime.dtypes import BF16, BOOL, F16, F32, F64, DType

Number: TypeAlias = int | float | bool

# The bits of the significand, and the exponent of the first power of two that overflows.
_FLOAT_FORMATS: Final = {F16: (11, 16), BF16: (8, 128), F32: (24, 128), F64: (53, 1024)}

_INTEGER_FOLDS: Final[dict[Operation, Callable[..., int]]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "floordiv": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    # Counts are cut to where the outcome is settled, so that `9 ** 9 ** 9` overflows at once.
    "pow": lambda base, exponent: base ** min(exponent, 64 + exponent % 2),
    "shl": lambda value, bits: value << min(bits, 64) if bits >= 0 else 0,
    "shr": lambda value, bits: value >> (bits if 0 <= bits < 64 else 64),
}

_FLOAT_FOLDS: Final[dict[Operation, Callable[..., Any]]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": np.power,
}


def fits(value: Number, dtype: DType) -> bool:
    return dtype.lowest <= value <= dtype.highest


def cast_number(value: Number, dtype: DType) -> Number:
    """What the language's cast gives: integers wrap, floats saturate as integers, and rounding happens once."""
    if dtype == BOOL:
        return bool(value)
    if dtype.is_float:
        return _round(value, *_FLOAT_FORMATS[dtype])
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, dtype.lowest), dtype.highest))
    return (value - dtype.lowest) % (1 << dtype.bits) + dtype.lowest


def fold(operation: Operation, operands: list[Number], dtype: DType) -> Number | None:
    """The value of arithmetic on literals, or None if it is not folded. An integer may come out past 64 bits."""
    if dtype == INDEX and operation in _INTEGER_FOLDS:
        return _INTEGER_FOLDS[operation](*operands)
    if dtype == F64 and operation in _FLOAT_FOLDS:
        with np.errstate(all="ignore"):
            return float(_FLOAT_FOLDS[operation](*operands))
    return None


def _round(value: Number, precision: int, overflow: int) -> float:
    if value == 0 or not math.isfinite(value):
        return float(value)
    exponent = value.bit_length() if isinstance(value, int) else math.frexp(value)[1]
    step = Fraction(2) ** (max(exponent, 3 - overflow) - precision)
    magnitude = round(abs(Fraction(value)) / step) * step
    return math.copysign(math.inf if magnitude >= 1 << overflow else magnitude, value)
