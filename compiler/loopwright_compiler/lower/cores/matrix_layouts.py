"""Proves that a matrix lies in shared memory in a way that the tensor cores can read.

Nothing here knows of layouts, swizzles or pipelines. The proofs start from the position of each element.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, prod
from typing import Final

import numpy as np

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Const, Expr, Load, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import TERM, TERMS, Descriptor
from loopwright_compiler.ir.numeric import Array, evaluate_index
from loopwright_compiler.ir.positions import position_in
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import rewriter, substitute, with_children

CHUNK: Final = 8
"""The elements in 16 bytes, which the hardware moves as one."""

_ELEMENT_BYTES: Final = 2
_CHUNKS_ACROSS_BANKS: Final = 8
_MOST_CASES: Final = 64
_WITHIN_CHUNK: Final = Var(TERM.id + 1, "element")


@dataclass(frozen=True, slots=True)
class SharedMatrix:
    """An operand that is a bare `load`, at `position` in its buffer. `side` is ROW or COLUMN, and has `length` values.

    The `facts` bound both that and TERM.
    """

    load: Load
    position: Expr
    side: Var
    length: int
    facts: Facts

    @staticmethod
    def of(load: Load, shape: tuple[Expr, ...], side: Var, length: int, facts: Facts) -> SharedMatrix:
        indices = tuple(map(rewriter(_factored), load.children))
        return SharedMatrix(Load(load.buffer, indices), position_in(indices, shape), side, length, facts)

    def is_chunked_along(self, axis: Var) -> bool:
        """Whether every eight elements along the axis are neighbours, and start at a multiple of 16 bytes."""
        chunks = (TERMS if axis is TERM else self.length) // CHUNK
        facts = self.facts.inside(_WITHIN_CHUNK, ZERO, Const(CHUNK)).assume(axis < chunks)
        first = simplify(substitute(self.position, {axis: axis * CHUNK + _WITHIN_CHUNK}), facts) - _WITHIN_CHUNK
        return _WITHIN_CHUNK not in first.variables and build.split_multiples(first, CHUNK)[1] is ZERO

    def element(self, side: Expr, term: Expr, facts: Facts) -> Load:
        rewrite = rewriter(lambda node: _with_narrow_xor(node, facts))
        indices = [substitute(index, {self.side: side, TERM: term}) for index in self.load.children]
        return Load(self.load.buffer, tuple([rewrite(simplify(index, facts)) for index in indices]))

    def descriptor(self) -> Descriptor | None:
        for ways in (8, 4, 2, 1):
            if (positions := self._positions(ways)) is None:
                continue
            for is_transposed in (False, True):
                if strides := _canonical_strides(positions.swapaxes(1, 2) if is_transposed else positions, ways):
                    leading, stride = strides[::-1] if is_transposed and ways == 1 else strides
                    swizzle = ways * CHUNK * _ELEMENT_BYTES if ways > 1 else 0
                    start = self.element(ZERO, ZERO, self.facts)
                    return Descriptor(start, leading * _ELEMENT_BYTES, stride * _ELEMENT_BYTES, swizzle, is_transposed)
        return None

    def _positions(self, ways: int) -> Array | None:
        """By case, side and term, and before this swizzle. The cases are all the values of the other variables.

        A term that moves the whole matrix by whole patterns of the swizzle makes no difference, and is left out.
        """
        own = {self.side, TERM}
        terms, offset = build.linear_parts(self.position)
        kept = [(atom, scale) for atom, scale in terms if scale % _pattern(ways) or not own.isdisjoint(atom.variables)]
        position = build.from_parts(tuple(kept), offset)
        others = sorted(position.variables - own, key=lambda variable: variable.id)
        ends = [(self.facts.lower(variable), self.facts.upper(variable) + 1) for variable in others]
        if not 0 < prod([stop - start for start, stop in ends]) <= _MOST_CASES:
            return None
        grids = np.meshgrid(*[np.arange(*end) for end in (*ends, (self.length,), (TERMS,))], indexing="ij")
        positions = evaluate_index(position, dict(zip((*others, self.side, TERM), grids, strict=True)))
        return unswizzled(np.broadcast_to(positions, grids[0].shape).reshape(-1, self.length, TERMS), ways)


def unswizzled(positions: Array, ways: int) -> Array:
    """The hardware's swizzle, which is its own inverse: each line of 128 bytes exchanges its chunks by its number."""
    lines = positions // (CHUNK * _CHUNKS_ACROSS_BANKS)
    exchanged: Array = positions ^ (lines % ways * CHUNK)
    return exchanged


def _pattern(ways: int) -> int:
    """The number of elements after which a swizzle repeats."""
    return ways * CHUNK * _CHUNKS_ACROSS_BANKS if ways > 1 else CHUNK


def _canonical_strides(positions: Array, ways: int) -> tuple[int, int] | None:
    """The distances from one block to the next, along the rows and across them. A block is 8 rows of `ways` chunks."""
    _, rows, length = positions.shape
    width, starts = ways * CHUNK, positions[:, :1, :1]
    offsets = positions - starts
    along = int(offsets[0, 0, width]) if length > width else None
    across = int(offsets[0, CHUNK, 0]) if rows > CHUNK else None
    row, column = np.ogrid[:rows, :length]
    expected = row % CHUNK * width + row // CHUNK * (across or 0) + column % width + column // width * (along or 0)
    is_canonical = (
        (offsets == expected).all()
        and all(stride > 0 and not stride % _pattern(ways) for stride in (along, across) if stride is not None)
        and not (starts % CHUNK).any()
        # A matrix may start anywhere in a block's first row, as long as it does not run over the end of that.
        and (starts % _pattern(ways) + min(length, width) <= width).all()
    )
    return (along or CHUNK, across or CHUNK) if is_canonical else None


def _factored(node: Expr) -> Expr:
    """`max(64 * a, 128 * b)` as `64 * max(a, 2 * b)`, which shows that a tile cut to a bound is still aligned."""
    if not isinstance(node, Op) or node.name not in ("min", "max") or node.from_data:
        return node
    parts = [build.linear_parts(operand) for operand in node.children]
    factor = gcd(*[number for terms, offset in parts for number in (offset, *[scale for _, scale in terms])])
    return with_children(node, [operand // factor for operand in node.children]) * factor


def _with_narrow_xor(node: Expr, facts: Facts) -> Expr:
    """Takes the bits that a swizzle cannot change out of it, so that more addresses differ only by a constant."""
    if not build.is_op(node, "xor"):
        return node
    value, key = sorted(node.children, key=facts.upper, reverse=True)
    if facts.lower(key) < 0 or not isinstance(highest := facts.upper(key), int):
        return node
    span = 1 << highest.bit_length()
    high, low = build.split_multiples(value, span)
    return high * span + (low + key if ZERO in (low, key) else low ^ key)


def blended(first: Expr, second: Expr, which: Expr) -> Expr:
    """An index that is `first` where `which` is 0, and `second` where it is 1. What they share stays as it is."""
    (terms, offset), (other_terms, other_offset) = build.linear_parts(first), build.linear_parts(second)
    own, other = tuple([t for t in terms if t not in other_terms]), tuple([t for t in other_terms if t not in terms])
    shared = first - build.from_parts(own) + which * (other_offset - offset)
    match own, other:
        case ((Op("xor") as atom, scale),), ((Op("xor") as twin, twin_scale),) if scale == twin_scale:
            parts = [blended(a, b, which) for a, b in zip(atom.children, twin.children, strict=True)]
            return shared + with_children(atom, parts) * scale
    return shared + build.select(which <= 0, build.from_parts(own), build.from_parts(other))
