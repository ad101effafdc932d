"""Gives each shared buffer of a launch its place in the block's one array."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import inf
from typing import Final

from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import ZERO, Buffer, Expr
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import Allocate, Barrier, Block, For, Produce, Stmt

SHARED_ALIGNMENT: Final = 16
_WORTH_SAVING: Final = 16 << 10
"""Using a dead buffer's bytes again costs a barrier. Up to this size, saving them would not fit more blocks."""


@dataclass(frozen=True, slots=True)
class SharedMemory:
    offsets: Mapping[Buffer, Expr]
    size: Expr


def lay_out(body: Stmt, facts: Facts) -> tuple[Stmt, SharedMemory]:
    """Returns the body with the barriers that the layout needs."""
    sizes = {
        part.buffer: build.ceil_divide(build.product(part.shape) * part.buffer.dtype.bytes, SHARED_ALIGNMENT)
        * SHARED_ALIGNMENT
        for part in stmt.statements(body)
        if isinstance(part, Allocate) and part.scope == "shared"
    }
    is_small = len(sizes) < 2 or facts.upper(build.linear([(size, 1) for size in sizes.values()])) <= _WORTH_SAVING
    lives = {} if is_small else _Lives(body).spans

    def coexist(one: Buffer, other: Buffer) -> bool:
        if one not in lives or other not in lives:
            return True
        return lives[one][0] <= lives[other][1] and lives[other][0] <= lives[one][1]

    offsets, ends = dict[Buffer, Expr](), dict[Buffer, Expr]()
    for buffer, size in sizes.items():
        offsets[buffer] = simplify(build.maximum(ZERO, *[ends[b] for b in ends if coexist(b, buffer)]), facts)
        ends[buffer] = offsets[buffer] + size
    overlaid = {
        buffer
        for one, other in combinations(sizes, 2)
        if not coexist(one, other) and not facts.at_most(ends[one], offsets[other])
        for buffer in (one, other)
    }
    total = simplify(build.maximum(ZERO, *ends.values()), facts)
    return _fenced(body, overlaid) if overlaid else body, SharedMemory(offsets, total)


def _written(statement: Stmt) -> set[Buffer]:
    """The buffers that a statement writes, without the stages that are placed inside it."""
    inner = [_written(child) for child in stmt.children(statement) if not isinstance(child, Produce)]
    return set(stmt.buffers_written(statement)).union(*inner)


def _fenced(statement: Stmt, overlaid: set[Buffer]) -> Stmt:
    """All threads are done with the bytes' last owner before a stage writes them. All reach that stage's start."""
    statement = stmt.map_children(statement, lambda child: _fenced(child, overlaid))
    if isinstance(statement, Produce) and _written(statement) & overlaid:
        return Block((Barrier(), statement))
    if isinstance(statement, Block):
        parts = statement.statements
        return stmt.block(
            [p for n, p in enumerate(parts) if not (n and isinstance(p, Barrier) and isinstance(parts[n - 1], Barrier))]
        )
    return statement


class _Lives:
    """From which statement to which each buffer holds values, with statements numbered as they are written."""

    def __init__(self, root: Stmt) -> None:
        self.spans: dict[Buffer, tuple[int, float]] = {}
        self._clock = 0
        self._visit(root)

    def _visit(self, statement: Stmt) -> set[Buffer]:
        """Returns the buffers that the statement uses but does not allocate."""
        start = self._clock = self._clock + 1
        own = {*stmt.buffers_read(statement), *stmt.buffers_written(statement)}
        if isinstance(statement, Produce):
            own = _written(statement)
            if statement.timing != "now":
                # A pipeline's barriers are its own business, so its buffers keep their bytes throughout.
                self.spans |= dict.fromkeys(own, (0, inf))
        used = own.union(*map(self._visit, stmt.children(statement)))
        # What a loop uses from outside, its next step may use too.
        for buffer in used if isinstance(statement, For) else own:
            first, last = self.spans.get(buffer, (start, start))
            self.spans[buffer] = min(first, start), max(last, self._clock)
        return used - {statement.buffer} if isinstance(statement, Allocate) else used
