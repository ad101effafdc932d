"""Says which threads run the statements of bulk copies, and gives the producer its own.

The usual version of a kernel has one thread start each load. The general one, for a call whose tensors no map can
describe, has all the threads that reach the load do the copying themselves, and then arrive at the same barrier.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Final, NamedTuple

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bulk import (
    ROW_ALIGNMENT,
    BoxCopy,
    BulkLoad,
    InitializeBarriers,
    Release,
)
from loopwright_compiler.ir.expr import ZERO, Const, Expr, Load
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.matrix import FenceShared, Product
from loopwright_compiler.ir.positions import position_in
from loopwright_compiler.ir.stmt import (
    THREAD_INDICES,
    Allocate,
    Barrier,
    Block,
    For,
    If,
    Produce,
    Stmt,
    Store,
    Write,
    block,
    map_children,
    statements,
    when,
)
from loopwright_compiler.lower.gpu.producer import with_producer
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_runtime.cuda.target import MOST_REGISTERS_PER_THREAD, REGISTERS_PER_MULTIPROCESSOR, WARP

_FIRST_ID: Final = 1 << 41
_LOADS_IN_FLIGHT: Final = 4
_GROUP: Final = 4 * WARP
_PRODUCER_REGISTERS: Final = 24
_SPARE_REGISTERS: Final = 64
"""Roughly what a thread needs besides its arrays."""


@dataclass(frozen=True, slots=True)
class Plain(Intrinsic):
    """One instruction, whose `$0` is the address of the `barrier`, and whose `$1` is the `count`."""

    text: str
    barrier: Load | None = None
    count: Expr | None = None

    def describe(self, text: Callable[[Expr], str]) -> str:
        return " ".join([self.text, *map(text, self.expressions)])


class _Crew(NamedTuple):
    """Threads that run a statement together, of which this is number `member`."""

    member: Expr
    size: Expr


def _is_apart(statement: Stmt) -> bool:
    return isinstance(statement, Produce) and statement.timing == "apart"


def launched(body: Stmt, threads: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The shape of a block, with its producer if it has one."""
    return with_producer(threads) if any(map(_is_apart, statements(body))) else threads


def moves_registers(body: Stmt) -> bool:
    return any(isinstance(part, Plain) and part.text.startswith("setmaxnreg") for part in statements(body))


def with_roles(body: Stmt, threads: tuple[Expr, ...], *, has_maps: bool) -> Stmt:
    """`threads` is the shape of a block without its producer."""
    has_barriers = any(isinstance(part, InitializeBarriers) for part in statements(body))
    return _Roles(body, threads, has_maps=has_maps).body if has_barriers else body


