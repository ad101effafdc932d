"""The pairwise dot product of 16-bit integers."""

from typing import Final

from loopwright_compiler.codegen.text import Function, Value
from loopwright_runtime.target import InstructionSet

_X86: Final = {
    4: ("avx2", "x86.sse2.pmadd.wd"),
    8: ("avx2", "x86.avx2.pmadd.wd"),
    16: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}


def pairwise_dot(function: Function, left: Value, right: Value, isa: InstructionSet) -> Value:
    """Lane `n` is the sum of the products of lanes `2n` and `2n + 1`."""
    lanes = left.lanes // 2
    if lanes in _X86 and _X86[lanes][0] in isa.features:
        return function.intrinsic(_X86[lanes][1], Value("i32", lanes, ""), left, right)
    # On AArch64 this is two widening multiplications and a pairwise addition.
    products = function.binary("mul", function.convert("sext", left, "i32"), function.convert("sext", right, "i32"))
    return function.binary("add", *[function.shuffle(products, range(half, 2 * lanes, 2)) for half in (0, 1)])
