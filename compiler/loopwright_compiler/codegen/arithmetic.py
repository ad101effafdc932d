"""The operations that are a few instructions each, on scalars and vectors alike. None traps, whatever its operands."""

from collections.abc import Sequence
from functools import reduce
from typing import Final

from loopwright_compiler.codegen.text import Function, Value, element_type, filled, like, literal
from loopwright_runtime.dtypes import BOOL, DType

_FLOAT_OPCODES: Final = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS: Final = {
    "abs": "fabs",
    "round": "roundeven",
    **{name: name for name in ("floor", "ceil", "sqrt", "fma")},
}


def operate(function: Function, name: str, operands: Sequence[Value], dtype: DType) -> Value:
    """`dtype` is that of the operands."""
    return (_on_floats if dtype.is_float else _on_integers)(function, name, operands, dtype)


def _on_floats(function: Function, name: str, operands: Sequence[Value], dtype: DType) -> Value:
    first, last = operands[0], operands[-1]
    match name:
        case "add" | "sub" | "mul" | "div":
            return function.binary(_FLOAT_OPCODES[name], first, last)
        case "neg":
            return function.let(first.element, first.lanes, f"fneg {first}")
        case "lt" | "le" | "eq":
            return function.compare(f"fcmp o{name}", first, last)
        case "isnan":
            return function.compare("fcmp uno", first, first)
        case "min" | "max":
            if not first.name.startswith("%"):
                first, last = last, first
            # This is x86's own min or max, and passes on a NaN in `first`. One in `last` sets every bit, which makes a
            # NaN without a blend. That test folds away for a constant.
            better = function.compare("fcmp olt" if name == "min" else "fcmp ogt", last, first)
            bits = function.convert("bitcast", function.select(better, last, first), f"i{dtype.bits}")
            spoiled = function.convert("sext", function.compare("fcmp uno", last, last), bits.element)
            return function.convert("bitcast", function.binary("or", bits, spoiled), first.element)
    return function.intrinsic(f"{_FLOAT_INTRINSICS[name]}.{first.suffix}", first, *operands)


def _on_integers(function: Function, name: str, operands: Sequence[Value], dtype: DType) -> Value:
    first, last = operands[0], operands[-1]
    sign = "s" if dtype.kind == "signed" else "u"
    match name:
        case "add" | "sub" | "mul" | "and" | "or" | "xor":
            return reduce(lambda left, right: function.binary(name, left, right), operands)
        case "min" | "max":
            return reduce(lambda a, b: function.intrinsic(f"{sign}{name}.{a.suffix}", a, a, b), operands)
        case "neg":
            return function.binary("sub", like(first, 0), first)
        case "invert":
            return function.binary("xor", first, like(first, "true" if dtype is BOOL else -1))
        case "abs":
            return (
                first
                if sign == "u"
                else function.intrinsic(f"abs.{first.suffix}", first, first, Value("i1", 0, "false"))
            )
        case "lt" | "le":
            return function.compare(f"icmp {sign}{name}", first, last)
        case "eq":
            return function.compare("icmp eq", first, last)
        case "nonneg":
            return function.compare("icmp sge", first, 0)
        case "within":
            return function.compare("icmp ult", first, last)
        case "shl" | "shr":
            return _shift(function, name, first, last, dtype)
    quotient, remainder = _divide(function, first, last, dtype)
    return {"floordiv": quotient, "mod": remainder}[name]


def _shift(function: Function, name: str, value: Value, count: Value, dtype: DType) -> Value:
    safe = function.intrinsic(f"umin.{count.suffix}", count, count, like(count, dtype.bits - 1))
    if name == "shr" and dtype.kind == "signed":
        return function.binary("ashr", value, safe)
    shifted = function.binary("shl" if name == "shl" else "lshr", value, safe)
    return function.select(function.compare("icmp eq", count, safe), shifted, like(value, 0))


