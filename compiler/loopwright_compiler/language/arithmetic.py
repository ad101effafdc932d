"""The type rules: each method takes typed values and builds one operation, with its conversions spelled out."""

import math
from collections.abc import Sequence
from typing import Final

from loopwright_compiler.language import tree
from loopwright_compiler.language.messages import error
from loopwright_compiler.language.numbers import cast_number, fits, fold
from loopwright_compiler.language.promotion import Value, common_type, literal, settled_type
from loopwright_compiler.language.tree import INDEX, Operation, Position
from loopwright_runtime.dtypes import BOOL, F32, F64, U8, DType

FLOAT_FUNCTIONS: Final[tuple[Operation, ...]] = (
    "sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos",
)  # fmt: skip
ROUNDINGS: Final[tuple[Operation, ...]] = ("floor", "ceil", "round")

_BITWISE: Final = {"and": "&", "or": "|", "xor": "^", "invert": "~", "shl": "<<", "shr": ">>"}
_ON_BOOL: Final[dict[Operation, Operation]] = {
    "and": "and", "or": "or", "xor": "xor", "invert": "invert", "add": "or", "max": "or", "mul": "and", "min": "and",
}  # fmt: skip
# Wrapping an operand of these first gives the same result as wrapping at the end.
_MODULAR: Final = frozenset({"add", "sub", "mul", "and", "or", "xor"})


