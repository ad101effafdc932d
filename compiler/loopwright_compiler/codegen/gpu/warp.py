"""The instructions that a warp or a block runs together."""

from typing import Final

from loopwright_compiler.codegen.text import Function, Value, integer
from loopwright_runtime.cuda.target import WARP
from loopwright_runtime.dtypes import I32, DType

_SHUFFLES: Final = {"shuffle_xor": "bfly", "shuffle_from": "idx"}


def barrier(function: Function) -> None:
    function.intrinsic("nvvm.barrier.cta.sync.aligned.all", None, integer(0, "i32"))


def shuffle(function: Function, name: str, value: Value, dtype: DType, which: Value, lanes: Value) -> Value:
    """The instruction moves 32 bits, and must name the warp's `lanes`, of which a block's last may have fewer."""
    members = function.binary("lshr", integer(-1, "i32"), function.binary("sub", integer(WARP, "i32"), lanes))

    def moved(word: Value) -> Value:
        intrinsic = f"nvvm.shfl.sync.{_SHUFFLES[name]}.i32"
        return function.intrinsic(intrinsic, word, members, word, which, integer(WARP - 1, "i32"))

    bits = function.convert("bitcast", value, f"i{dtype.bits}") if dtype.is_float else value
    if dtype.bits < 32:
        result = function.convert("trunc", moved(function.convert("zext", bits, "i32")), bits.element)
    elif dtype.bits == 32:
        result = moved(bits)
    else:
        low, high = [
            function.convert("zext", moved(function.convert("trunc", half, "i32")), "i64")
            for half in (bits, function.binary("lshr", bits, 32))
        ]
        result = function.binary("or", low, function.binary("shl", high, 32))
    return function.convert("bitcast", result, value.element)


def of_first_lane(function: Function, word: Value) -> Value:
    return shuffle(function, "shuffle_from", word, I32, integer(0, "i32"), integer(WARP, "i32"))
