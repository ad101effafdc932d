"""Emits asynchronous copies from global to shared memory, which lowering makes only for sm_80 and later."""

from typing import Final

from loopwright_compiler.codegen.gpu.values import ThreadValues
from loopwright_compiler.codegen.text import Function, Value, integer
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import TRUE, Load
from loopwright_compiler.ir.stmt import Copy, Stmt, Store, Write, when

# Only the widest can pass by the L1 cache, which has no use for what goes to shared memory.
_INTRINSICS: Final = {4: "ca.shared.global.4", 8: "ca.shared.global.8", 16: "cg.shared.global.16"}


def as_store(copy: Copy) -> Stmt:
    target, source = copy.target, copy.source
    zero = build.constant(0, target.buffer.dtype)
    steps = range(target.length)
    moves = [Write(target.buffer, target.element(n), Load(source.buffer, source.element(n))) for n in steps]
    clears = [Write(target.buffer, target.element(n), zero) for n in steps]
    return when(copy.condition, Store(tuple(moves)), Store(tuple(clears)))


def start(values: ThreadValues, copy: Copy) -> bool:
    """Starts it in pieces as long as both sides are aligned for. Returns whether the hardware has such a piece."""
    function, regions, element = values.function, (copy.target, copy.source), copy.target.buffer.dtype.bytes
    size = min(copy.target.length * element, *[values.alignment_of(part.buffer, part.indices) for part in regions])
    is_conditional = copy.condition is not TRUE
    # An index that comes from a tensor may be read only if the condition holds.
    if size not in _INTRINSICS or (is_conditional and any(index.buffers for index in copy.source.indices)):
        return False
    wanted: list[Value] = []
    if is_conditional:
        wanted.append(function.select(values.of(copy.condition), integer(size, "i32"), integer(0, "i32")))
    for step in range(0, copy.target.length, size // element):
        pointers = [values.pointer_to(part.buffer, part.element(step)) for part in regions]
        function.intrinsic(f"nvvm.cp.async.{_INTRINSICS[size]}{'.s' * is_conditional}", None, *pointers, *wanted)
    values.forget(copy.target.buffer)
    return True


def commit(function: Function) -> None:
    function.intrinsic("nvvm.cp.async.commit.group", None)


def wait(function: Function, pending: int) -> None:
    function.intrinsic("nvvm.cp.async.wait.group", None, integer(pending, "i32"))