class Arithmetic:
    """Builds the operations of one operator, and gathers its warnings."""

    def __init__(self) -> None:
        self.warnings: dict[Position, str] = {}

    def convert(self, value: Value, dtype: DType) -> tree.Expr:
        """An implied conversion."""
        self.note_widening(value.wraps, value.dtype, dtype)
        return _converted(value.expr, dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        """A written conversion."""
        self.note_widening(value.wraps, value.dtype, dtype)
        operand = value.expr if dtype == F32 else _converted(value.expr, value.dtype)
        return Value(tree.Cast(operand, dtype))

    def settle(self, value: Value) -> tree.Expr:
        """The value as a stage holds it."""
        return self.convert(value, settled_type(value.dtype)) if value.weak else value.expr

    def adopt(self, value: Value, dtype: DType, role: str, at: Position) -> tree.Expr:
        """Converts a value that has no say in its type. An infinity stands for the end of an integer type."""
        number = value.literal
        if number is not None and not dtype.is_float:
            if not math.isinf(number) and not (fits(number, dtype) and number == int(number)):
                raise error(at, f"{role} must be of type {dtype}, which cannot hold {number}; write a value that fits")
            return tree.Constant(cast_number(min(max(number, dtype.lowest), dtype.highest), dtype), dtype)
        if value.dtype.is_float and not dtype.is_float:
            raise error(at, f"{role} must be of type {dtype}, but this is a float; write `{dtype}(...)` around it")
        return self.convert(value, dtype)

    def index(self, value: Value, role: str, at: Position) -> tree.Expr:
        if value.dtype.is_float:
            raise error(at, f"{role} must be an integer, but this is a float; divide with `//`, or write `i64(...)`")
        if value.dtype == BOOL:
            raise error(at, f"{role} must be an integer, but this is a bool; write `1 if ... else 0`")
        return self.convert(value, INDEX)

    def truth(self, value: Value) -> Value:
        if value.dtype == BOOL:
            return value
        return self.compare("ne", value, literal(0))

    def compare(self, operation: Operation, left: Value, right: Value) -> Value:
        dtype = _comparison_type((left, right))
        operands = (_converted(left.expr, dtype), _converted(right.expr, dtype))
        return Value(tree.Apply(operation, operands, BOOL), left.weak and right.weak)

    def choose(self, condition: Value, then: Value, otherwise: Value, at: Position) -> Value:
        branches = (then, otherwise)
        dtype = common_type(branches)
        self._note_lost_literals(branches, dtype, at)
        expr = tree.Conditional(condition.expr, self.convert(then, dtype), self.convert(otherwise, dtype), dtype)
        return Value(expr, then.weak and otherwise.weak, _inherited_wrap(branches, dtype))

    def all_of(self, conditions: Sequence[Value]) -> Value:
        expr = conditions[-1].expr
        for condition in reversed(conditions[:-1]):
            expr = tree.Conditional(condition.expr, expr, tree.Constant(False, BOOL), BOOL)
        return Value(expr, all(condition.weak for condition in conditions))

    def any_of(self, conditions: Sequence[Value]) -> Value:
        expr = conditions[-1].expr
        for condition in reversed(conditions[:-1]):
            expr = tree.Conditional(condition.expr, tree.Constant(True, BOOL), expr, BOOL)
        return Value(expr, all(condition.weak for condition in conditions))

    def apply(self, operation: Operation, operands: Sequence[Value], at: Position) -> Value:
        first = operands[0]
        if operation == "isnan":
            if not first.dtype.is_float:
                return self.compare("ne", first, first)
            return Value(tree.Apply("isnan", (self.convert(first, first.dtype),), BOOL), first.weak)
        if (operation in ROUNDINGS and not first.dtype.is_float) or (operation == "abs" and first.dtype == BOOL):
            return first
        weak = all(operand.weak for operand in operands)
        dtype = _operation_type(operation, operands, weak, at)
        if dtype == BOOL:
            if operation == "add":
                self.warnings[at] = "`+` of two bools is their `or`; to count them, write `i32(...)` around one"
            operation = _ON_BOOL[operation]
        elif operation in ("min", "max") and _comparison_type(operands) != dtype:
            # These compare, so `min(Ids[i], N - 1)` must not wrap N before it has chosen.
            chosen = tree.Apply(operation, tuple(_converted(operand.expr, INDEX) for operand in operands), INDEX)
            return Value(tree.Cast(chosen, dtype), wraps=_inherited_wrap(operands, dtype))
        elif operation not in _MODULAR:
            self._note_lost_literals(operands, dtype, at)
        exprs = tuple(self.convert(operand, dtype) for operand in operands)
        if weak and (folded := _folded(operation, exprs, dtype, at)):
            return folded
        wraps = None if operation in ("and", "mod") else _inherited_wrap(operands, dtype)
        if operation in ("mul", "sub", "pow") and dtype.is_integer and dtype.bits < 32:
            wraps = wraps or at
        return Value(tree.Apply(operation, exprs, dtype), weak, wraps)

    def note_widening(self, wraps: Position | None, narrow: DType, dtype: DType) -> None:
        if wraps and (dtype.is_float or dtype.bits > narrow.bits):
            wide = "i64" if dtype == INDEX else dtype
            self.warnings[wraps] = (
                f"this product or difference wraps in {narrow} before it is widened to {wide}; "
                f"write `{wide}(...)` around one operand, or `{narrow}(...)` around it all if it should wrap"
            )

    def _note_lost_literals(self, operands: Sequence[Value], dtype: DType, at: Position) -> None:
        for number in (operand.literal for operand in operands):
            if number is not None and dtype.is_integer and not fits(number, dtype):
                self.warnings[at] = (
                    f"{number} takes the type {dtype} here and wraps to {cast_number(number, dtype)}; "
                    "to keep its value, cast the other operand to a wider type"
                )


def _operation_type(operation: Operation, operands: Sequence[Value], weak: bool, at: Position) -> DType:
    dtype = common_type(operands)
    if dtype.is_float:
        if operation in _BITWISE:
            cause = f"`{_BITWISE[operation]}` needs integers or bools, but an operand is a float"
            raise error(at, f"{cause}; cast it, as in `i32(x)`, or put brackets around each comparison")
        return dtype
    last = operands[-1].literal
    if operation == "div" or operation in FLOAT_FUNCTIONS:
        return F64 if weak else F32
    if operation == "pow" and _has_minus_sign(operands[1].expr):
        if weak:
            return F64
        raise error(at, "an integer cannot be raised to a negative power; cast it first, as in `f32(x)`")
    if operation == "shl" and weak and last is not None and last >= 64:
        raise error(at, f"a shift by {last} does not fit in 64 bits; shift by less")
    if dtype == BOOL and weak and operation not in ("and", "or", "xor", "invert", "min", "max"):
        return INDEX
    if dtype == BOOL and operation not in _ON_BOOL:
        raise error(at, "this arithmetic is not defined on bools; cast an operand, as in `i32(x)`, or use `not` or `^`")
    return dtype


def _has_minus_sign(expr: tree.Expr) -> bool:
    match expr:
        case tree.Constant(number):
            return number < 0
        case _:
            return isinstance(expr, tree.Apply) and expr.operation == "neg"


def _comparison_type(operands: Sequence[Value]) -> DType:
    """The common type, unless a weak integer might not fit in it."""
    dtype = common_type(operands)
    if dtype == BOOL:
        return INDEX if all(operand.weak for operand in operands) else U8
    weak_integers = [operand.literal for operand in operands if operand.dtype == INDEX]
    if dtype.is_integer and dtype.bits < 64 and any(n is None or not fits(n, dtype) for n in weak_integers):
        return INDEX
    return dtype


def _folded(operation: Operation, operands: Sequence[tree.Expr], dtype: DType, at: Position) -> Value | None:
    numbers = [operand.value for operand in operands if isinstance(operand, tree.Constant)]
    if len(numbers) < len(operands) or (number := fold(operation, numbers, dtype)) is None:
        return None
    if dtype == INDEX and not fits(number, INDEX):
        raise error(at, "this constant does not fit in 64 bits; make it smaller, or write it with floats")
    return literal(number)


def _inherited_wrap(operands: Sequence[Value], dtype: DType) -> Position | None:
    return next((operand.wraps for operand in operands if operand.wraps and operand.dtype == dtype), None)


def _converted(expr: tree.Expr, dtype: DType, levels: int = 8) -> tree.Expr:
    if expr.dtype == dtype:
        return expr
    match expr:
        case tree.Constant(number):
            return tree.Constant(cast_number(number, dtype), dtype)
        case tree.Conditional(condition, tree.Constant() as then, otherwise) if levels:
            # The literals of `1 if c else 0` take the type themselves.
            return tree.Conditional(condition, _converted(then, dtype), _converted(otherwise, dtype, levels - 1), dtype)
        case _ if expr.dtype.is_float and expr.dtype.bits < 32 and dtype != F32:
            return tree.Cast(tree.Cast(expr, F32), dtype)
        case _:
            return tree.Cast(expr, dtype)
