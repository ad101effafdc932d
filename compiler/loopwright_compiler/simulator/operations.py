"""Each operation as a function of values. `ir.numeric` gives the meaning; the commonest have a quicker equal here."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Final

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir import numeric
from loopwright_compiler.ir.expr import Op
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.simulator.frame import Value
from loopwright_runtime.dtypes import BOOL, F32, DType

_HALF_RANGE: Final = 1 << 63


def wrapped(index: Value) -> Value:
    """Python's ints grow without end, but indices have 64 bits."""
    if type(index) is int and not -_HALF_RANGE <= index < _HALF_RANGE:
        return (index + _HALF_RANGE) % (2 * _HALF_RANGE) - _HALF_RANGE
    return index


def scalar(value: Value, dtype: DType) -> Value:
    return int(value) if dtype is INDEX else dtype.numpy.type(value)


def _extreme(of_ints: Callable[[int, int], int], of_arrays: np.ufunc) -> Callable[[Value, Value], Value]:
    return lambda a, b: of_ints(a, b) if type(a) is int and type(b) is int else of_arrays(a, b)


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    if type(a) is ndarray or type(b) is ndarray or type(c) is ndarray:
        return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)
    return np.float32(float(a) * float(b) + float(c))


_TESTS: Final[dict[str, Callable[..., Value]]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "nonneg": lambda index: index >= 0,
    "within": lambda index, extent: (index >= 0) & (index < extent),
}
_ON_BOOLS: Final[dict[str, Callable[..., Value]]] = {
    "and": operator.and_,
    "or": operator.or_,
    "invert": lambda truth: truth ^ True,
}
_ON_INDICES: Final[dict[str, Callable[..., Value]]] = {
    "mul": lambda a, b: wrapped(a * b),
    "floordiv": lambda a, b: 0 if type(b) is int and not b else wrapped(a // b),
    "mod": lambda a, b: 0 if type(b) is int and not b else a % b,
    "min": _extreme(min, np.minimum),
    "max": _extreme(max, np.maximum),
}
_ON_NUMBERS: Final[dict[str, Callable[..., Value]]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": np.minimum,
    "max": np.maximum,
}


def function_of(node: Op) -> Callable[..., Value]:
    """For any operation but `select` and `fault`."""
    name, dtype = node.name, node.dtype
    if name == "fma" and dtype is F32:
        return _multiply_add
    table = _TESTS | _ON_BOOLS if dtype is BOOL else _ON_INDICES if dtype is INDEX else _ON_NUMBERS
    if quick := table.get(name):
        return quick if len(node.children) <= 2 else lambda *operands: reduce(quick, operands)
    kinds = [child.dtype.numpy for child in node.children]

    def compute(*operands: Value) -> Value:
        result: ndarray = numeric.compute(name, list(map(np.asarray, operands, kinds)), dtype)
        return result if result.ndim else int(result) if dtype is INDEX else result[()]

    return compute
