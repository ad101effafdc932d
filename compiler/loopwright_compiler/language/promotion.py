"""Values while they are being typed, and the type in which several of them meet."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from loopwright_compiler.language import tree
from loopwright_compiler.language.numbers import Number
from loopwright_compiler.language.tree import INDEX, Position
from loopwright_runtime.dtypes import BOOL, DTYPES, F32, F64, I64, DType


@dataclass(frozen=True, slots=True)
class Value:
    expr: tree.Expr
    weak: bool = False
    """It acts like a Python number: held as bool, INDEX or f64 until it meets a type."""
    wraps: Position | None = None
    """Where a product or difference of narrow integers that it comes from may have wrapped."""

    @property
    def dtype(self) -> DType:
        """The type that arithmetic sees."""
        return computed_type(self.expr.dtype)

    @property
    def literal(self) -> Number | None:
        return self.expr.value if self.weak and isinstance(self.expr, tree.Constant) else None


def literal(number: Number) -> Value:
    dtype = BOOL if isinstance(number, bool) else INDEX if isinstance(number, int) else F64
    return Value(tree.Constant(number, dtype), weak=True)


def computed_type(stored: DType) -> DType:
    return F32 if stored.is_float and stored.bits < 32 else stored


def settled_type(weak: DType) -> DType:
    """The type of a weak value that meets no operand of its own kind or a higher one."""
    return {INDEX: I64, F64: F32}.get(weak, weak)


def promote(left: DType, right: DType) -> DType:
    """PyTorch's rule: floats beat integers, which beat bool, and within a kind the result holds both."""
    if _category(left) != _category(right):
        return max(left, right, key=_category)
    if left.kind == right.kind:
        return max(left, right, key=lambda dtype: dtype.bits)
    signed, unsigned = (left, right) if left.kind == "signed" else (right, left)
    return DTYPES[f"i{max(signed.bits, 2 * unsigned.bits)}"]


def common_type(values: Iterable[Value]) -> DType:
    """The type in which values meet. If all are weak it is bool, INDEX or f64, and the result is weak too."""
    strong: list[DType] = []
    weak = BOOL
    for value in values:
        if value.weak:
            weak = promote(weak, value.dtype)
        else:
            strong.append(value.dtype)
    if not strong:
        return weak
    dtype = reduce(promote, strong)
    return settled_type(weak) if _category(weak) > _category(dtype) else dtype


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else 1 if dtype.is_integer else 0
