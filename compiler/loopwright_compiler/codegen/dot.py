"""The pairwise dot product of 16-bit integers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Final

from loopwright_compiler.codegen import arithmetic, memory
from loopwright_compiler.codegen.lanes import Vector
from loopwright_compiler.codegen.memory import Mask
from loopwright_compiler.codegen.text import Function, Value
from loopwright_compiler.ir.expr import Expr, Load, Op
from loopwright_runtime.dtypes import I8, I16, U8
from loopwright_runtime.target import InstructionSet

if TYPE_CHECKING:
    from loopwright_compiler.codegen.values import Values

_X86: Final = {
    4: ("avx2", "x86.sse2.pmadd.wd"),
    8: ("avx2", "x86.avx2.pmadd.wd"),
    16: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}


def emit_dot(values: Values, operands: tuple[Expr, ...], lanes: Vector | None) -> Value:
    """`a * b + c * d`, for the four operands."""
    a, b, c, d = operands
    products = _pairwise(values.function, _pairs(values, a, c, lanes), _pairs(values, b, d, lanes), values.isa)
    return products if lanes else values.function.let("i32", 0, f"extractelement {products}, i32 0")


def _pairs(values: Values, first: Expr, second: Expr, lanes: Vector | None) -> Value:
    """Two values for each lane, side by side, as i16. Neighbours in memory come with one load."""
    key = "pairs", values.key(first, lanes), values.key(second, lanes), lanes and lanes.width
    return values.remembered(key, partial(_new_pairs, values, first, second, lanes))


def _new_pairs(values: Values, first: Expr, second: Expr, lanes: Vector | None) -> Value:
    match first, second:
        case Op("add" | "sub" as name, (a, b)), Op(same, (c, d)) if same == name and first.dtype is I16:
            return values.function.binary(name, _pairs(values, a, c, lanes), _pairs(values, b, d, lanes))
        case Op("cast", (a,)), Op("cast", (c,)) if first.dtype is I16 and a.dtype is c.dtype in (I8, U8):
            return _pairs(values, a, c, lanes)
    width = lanes.width if lanes else 1
    pairs: Value | None = None
    if lanes and not lanes.mask.test and isinstance(first, Load) and isinstance(second, Load):
        one, other = [values.address(load.buffer, load.children, lanes) for load in (first, second)]
        if one.base == other.base and not one.scattered and not other.scattered:
            offsets = tuple([offset for pair in zip(one.offsets, other.offsets, strict=True) for offset in pair])
            mask = Mask(tuple([possible for possible in lanes.mask.possible for _ in range(2)]))
            pairs = memory.load(values.function, replace(one, offsets=offsets), mask, values.isa)
    if pairs is None:
        halves = [values.widened(values.of(half), width) for half in (first, second)]
        pairs = values.function.shuffle(halves[0], [n // 2 + n % 2 * width for n in range(2 * width)], halves[1])
    return arithmetic.convert(values.function, pairs, first.dtype, I16)


def _pairwise(function: Function, left: Value, right: Value, isa: InstructionSet) -> Value:
    """Lane `n` is the sum of the products of lanes `2n` and `2n + 1`."""
    lanes = left.lanes // 2
    if lanes in _X86 and _X86[lanes][0] in isa.features:
        return function.intrinsic(_X86[lanes][1], Value("i32", lanes, ""), left, right)
    # On AArch64 this is two widening multiplications and a pairwise addition.
    products = function.binary("mul", function.convert("sext", left, "i32"), function.convert("sext", right, "i32"))
    return function.binary("add", *[function.shuffle(products, range(half, 2 * lanes, 2)) for half in (0, 1)])
