"""Proves where neighbouring elements start at a multiple of their joint size, so that one access can move them all."""

from collections import defaultdict
from collections.abc import Container, Mapping
from math import gcd, prod
from typing import Final

from loopwright_compiler.codegen.gpu.accesses import accesses
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import ONE, Buffer, Const, Expr, Op, Sum, Terms, Var
from loopwright_compiler.ir.positions import position_in
from loopwright_compiler.ir.stmt import For, Let, Stmt

WIDEST_ACCESS: Final = 16


def _ragged_end(length: Expr | None, count: int) -> Terms:
    """The terms of a length that must be a multiple of `count`, lest an access reach past the end.

    Where a guard leaves three, five, six or seven loads of an aligned run, LLVM widens them to a power of two.
    """
    if length is None:
        return ()
    terms, offset = build.linear_parts(length)
    return (*terms, (ONE, offset)) if (offset % count).bit_count() > 1 else terms


class Alignment:
    """`claims` gives the alignment in bytes of some positions in the buffers that have `shapes`.

    All buffers start at a multiple of 16 bytes but the caller's `tensors`. If it `may_assume`, the claims also rest on
    what the launcher must check: that each of `pointers` and each of `sizes` is a multiple of the number given.
    """

    def __init__(
        self, body: Stmt, shapes: Mapping[Buffer, tuple[Expr, ...]], tensors: Container[Buffer], *, may_assume: bool
    ) -> None:
        self.claims: dict[tuple[Buffer, Expr], int] = {}
        self.pointers: dict[Buffer, int] = {}
        self.sizes: dict[Var, int] = {}
        self._values = defaultdict[Expr, set[Expr]](set)
        for part in stmt.statements(body):
            if isinstance(part, Let | For):
                self._values[part.variable].add(part.value if isinstance(part, Let) else Const(1))
        offsets = defaultdict[tuple[Buffer, Terms], set[int]](set)
        for buffer, indices in accesses(body):
            if buffer in shapes and (may_assume or buffer not in tensors):
                terms, offset = build.linear_parts(position_in(indices, shapes[buffer]))
                offsets[buffer, terms].add(offset)
        for (buffer, terms), present in offsets.items():
            row = shapes[buffer][-1] if shapes[buffer] and may_assume else None
            length = build.product(shapes[buffer]) if buffer in tensors else None
            if (widest := self._claim(buffer, terms, present, row, length)) and buffer in tensors:
                self.pointers[buffer] = max(widest, self.pointers.get(buffer, 0))

    def _claim(self, buffer: Buffer, terms: Terms, offsets: set[int], row: Expr | None, length: Expr | None) -> int:
        """Claims the start of every aligned run among the offsets, and returns the largest alignment.

        `length` is the number of elements, unless the buffer is ours and so has room after them.
        """
        largest, count = 0, 2
        while (size := count * buffer.dtype.bytes) <= WIDEST_ACCESS:
            starts = [start for start in offsets if not start % count and offsets >= {*range(start, start + count)}]
            strides = [*terms, *_ragged_end(length, count)]
            doubtful = [
                (atom, lack) for atom, c in strides if (lack := count // gcd(count, c * self._factor(atom))) > 1
            ]
            if not starts or not all(isinstance(row, Var) and build.cofactor(a, row) is not None for a, _ in doubtful):
                break
            if isinstance(row, Var) and doubtful:
                self.sizes[row] = max(self.sizes.get(row, 1), *[lack for _, lack in doubtful])
            self.claims.update({(buffer, build.from_parts(terms, start)): size for start in starts})
            largest, count = size, 2 * count
        return largest

    def _factor(self, expr: Expr) -> int:
        """A number that every value of the index is a multiple of."""
        match expr:
            case Const(value):
                return int(value)
            case Var() if expr in self._values:
                return gcd(*map(self._factor, self._values[expr]))
            case Sum(terms, offset):
                return gcd(offset, *[coefficient * self._factor(atom) for atom, coefficient in terms])
            case Op("mul", factors):
                return prod(map(self._factor, factors))
            case Op("min" | "max" | "mod", operands) | Op("select", (_, *operands)):
                return gcd(*map(self._factor, operands))
        return 1