class _Roles:
    def __init__(self, body: Stmt, threads: tuple[Expr, ...], *, has_maps: bool) -> None:
        self._has_maps, self._numbering = has_maps, Numbering(_FIRST_ID)
        self._shape, self._threads = launched(body, threads), threads
        self._block = _Crew(position_in(THREAD_INDICES[::-1], threads[::-1]), build.product(threads))
        self._everyone = _Crew(position_in(THREAD_INDICES[::-1], self._shape[::-1]), build.product(self._shape))
        self._producer = _Crew(self._everyone.member - self._block.size, self._everyone.size - self._block.size)
        produced = [load for part in statements(body) if _is_apart(part) for load in statements(part)]
        self._crews = {
            load.barrier.buffer: self._producer if load in produced else self._block
            for load in statements(body)
            if isinstance(load, BulkLoad)
        }
        self._registers = self._consumer_registers(body) if has_maps and produced else None
        self.body = self._visit(body, is_split=False)

    def _consumer_registers(self, body: Stmt) -> int | None:
        """What each can have if the producer gives up its share, should it need more than the block starts with."""
        parts, total = list(statements(body)), self._everyone.size
        is_specific = any(isinstance(part, Product) and part.instruction.is_asynchronous for part in parts)
        if not is_specific or self._producer.size is not Const(_GROUP) or not isinstance(total, Const):
            return None
        own = {p.buffer: build.product(p.shape) for p in parts if isinstance(p, Allocate) and p.scope != "shared"}
        needed = sum(count.value * b.dtype.bytes // 4 for b, count in own.items() if isinstance(count, Const))
        groups, start = total.value // _GROUP, REGISTERS_PER_MULTIPROCESSOR // total.value // 8 * 8
        if start >= min(needed + _SPARE_REGISTERS, MOST_REGISTERS_PER_THREAD):
            return None
        return int(groups * start - _PRODUCER_REGISTERS) // int(groups - 1) // 8 * 8

    def _visit(self, statement: Stmt, *, is_split: bool) -> Stmt:
        match statement:
            case Block(parts) if any(map(_is_apart, parts)):
                place = next(n for n, part in enumerate(parts) if _is_apart(part))
                before = self._visit(block(parts[:place]), is_split=False)
                return block([before, self._split(parts[place], block(parts[place + 1 :]))])
            case Barrier() if is_split:
                return Plain(f"bar.sync 1, {self._block.size};")
            case InitializeBarriers():
                return when(self._everyone.member <= 0, self._initialize(statement))
            case Release(barrier):
                return block([Plain("bar.warp.sync -1;"), when(self._block.member % WARP <= 0, _arrive(barrier))])
            case BulkLoad(barrier, _, ()):
                return _arrive(barrier)
            case BulkLoad(barrier) if self._has_maps:
                return statement if self._crews[barrier.buffer] is self._producer else _by_one(self._block, statement)
            case BulkLoad(barrier, _, copies):
                stores = [self._stores(copy, self._crews[barrier.buffer]) for copy in copies]
                return block([*stores, FenceShared(), _arrive(barrier)])
        return map_children(statement, lambda child: self._visit(child, is_split=is_split))

    def _split(self, producer: Stmt, consumers: Stmt) -> Stmt:
        producer, consumers = self._visit(producer, is_split=True), self._visit(consumers, is_split=True)
        if self._has_maps:  # The others must not even wait: nothing would wait for them, so they could miss a phase.
            producer = _by_one(self._producer, producer)
        if self._registers:
            producer = block([Plain(f"setmaxnreg.dec.sync.aligned.u32 {_PRODUCER_REGISTERS};"), producer])
            consumers = block([Plain(f"setmaxnreg.inc.sync.aligned.u32 {self._registers};"), consumers])
        axis = next(n for n in range(3) if self._shape[n] is not self._threads[n])
        return If(THREAD_INDICES[axis] >= self._threads[axis], producer, consumers)

    def _initialize(self, statement: InitializeBarriers) -> Stmt:
        each: list[Stmt] = []
        for barrier, arrivals in zip(statement.barriers, statement.arrivals, strict=True):
            crew = None if self._has_maps else self._crews.get(barrier.buffer)
            each.append(
                Plain("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, crew.size if crew else Const(arrivals))
            )
        return block([*each, Plain("fence.mbarrier_init.release.cluster;"), FenceShared()])

    def _stores(self, copy: BoxCopy, crew: _Crew) -> Stmt:
        """Neighbouring threads take neighbouring elements, several each so that their loads overlap."""
        turn, share = self._numbering.variable("turn"), prod(copy.map.sides) // _LOADS_IN_FLIGHT
        number = turn * crew.size + crew.member
        store = Store(tuple([_element(copy, number + n * share) for n in range(_LOADS_IN_FLIGHT)]))
        return For(turn, ZERO, build.ceil_divide(share - crew.member, crew.size), store)


def _by_one(crew: _Crew, work: Stmt) -> Stmt:
    return when(crew.member <= 0, work)


def _arrive(barrier: Load) -> Stmt:
    return Plain("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def _element(copy: BoxCopy, number: Expr) -> Write:
    """What the hardware would do for the box's element of this number."""
    sides, dtype = copy.map.sides, copy.source.dtype
    indices = [first + number // prod(sides[n + 1 :]) % sides[n] for n, first in enumerate(copy.source.children)]
    tests = [(index >= 0) & (index < extent) for index, extent in zip(indices, copy.map.extents, strict=True)]
    value = build.select(build.all_of(tests), Load(copy.source.buffer, tuple(indices)), build.constant(0, dtype))
    chunk = ROW_ALIGNMENT // dtype.bytes
    if ways := copy.map.swizzle_bytes // ROW_ALIGNMENT:
        number = (number // chunk ^ number // (8 * chunk) % ways) * chunk + number % chunk
    *outer, last = copy.target.children
    return Write(copy.target.buffer, (*outer, last + number), value)
