"""Requests for cache lines."""

from functools import partial
from typing import Final

from loopwright_compiler.codegen.text import Function, Value, integer, memory_type
from loopwright_compiler.codegen.values import Values
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO
from loopwright_compiler.ir.stmt import Prefetch

_LINE_BYTES: Final = 64


def emit_prefetch(values: Values, statement: Prefetch) -> None:
    """Asks once for each line's worth of what the lanes, and the statements around this one, point to."""
    function, buffer = values.function, statement.buffer
    storage, element = values.storage[buffer], memory_type(buffer.dtype)
    position = storage.position(statement.indices)
    if values.vector and values.varies(position):
        same, known, rest = values.vector.separate(position)
        offsets = [offset for offset, is_on in zip(known, values.vector.mask.possible, strict=True) if is_on]
    else:
        terms, offset = build.linear_parts(position)
        same, offsets, rest = build.from_parts(terms), [offset], ZERO
    if rest is ZERO:
        base = values.pointer_at(buffer, same)
        for offset in offsets:
            line = "prefetched", base, offset * buffer.dtype.bytes // _LINE_BYTES
            values.remembered(line, partial(_request, function, base, element, offset))
        return
    scattered = values.of(position)
    for lane in range(scattered.lanes):
        _request(function, storage.pointer, element, function.let("i64", 0, f"extractelement {scattered}, i32 {lane}"))


def _request(function: Function, base: Value, element: str, steps: Value | int) -> Value:
    """For reading, into every level of the data cache."""
    flags = [integer(flag, "i32") for flag in (0, 3, 1)]
    return function.intrinsic("prefetch.p0", None, function.offset(base, element, steps), *flags)
