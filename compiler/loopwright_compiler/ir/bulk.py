"""Bulk copies (TMA), and the barriers in shared memory (`mbarrier`) that tell of their end.

Such a barrier is an element of a shared buffer, and goes through phases, numbered from 0. A phase ends once it has had
all its arrivals, and all the bytes that they announced. All of a block's threads run these statements together, or else
its producer does: the threads beside the block's own that run a `Produce` which is `apart`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Expr, Load
from loopwright_compiler.ir.intrinsic import Intrinsic, Operands
from loopwright_compiler.ir.stmt import Stmt, statements

MOST_DIMENSIONS: Final = 5
LONGEST_SIDE: Final = 256
ROW_ALIGNMENT: Final = 16
"""The bytes of which a tensor's address and rows, and a box's rows and their start, are each a multiple."""


@dataclass(frozen=True, slots=True)
class TensorMap(Operands):
    """How boxes of these `sides` are cut from a tensor, which counts as 0 outside its first `extents`.

    The extents use only the operator's sizes. A swizzle of 32, 64 or 128 bytes is that of `wgmma`'s descriptors.
    """

    tensor: Buffer
    extents: tuple[Expr, ...]
    sides: tuple[int, ...]
    swizzle_bytes: int = 0

    @property
    def box_bytes(self) -> int:
        return prod(self.sides) * self.tensor.dtype.bytes

    @property
    def target_alignment(self) -> int:
        return max(128, 8 * self.swizzle_bytes)


@dataclass(frozen=True, slots=True)
class BoxCopy(Operands):
    """The box whose first corner is `source`, which may lie anywhere, goes densely to where `target` is unswizzled."""

    target: Load
    source: Load
    map: TensorMap


@dataclass(frozen=True, slots=True)
class InitializeBarriers(Intrinsic):
    """Each phase of a barrier will need its number of `arrivals`. A `Barrier` must come before their first use."""

    barriers: tuple[Load, ...]
    arrivals: tuple[int, ...]

    @property
    def written(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys([barrier.buffer for barrier in self.barriers]))

    def describe(self, text: Callable[[Expr], str]) -> str:
        counts = {barrier.buffer.name: count for barrier, count in zip(self.barriers, self.arrivals, strict=True)}
        return f"initialize {', '.join([f'{name} for {count}' for name, count in counts.items()])}"


@dataclass(frozen=True, slots=True)
class BulkLoad(Intrinsic):
    """Arrives once at a barrier, announces `size` bytes, and starts the copies that will bring them.

    Nothing may touch their targets until it has awaited the end of that phase.
    """

    barrier: Load
    size: int
    copies: tuple[BoxCopy, ...]

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.barrier.buffer, *dict.fromkeys([copy.target.buffer for copy in self.copies]))

    def describe(self, text: Callable[[Expr], str]) -> str:
        boxes = [f"{text(c.target)} = {'x'.join(map(str, c.map.sides))} at {text(c.source)}" for c in self.copies]
        return "; ".join([f"bulk load of {self.size} bytes for {text(self.barrier)}", *boxes])


@dataclass(frozen=True, slots=True)
class AwaitPhase(Intrinsic):
    """Waits for as long as the barrier is in a phase of this `parity`, and then sees what that phase brought."""

    barrier: Load
    parity: Expr

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.barrier.buffer,)

    def describe(self, text: Callable[[Expr], str]) -> str:
        return f"await {text(self.barrier)} past parity {text(self.parity)}"


@dataclass(frozen=True, slots=True)
class Release(Intrinsic):
    """Each warp arrives once at a barrier, to say that it has finished reading its slot of these `buffers`."""

    barrier: Load
    buffers: tuple[Buffer, ...]

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.barrier.buffer,)

    def describe(self, text: Callable[[Expr], str]) -> str:
        return f"release {text(self.barrier)}"


def box_copies(root: Stmt) -> list[BoxCopy]:
    return [copy for statement in statements(root) if isinstance(statement, BulkLoad) for copy in statement.copies]


def bulk_targets(root: Stmt) -> frozenset[Buffer]:
    """These must start at a multiple of 1,024 bytes, since the hardware swizzles by address."""
    return frozenset([copy.target.buffer for copy in box_copies(root)])
