"""What each operation means, on NumPy arrays. f16 and bf16 values are held in their own types."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright_compiler.ir.expr import Const, Expr, Op, Sum, Var
from loopwright_runtime.dtypes import BOOL, DType

Array: TypeAlias = "np.ndarray[Any, Any]"


def _shift(left: bool) -> Callable[[Array, Array], Array]:
    def shift(value: Array, count: Array) -> Array:
        bits = value.dtype.itemsize * 8
        fits = (count >= 0) & (count < bits)
        safe = np.where(fits, count, 0).astype(value.dtype)
        emptied = np.zeros_like(value) if left else value >> (bits - 1) >> 1
        return np.where(fits, value << safe if left else value >> safe, emptied)

    return shift


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.asarray(np.power(base.astype(np.float64), exponent))
    unit = np.abs(base.astype(np.int64)) == 1
    raised = np.power(base, np.where(exponent < 0, exponent & 1, exponent).astype(base.dtype))
    return np.where((exponent < 0) & ~unit, 0, raised)


def _precisely(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    return lambda value: function(value.astype(np.float64))


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Any:
    wide = np.float64 if a.dtype == np.float32 else np.longdouble
    return a.astype(wide) * b + c


_OPERATIONS: Final[dict[str, Callable[..., Any]]] = {
    "after": lambda value, *_: value,
    "add": np.add,
    "sub": np.subtract,
    "mul": lambda first, *rest: math.prod(rest, start=first),
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda *operands: np.minimum.reduce(np.broadcast_arrays(*operands)),
    "max": lambda *operands: np.maximum.reduce(np.broadcast_arrays(*operands)),
    "minimum": lambda a, b: np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b)),
    "maximum": lambda a, b: np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b)),
    "pow": _power,
    "and": lambda *operands: np.bitwise_and.reduce(np.broadcast_arrays(*operands)),
    "or": lambda *operands: np.bitwise_or.reduce(np.broadcast_arrays(*operands)),
    "xor": np.bitwise_xor,
    "invert": np.invert,
    "shl": _shift(left=True),
    "shr": _shift(left=False),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "exp": _precisely(np.exp),
    "rough_exp2": _precisely(np.exp2),
    "log": _precisely(np.log),
    "log1p": _precisely(np.log1p),
    "tanh": _precisely(np.tanh),
    "erf": _precisely(np.vectorize(math.erf, otypes=[np.float64])),
    "sigmoid": _precisely(lambda value: np.exp(-np.logaddexp(0, -value))),
    "sin": _precisely(np.sin),
    "cos": _precisely(np.cos),
    "fma": _fused_multiply_add,
    "dot": lambda a, b, c, d: a.astype(np.int64) * b + c.astype(np.int64) * d,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "isnan": np.isnan,
    "nonneg": lambda value: value >= 0,
    "within": lambda position, extent: (position >= 0) & (position < extent),
}


def compute(name: str, operands: list[Array], dtype: DType) -> Array:
    """Any operation but `select` and `fault`, which need control flow."""
    with np.errstate(all="ignore"):
        if name == "cast":
            return _convert(operands[0], dtype)
        if name == "bitcast":
            return operands[0].view(dtype.numpy)
        return np.asarray(_OPERATIONS[name](*operands)).astype(dtype.numpy, copy=False)


def _convert(value: Array, dtype: DType) -> Array:
    if dtype is BOOL:
        return np.asarray(value != 0)
    if dtype.is_float or value.dtype.kind in "biu":
        return value.astype(dtype.numpy)
    wide = np.nan_to_num(value.astype(np.float64), nan=0)
    inside = (wide > dtype.lowest) & (wide < dtype.highest)
    ends = np.where(wide > 0, dtype.highest, dtype.lowest)
    return np.where(inside, np.where(inside, wide, 0).astype(np.int64), ends).astype(dtype.numpy)


def evaluate_index(expr: Expr, values: Mapping[Var, Any]) -> Array:
    """An expression that is not from data, at the points that `values` give."""
    done: dict[Expr, Array] = {variable: np.asarray(value) for variable, value in values.items()}

    def visit(node: Expr) -> Array:
        if node not in done:
            operands = [visit(child) for child in node.children]
            match node:
                case Const(value):
                    done[node] = np.asarray(value)
                case Sum(terms, offset):
                    done[node] = np.asarray(sum((v * c for v, (_, c) in zip(operands, terms, strict=True)), offset))
                case Op("select"):
                    done[node] = np.where(operands[0], operands[1], operands[2])
                case Op(name):
                    done[node] = compute(name, operands, node.dtype)
        return done[node]

    return visit(expr)
