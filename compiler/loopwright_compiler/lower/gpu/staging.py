"""Cuts a fill of shared memory in two: its loads, into registers, and the rest. Work in between hides the latency."""

from dataclasses import dataclass
from math import prod
from typing import Final

from loopwright_compiler.ir.expr import Const, Expr, Fold, Load, Op, Var
from loopwright_compiler.ir.stmt import (
    NOTHING,
    Allocate,
    For,
    Lanes,
    Stmt,
    Store,
    Write,
    expressions,
    map_children,
    map_expressions,
    statements,
)
from loopwright_compiler.ir.walk import with_children
from loopwright_compiler.pipeline.stage import Numbering

_MOST_REGISTERS: Final = 64


@dataclass(frozen=True, slots=True)
class Staged:
    """`early` leaves values in `registers`, whose bodies are still to come, and `late` uses them."""

    early: Stmt
    late: Stmt = NOTHING
    registers: tuple[Allocate, ...] = ()

    def allocated(self, body: Stmt) -> Stmt:
        for register in self.registers:
            body = Allocate(register.buffer, register.shape, register.scope, body)
        return body


def staged(fill: Stmt, numbering: Numbering) -> Staged:
    """A fill that is not one store in short, unrolled loops stays whole."""
    inner = list(statements(fill))
    stores = [statement for statement in inner if isinstance(statement, Store)]
    loops = [statement for statement in inner if isinstance(statement, For | Lanes)]
    if len(stores) != 1 or any(isinstance(loop, For) and loop.kind != "unrolled" for loop in loops):
        return Staged(fill)
    reads = list(dict.fromkeys([read for expr in expressions(stores[0]) for read in _reads(expr)]))
    shape = [loop.width if isinstance(loop, Lanes) else int(loop.most_steps) for loop in loops]
    if not 0 < len(reads) * prod(shape) <= _MOST_REGISTERS:
        return Staged(fill)
    name = stores[0].writes[0].buffer.name
    place: tuple[Var, ...] = tuple([loop.variable for loop in loops])
    held = {read: numbering.buffer(f"{name}.next{n or ''}", read.dtype) for n, read in enumerate(reads)}
    done: dict[Expr, Expr] = {read: Load(buffer, place) for read, buffer in held.items()}

    def from_registers(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = with_children(expr, list(map(from_registers, expr.children))) if expr.buffers else expr
        return done[expr]

    def early(statement: Stmt) -> Stmt:
        if isinstance(statement, Store):
            return Store(tuple([Write(buffer, place, read) for read, buffer in held.items()]))
        return map_children(statement, early)

    def late(statement: Stmt) -> Stmt:
        return map_expressions(statement, from_registers) if statement is stores[0] else map_children(statement, late)

    registers = [Allocate(buffer, tuple(map(Const, shape)), "local", NOTHING) for buffer in held.values()]
    return Staged(early(fill), late(fill), tuple(registers))


def _reads(root: Expr) -> list[Expr]:
    """The least parts that hold all its loads, and that are always evaluated."""
    reads, seen, pending = list[Expr](), set[Expr](), [root]
    while pending:
        expr = pending.pop()
        if expr.buffers and expr not in seen:
            seen.add(expr)
            is_whole = isinstance(expr, Load | Fold) or (isinstance(expr, Op) and expr.name in ("select", "fault"))
            reads.append(expr) if is_whole else pending.extend(expr.children[::-1])
    return reads