def _divide(function: Function, dividend: Value, divisor: Value, dtype: DType) -> tuple[Value, Value]:
    zero, one = like(dividend, 0), like(dividend, 1)
    by_zero = function.compare("icmp eq", divisor, 0)
    if dtype.kind != "signed":
        safe = function.select(by_zero, one, divisor)
        quotient, remainder = function.binary("udiv", dividend, safe), function.binary("urem", dividend, safe)
        return function.select(by_zero, zero, quotient), remainder
    by_minus_one = function.compare("icmp eq", divisor, -1)
    safe = function.select(function.binary("or", by_zero, by_minus_one), one, divisor)
    quotient, remainder = function.binary("sdiv", dividend, safe), function.binary("srem", dividend, safe)
    signs_differ = function.compare("icmp slt", function.binary("xor", remainder, safe), 0)
    rounded_up = function.binary("and", function.compare("icmp ne", remainder, 0), signs_differ)
    quotient = function.select(rounded_up, function.binary("sub", quotient, 1), quotient)
    quotient = function.select(by_minus_one, function.binary("sub", zero, dividend), quotient)
    remainder = function.select(rounded_up, function.binary("add", remainder, safe), remainder)
    return function.select(by_zero, zero, quotient), remainder


def divide_by_constant(function: Function, name: str, dividend: Value, divisor: int, dtype: DType) -> Value:
    """`floordiv` or `mod` of signed integers by a positive constant."""
    if not divisor & divisor - 1:
        if name == "mod":
            return function.binary("and", dividend, divisor - 1)
        return function.binary("ashr", dividend, divisor.bit_length() - 1)
    # For a negative a, a // c is ~(~a // c).
    sign = function.binary("ashr", dividend, dtype.bits - 1)
    quotient = function.binary("xor", function.binary("udiv", function.binary("xor", dividend, sign), divisor), sign)
    return (
        quotient if name == "floordiv" else function.binary("sub", dividend, function.binary("mul", quotient, divisor))
    )


def convert(function: Function, value: Value, source: DType, target: DType) -> Value:
    element = element_type(target)
    if target is BOOL:
        return function.compare("fcmp une" if source.is_float else "icmp ne", value, like(value, literal(0, source)))
    if source.is_float:
        if target.is_float:
            return function.convert("fpext" if target.bits > source.bits else "fptrunc", value, element)
        return _saturate(function, value, source, target)
    if target.is_float:
        return function.convert("sitofp" if source.kind == "signed" else "uitofp", value, element)
    if value.element == element:
        return value
    if source is not BOOL and target.bits < source.bits:
        return function.convert("trunc", value, element)
    return function.convert("sext" if source.kind == "signed" else "zext", value, element)


def _saturate(function: Function, value: Value, source: DType, target: DType) -> Value:
    """LLVM has an intrinsic for this, but takes its vectors apart on x86."""
    element = element_type(target)
    if target.bits < 32:
        # The limits are exact as floats, so the value can be clamped before it is converted. NaN becomes the lowest.
        clamped = value
        for predicate, end in (("ogt", target.lowest), ("olt", target.highest)):
            bound = like(value, literal(float(end), source))
            clamped = function.select(function.compare(f"fcmp {predicate}", clamped, bound), clamped, bound)
        if target.lowest:
            zero = like(value, literal(0.0, source))
            clamped = function.select(function.compare("fcmp uno", value, value), zero, clamped)
        return function.convert("trunc", function.convert("fptosi", clamped, "i32"), element)
    result = function.convert("fptosi" if target.kind == "signed" else "fptoui", value, element)
    for predicate, limit, answer in (
        ("oge", target.highest + 1, target.highest),
        ("ole", target.lowest, target.lowest),
        ("uno", 0, 0),
    ):
        beyond = function.compare(f"fcmp {predicate}", value, like(value, literal(float(limit), source)))
        result = function.select(beyond, filled(element, value.lanes, literal(answer, target)), result)
    return result
