"""Emits the tensor cores' instructions.

They are inline PTX with side effects. LLVM then keeps them in order, and never moves one into a branch that only some
lanes of a warp take.
"""

import itertools
from collections.abc import Sequence
from typing import Final

from loopwright_compiler.codegen.gpu.values import ThreadValues
from loopwright_compiler.codegen.text import Value, integer, memory_type
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Const, Load
from loopwright_compiler.ir.matrix import (
    TERMS,
    CommitProducts,
    Descriptor,
    FenceRegisters,
    FenceShared,
    LoadMatrices,
    MatrixStatement,
    Product,
    WaitForProducts,
)
from loopwright_compiler.ir.stmt import Stmt, statements
from loopwright_compiler.lower.program import CompilerBug

_SWIZZLE_MODES: Final = {0: 0, 128: 1, 64: 2, 32: 3}
_DESCRIPTOR_UNIT: Final = 16
"""Addresses and strides count in so many bytes."""
_OWN_ADDRESS_BITS: Final = (1 << 18) - 1
"""Those above say which block's shared memory it is."""


def has_products(root: Stmt) -> bool:
    """If so, whole warps run it together."""
    return any(isinstance(part, Product) for part in statements(root))


def emit(values: ThreadValues, statement: MatrixStatement) -> None:
    function = values.function
    match statement:
        case Product():
            _product(values, statement)
        case LoadMatrices():
            _load_matrices(values, statement)
        case FenceRegisters(registers):
            _pin(values, registers)
            function.assembly("wgmma.fence.sync.aligned;")
        case FenceShared():
            function.assembly("fence.proxy.async.shared::cta;")
        case CommitProducts():
            function.assembly("wgmma.commit_group.sync.aligned;")
        case WaitForProducts(pending, registers):
            function.assembly(f"wgmma.wait_group.sync.aligned {pending};")
            _pin(values, registers)


def _product(values: ThreadValues, product: Product) -> None:
    feeds, instruction = product.feeds, product.instruction
    if feeds is None:
        raise CompilerBug("a product without feeds reached the code generator")
    totals = [values.of(element) for element in feeds.total]
    left, right = [
        [_descriptor(values, side)] if isinstance(side, Descriptor) else _words(values, side)
        for side in (feeds.left, feeds.right)
    ]
    numbers = itertools.count()
    d, a, b, c = [", ".join([f"${next(numbers)}" for _ in part]) for part in (totals, left, right, totals)]
    shape, kind = f"m{instruction.rows}n{instruction.columns}k{TERMS}", product.left.dtype.name
    if instruction.is_asynchronous:
        sides = [side for side in (feeds.left, feeds.right) if isinstance(side, Descriptor)]
        # It adds to the totals, negates neither factor, and may transpose those in shared memory.
        flags = ", ".join(["1", "1", "1", *[str(int(side.is_transposed)) for side in sides]])
        a = a if isinstance(feeds.left, Descriptor) else f"{{{a}}}"
        text = f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} {{{d}}}, {a}, {b}, {flags};"
        results = values.function.assembly(text, *left, *right, updated=totals)
    else:
        text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {{{d}}}, {{{a}}}, {{{b}}}, {{{c}}};"
        results = values.function.assembly(text, *left, *right, *totals, results=["float"] * len(totals))
    for element, result in zip(feeds.total, results, strict=True):
        values.store(element.buffer, element.children, result)


def _load_matrices(values: ThreadValues, load: LoadMatrices) -> None:
    """This one is LLVM's own, which can fold a constant into the address."""
    function, matrices = values.function, len(load.targets) // 2
    name = f"nvvm.ldmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * load.is_transposed}.b16.p3"
    kind = Value("i32" if matrices == 1 else f"{{{', '.join(['i32'] * matrices)}}}", 0, "")
    loaded = function.intrinsic(name, kind, values.pointer_to(load.row.buffer, load.row.children))
    _set_words(values, load.targets, function.fields(loaded, ["i32"] * matrices))


def _words(values: ThreadValues, elements: Sequence[Load]) -> list[Value]:
    """Each two neighbours in a register. LLVM rounds both halves of such a vector in one instruction."""
    function = values.function
    pairs = [function.load(memory_type(e.dtype), 2, _pair_at(values, e, f), 4) for e, f in _in_pairs(elements)]
    return [function.let("i32", 0, f"bitcast {pair} to i32") for pair in pairs]


def _set_words(values: ThreadValues, elements: Sequence[Load], words: Sequence[Value]) -> None:
    function = values.function
    for (first, second), word in zip(_in_pairs(elements), words, strict=True):
        element = memory_type(first.dtype)
        pair = function.let(element, 2, f"bitcast {word} to <2 x {element}>")
        function.store(pair, _pair_at(values, first, second), 4)
    values.forget(*[element.buffer for element in elements])


def _in_pairs(elements: Sequence[Load]) -> list[tuple[Load, Load]]:
    return list(zip(elements[::2], elements[1::2], strict=True))


def _pair_at(values: ThreadValues, first: Load, second: Load) -> Value:
    if second is not Load(first.buffer, (*first.children[:-1], first.children[-1] + 1)):
        raise CompilerBug(f"{first} and {second} share a register, but are not neighbours")
    return values.pointer_to(first.buffer, first.children)


def _descriptor(values: ThreadValues, descriptor: Descriptor) -> Value:
    """No address in shared memory overflows its field, so the fields can be added, and a constant step comes last."""
    function, buffer = values.function, descriptor.start.buffer
    storage = values.storage[buffer]
    terms, offset = build.linear_parts(storage.position(descriptor.start.children) * buffer.dtype.bytes)

    def varying() -> Value:
        address = function.binary("and", function.convert("ptrtoint", storage.pointer, "i32"), _OWN_ADDRESS_BITS)
        base = function.binary("lshr", address, 4)
        return function.binary("add", base, values.narrow(build.from_parts(terms) // _DESCRIPTOR_UNIT))

    constant = offset // _DESCRIPTOR_UNIT + (descriptor.leading_bytes // _DESCRIPTOR_UNIT << 16)
    low = function.binary("add", values.remembered((Descriptor, buffer, terms), varying), constant)
    high = descriptor.stride_bytes // _DESCRIPTOR_UNIT | _SWIZZLE_MODES[descriptor.swizzle_bytes] << 30
    halves = function.let("i32", 2, f"insertelement <2 x i32> <i32 poison, {integer(high, 'i32')}>, {low}, i32 0")
    return function.let("i64", 0, f"bitcast {halves} to i64")


def _pin(values: ThreadValues, buffers: Sequence[Buffer]) -> None:
    """Passes the registers through no instruction, so that what writes them stays before, and what reads them after."""
    for buffer in buffers:
        ranges = [range(extent.value) for extent in values.storage[buffer].shape if isinstance(extent, Const)]
        elements = [Load(buffer, tuple(map(Const, place))) for place in itertools.product(*ranges)]
        if buffer.dtype.bytes == 2:
            _set_words(values, elements, values.function.assembly("", updated=_words(values, elements)))
            continue
        pinned = values.function.assembly("", updated=[values.of(element) for element in elements])
        for element, value in zip(elements, pinned, strict=True):
            values.store(buffer, element.children, value)
