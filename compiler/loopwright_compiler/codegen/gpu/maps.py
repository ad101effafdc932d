"""Has the launcher encode tensor maps. That is arithmetic on the host, which is cheap, and safe during a capture."""

from collections.abc import Sequence
from typing import Final

from loopwright_compiler.codegen.gpu.bulk import MAP_BYTES
from loopwright_compiler.codegen.text import Function, Value, integer
from loopwright_compiler.codegen.values import Values
from loopwright_compiler.ir import build
from loopwright_compiler.ir.bulk import TensorMap

# A copy only moves bits, so unsigned integers stand for all types. These are CUtensorMapDataType and the like.
_TYPES: Final = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES: Final = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE: Final = 0
_FETCH_128_BYTES: Final = 2
_FILL_WITH_ZEROS: Final = 0


def room_for_map(function: Function) -> Value:
    return function.stack("i8", MAP_BYTES, MAP_BYTES)


def encoding_arguments(values: Values, tensor_map: TensorMap) -> list[Value]:
    """Those of `cuTensorMapEncodeTiled`, after the first. It counts dimensions from the innermost."""
    function, storage, size = values.function, values.storage[tensor_map.tensor], tensor_map.tensor.dtype.bytes
    rank, swizzle = len(tensor_map.sides), _SWIZZLES[tensor_map.swizzle_bytes]
    strides = [build.product(storage.shape[n:]) * size for n in range(1, rank)]
    return [
        integer(_TYPES[size], "i32"),
        integer(rank, "i32"),
        storage.pointer,
        _backwards(function, "i64", list(map(values.of, tensor_map.extents))),
        _backwards(function, "i64", list(map(values.of, strides))),
        _backwards(function, "i32", [integer(side, "i32") for side in tensor_map.sides]),
        _backwards(function, "i32", [integer(1, "i32")] * rank),
        *[integer(choice, "i32") for choice in (_NO_INTERLEAVE, swizzle, _FETCH_128_BYTES, _FILL_WITH_ZEROS)],
    ]


def _backwards(function: Function, element: str, numbers: Sequence[Value]) -> Value:
    array = function.stack(element, max(len(numbers), 1))
    for place, number in enumerate(reversed(numbers)):
        function.store(number, function.offset(array, element, place), 4)
    return array
