"""Conversions to and from f16 and bf16. Each goes through f32, and rounds once."""

from typing import Final

from loopwright_compiler.codegen.math.floats import bits_of, where
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr
from loopwright_runtime.dtypes import BF16, F16, F32, F64, I64, U16, U32, DType

_HALVES: Final = (F16, BF16)
# Leaves 13 bits of an f64: two more than f16 has, and few enough for a subnormal f32 wherever bf16 is not 0.
_SPARE_F64_BITS: Final = 40
_SPARE_I64_BITS: Final = 11


def convert(operand: Expr, dtype: DType) -> Expr | None:
    """`operand` as `dtype`, or None if LLVM has that conversion."""
    types = {operand.dtype, dtype}
    if types.isdisjoint(_HALVES) or types == {F16, F32}:
        return None
    if operand.dtype is BF16:
        single = build.bitcast(build.cast(build.bitcast(operand, U16), U32) << 16, F32)
    else:
        single = _to_f32(operand, dtype)
    return _to_bf16(single) if dtype is BF16 else build.cast(single, dtype)


def _to_bf16(x: Expr) -> Expr:
    bits = build.bitcast(x, U32)
    rounded = bits + (bits >> 16 & 1) + 0x7FFF
    quiet = bits | 0x400000  # Rounding a NaN could make it infinite, or zero.
    return build.bitcast(build.cast(where(build.apply("isnan", x), quiet, rounded) >> 16, U16), BF16)


def _to_f32(x: Expr, destination: DType) -> Expr:
    """An f32 that rounds to `destination` as `x` does."""
    # An integer that f32 cannot hold is infinite in f16 either way.
    if destination is BF16 and x.dtype.is_integer and x.dtype.bits > 16:
        x = _integer_to_f64(x)
    if x.dtype is F64:
        x = build.bitcast(_round_to_odd(bits_of(x), _SPARE_F64_BITS), F64)
    return build.cast(x, F32)


def _integer_to_f64(x: Expr) -> Expr:
    if x.dtype.bits == 64:
        x = build.cast(x, I64)
        x = where((x > -(2**53)) & (x < 2**53), x, _round_to_odd(x, _SPARE_I64_BITS))
    return build.cast(x, F64)


def _round_to_odd(bits: Expr, count: int) -> Expr:
    """Clears `count` low bits, and sets the next if any was set, so that a later rounding sees no false tie."""
    mask = (1 << count) - 1
    return (bits | (bits & mask) + mask) & ~mask
