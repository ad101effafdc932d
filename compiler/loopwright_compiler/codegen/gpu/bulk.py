"""Emits bulk copies and the waits for them."""

from collections.abc import Mapping
from typing import Final, TypeAlias

from loopwright_compiler.codegen.gpu.roles import Plain
from loopwright_compiler.codegen.gpu.values import ThreadValues
from loopwright_compiler.codegen.text import Function, Value
from loopwright_compiler.ir import build
from loopwright_compiler.ir.bulk import (
    LONGEST_SIDE,
    ROW_ALIGNMENT,
    AwaitPhase,
    BulkLoad,
    TensorMap,
    box_copies,
)
from loopwright_compiler.ir.expr import Buffer, Expr, Load
from loopwright_compiler.ir.stmt import (
    Stmt,
)

MAP_BYTES: Final = 128
LONGEST_EXTENT: Final = 1 << 30
"""Coordinates have 32 bits, and must be able to lie past the end."""

BulkStatement: TypeAlias = Plain | BulkLoad | AwaitPhase


def tensor_maps(body: Stmt) -> tuple[TensorMap, ...]:
    return tuple(dict.fromkeys([copy.map for copy in box_copies(body)]))


def are_describable(maps: tuple[TensorMap, ...], shapes: Mapping[Buffer, tuple[Expr, ...]]) -> Expr:
    """Whether the sizes allow these maps. Their tensors must be aligned too."""
    rows = [shapes[one.tensor][-1] * one.tensor.dtype.bytes for one in maps if len(one.sides) > 1]
    tests = [(extent > 0) & (extent <= LONGEST_EXTENT) for one in maps for extent in one.extents]
    return build.all_of([*tests, *[build.apply("eq", row % ROW_ALIGNMENT, 0) for row in rows]])


def map_parameter(function: Function) -> Value:
    """The hardware reads a map where the launch put it, so LLVM must make no copy."""
    return function.parameter("ptr", f'byval([{MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"')


def emit(values: ThreadValues, statement: BulkStatement, maps: Mapping[TensorMap, Value]) -> None:
    function = values.function
    barrier = [] if statement.barrier is None else [_address(values, statement.barrier)]
    match statement:
        case Plain(text, _, count):
            function.assembly(text, *barrier, *[values.narrow(count)] if count is not None else ())
        case AwaitPhase(_, parity):
            _spin(function, barrier[0], values.of(parity))
        case BulkLoad(_, size, copies):
            function.assembly(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", *barrier)
            for copy in copies:
                corner = [_coordinate(values, index) for index in reversed(copy.source.children)]
                name = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
                places = ", ".join([f"${n}" for n in range(3, 3 + len(corner))])
                operands = *barrier, _address(values, copy.target), maps[copy.map], *corner
                function.assembly(f"{name} [$1], [$2, {{{places}}}], [$0];", *operands)


def _address(values: ThreadValues, element: Load) -> Value:
    return values.pointer_to(element.buffer, element.children)


def _coordinate(values: ThreadValues, index: Expr) -> Value:
    """A box that lies too far outside for 32 bits moves closer, and stays outside."""
    is_narrow = index in values.widths.narrow
    return values.narrow(index if is_narrow else build.maximum(build.minimum(index, LONGEST_EXTENT), -LONGEST_SIDE))


def _spin(function: Function, barrier: Value, parity: Value) -> None:
    """The instruction sleeps for a while, but may give up before the phase has ended."""
    again, done = function.label(), function.label()
    function.jump(again)
    function.begin(again)
    text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
    function.branch(function.assembly(text, barrier, parity, results=["i1"])[0], done, again)
    function.begin(done)
