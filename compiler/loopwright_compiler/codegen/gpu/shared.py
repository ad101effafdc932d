"""Gives each shared buffer of a launch its place in the block's one array."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from math import inf
from typing import Final, TypeAlias

from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.bulk import bulk_targets
from loopwright_compiler.ir.expr import ZERO, Buffer, Expr
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import Product
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import Allocate, Barrier, Block, For, Produce, Stmt

_LEAST_ALIGNMENT: Final = 16
_PATTERN_ALIGNMENT: Final = 1024
"""The hardware swizzles by the bits of an address, so a buffer that it swizzles starts where the pattern does."""
_WORTH_SAVING: Final = 16 << 10
"""Using a dead buffer's bytes again costs a barrier. Up to this size, saving them would not fit more blocks."""

Span: TypeAlias = tuple[Expr, Expr]


@dataclass(frozen=True, slots=True)
class SharedMemory:
    shapes: Mapping[Buffer, tuple[Expr, ...]]
    offsets: Mapping[Buffer, Expr]
    size: Expr
    alignment: int


def lay_out(body: Stmt, facts: Facts) -> tuple[Stmt, SharedMemory]:
    """Returns the body with the barriers that the layout needs."""
    shapes = {s.buffer: s.shape for s in stmt.statements(body) if isinstance(s, Allocate) and s.scope == "shared"}
    sizes = {
        buffer: build.ceil_divide(build.product(shape) * buffer.dtype.bytes, _LEAST_ALIGNMENT) * _LEAST_ALIGNMENT
        for buffer, shape in shapes.items()
    }
    is_small = len(sizes) < 2 or facts.upper(build.linear([(size, 1) for size in sizes.values()])) <= _WORTH_SAVING
    lives = {} if is_small else _Lives(body).spans

    def coexist(one: Buffer, other: Buffer) -> bool:
        if one not in lives or other not in lives:
            return True
        return lives[one][0] <= lives[other][1] and lives[other][0] <= lives[one][1]

    offsets, ends = dict[Buffer, Expr](), dict[Buffer, Expr]()
    aligned = _aligned_buffers(body)
    for buffer, size in sorted(sizes.items(), key=lambda item: item[0] not in aligned):
        taken = [(offsets[other], ends[other]) for other in ends if coexist(other, buffer)]
        offsets[buffer] = _first_gap(taken, size, _PATTERN_ALIGNMENT if buffer in aligned else 1, facts)
        ends[buffer] = offsets[buffer] + size
    overlaid = {
        buffer
        for one, other in combinations(sizes, 2)
        if not coexist(one, other) and not _are_apart((offsets[one], ends[one]), (offsets[other], ends[other]), facts)
        for buffer in (one, other)
    }
    total = simplify(build.maximum(ZERO, *ends.values()), facts)
    memory = SharedMemory(shapes, offsets, total, _PATTERN_ALIGNMENT if aligned else _LEAST_ALIGNMENT)
    return _fenced(body, overlaid) if overlaid else body, memory


def _aligned_buffers(body: Stmt) -> set[Buffer]:
    described = [buffer for part in stmt.statements(body) if isinstance(part, Product) for buffer in part.described]
    return {*described, *bulk_targets(body)}


def _are_apart(one: Span, other: Span, facts: Facts) -> bool:
    return facts.at_most(one[1], other[0]) or facts.at_most(other[1], one[0])


def _first_gap(taken: list[Span], size: Expr, alignment: int, facts: Facts) -> Expr:
    starts = [ZERO, *[build.ceil_divide(end, alignment) * alignment for _, end in taken]]
    free = (start for start in starts if all(_are_apart((start, start + size), span, facts) for span in taken))
    return next(free, build.maximum(*starts))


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
