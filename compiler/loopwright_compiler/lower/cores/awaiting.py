"""Places the fences of registers, the commits and the waits that asynchronous products need.

A run of products is one group, which starts behind a fence. The wait for it comes as late as possible: before the first
statement that touches its registers or may let its shared operands change. Products that only add to the same totals
need no wait between them, so a loop of those runs on from step to step.
"""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Final

from loopwright_compiler.ir.expr import Buffer
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.matrix import (
    CommitProducts,
    FenceRegisters,
    LoadMatrices,
    Product,
    WaitForProducts,
)
from loopwright_compiler.ir.stmt import (
    NOTHING,
    Allocate,
    AllReduce,
    Barrier,
    Block,
    For,
    If,
    Launch,
    Produce,
    Stmt,
    block,
    buffers_read,
    buffers_written,
    children,
    map_children,
    statements,
)
from loopwright_compiler.lower.gpu.barriers import shared_buffers


def may_overlap(work: Stmt) -> bool:
    """Whether a step of a pipeline is nothing but asynchronous products, which can run on while the next step starts.

    The pipeline then ends each step with `WaitForProducts(1)`, and must leave alone what the latest step reads.
    """
    leaves = [part for part in statements(work) if not children(part) and not isinstance(part, Block)]
    return bool(leaves) and all(map(_is_asynchronous, leaves))


def await_products(root: Stmt, facts: Facts) -> Stmt:
    if not isinstance(root, Launch):
        return map_children(root, lambda child: await_products(child, facts))
    if not any(map(_is_asynchronous, statements(root))):
        return root
    return replace(root, body=_Waiting(shared_buffers(root)).finished(root.body, _IDLE))


def _is_asynchronous(statement: Stmt) -> bool:
    return isinstance(statement, Product) and statement.instruction.is_asynchronous


@dataclass(frozen=True, slots=True)
class _Running:
    """The `registers` of the products that may be unfinished. The last group `is_new` if this step has committed it."""

    registers: frozenset[Buffer] = frozenset()
    is_new: bool = False

    def wait(self, pending: int = 0) -> WaitForProducts:
        return WaitForProducts(pending, _in_order(self.registers))


_IDLE: Final = _Running()


def _in_order(buffers: frozenset[Buffer]) -> tuple[Buffer, ...]:
    return tuple(sorted(buffers, key=lambda buffer: buffer.id))


class _Waiting:
    def __init__(self, shared: frozenset[Buffer]) -> None:
        self._shared = shared
        self._is_overlapped = False
        """Inside a pipeline that knows of the running products, and keeps their shared operands as they are."""

    def finished(self, statement: Stmt, running: _Running) -> Stmt:
        statement, running = self._visit(statement, running)
        return block([statement, running.wait()]) if running.registers else statement

    def _disturbs(self, root: Stmt, running: _Running) -> bool:
        return bool(running.registers) and any(self._touches(part, running) for part in statements(root))

    def _touches(self, statement: Stmt, running: _Running) -> bool:
        written = buffers_written(statement)
        if _is_asynchronous(statement) or isinstance(statement, WaitForProducts):
            return False
        if not running.registers.isdisjoint(buffers_read(statement).union(written)):
            return True
        # Other threads take a barrier, or any signal, to mean that this one is done with shared memory.
        is_signal = isinstance(statement, Barrier | AllReduce | Intrinsic) and not isinstance(statement, LoadMatrices)
        return not self._is_overlapped and (is_signal or not self._shared.isdisjoint(written))

    def _visit(self, statement: Stmt, running: _Running) -> tuple[Stmt, _Running]:
        if isinstance(statement, Block) or _is_asynchronous(statement):
            return self._sequence(statement.statements if isinstance(statement, Block) else (statement,), running)
        if isinstance(statement, WaitForProducts):
            pending = statement.pending if running.is_new else 0
            if not running.registers:
                return NOTHING, running
            return running.wait(pending), _Running(running.registers) if pending else _IDLE
        has_products = any(_is_asynchronous(s) or isinstance(s, WaitForProducts) for s in statements(statement))
        # The assembler follows running products through a stage's straight code and around a loop, and no further.
        must_wait = isinstance(statement, For | If | Produce) if has_products else self._disturbs(statement, running)
        if running.registers and must_wait:
            rest, after = self._visit(statement, _IDLE)
            return block([running.wait(), rest]), after
        if not has_products:
            return statement, running
        if isinstance(statement, For):
            return self._loop(statement)
        if isinstance(statement, If):
            return map_children(statement, lambda branch: self.finished(branch, _IDLE)), _IDLE
        body, running = self._visit(children(statement)[0], running)
        if isinstance(statement, Allocate) and statement.buffer in running.registers:
            body, running = block([body, running.wait()]), _IDLE
        return map_children(statement, lambda _: body), running

    def _sequence(self, parts: tuple[Stmt, ...], running: _Running) -> tuple[Stmt, _Running]:
        done: list[Stmt] = []
        for is_group, run in groupby(parts, _is_asynchronous):
            if is_group:
                group = [part for part in run if isinstance(part, Product)]
                registers = frozenset([buffer for product in group for buffer in product.registers])
                done += [FenceRegisters(_in_order(registers)), *group, CommitProducts()]
                running = _Running(running.registers | registers, is_new=True)
                continue
            for part in run:
                part, running = self._visit(part, running)
                done.append(part)
        return block(done), running

    def _loop(self, loop: For) -> tuple[Stmt, _Running]:
        outer, self._is_overlapped = self._is_overlapped, _is_overlapping_step(loop.body)
        body, running = self._visit(loop.body, _IDLE)
        waits = [part for part in statements(body) if isinstance(part, WaitForProducts) and not part.pending]
        if running.registers and (waits or self._disturbs(loop.body, running)):
            body, running = block([body, running.wait()]), _IDLE
        self._is_overlapped = outer
        return replace(loop, body=body), _Running(running.registers)


def _is_overlapping_step(body: Stmt) -> bool:
    if isinstance(body, For | If):
        return False
    return body.pending > 0 if isinstance(body, WaitForProducts) else any(map(_is_overlapping_step, children(body)))
