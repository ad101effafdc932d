"""Which stages can share a launch because they go through the same rows.

A *row* is a point of some of a root stage's axes, and its other axes are the *columns*. A producer belongs with the
root if each row needs only the same row of it, as in a softmax, a norm, or a reduction with its epilogue.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_tuner.gpu.reads import count_of, fixed_shape
from loopwright_tuner.structure import Access, Graph, Profile

LARGEST_ROW_BYTES: Final = 32 << 10
"""Of what a row keeps in shared memory."""

_MOST_MEMBERS: Final = 12


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    """`rows` gives the stage's own axis for each of the root's row axes."""

    profile: Profile
    rows: Mapping[Var, Var]

    @property
    def name(self) -> str:
        return self.profile.stage.name

    @property
    def columns(self) -> list[Var]:
        return [axis for axis in self.profile.stage.axes if axis not in self.rows.values()]

    @property
    def spread(self) -> list[Var]:
        """The loops that the threads of one row can divide."""
        return self.columns or ([] if self.profile.is_ordered else list(self.profile.lengths))

    @property
    def row_bytes(self) -> int:
        """What a row of the stage takes in shared memory."""
        return count_of(self.profile, self.columns) * sum(buffer.dtype.bytes for buffer in self.profile.stage.buffers)

    def dimensions(self, access: Access) -> tuple[int, ...] | None:
        """The dimension that each row axis indexes, if the read keeps to its own row."""
        found: list[int] = []
        for axis in self.rows.values():
            using = [n for n, index in enumerate(access.indices) if axis in index.expr.variables]
            if len(using) != 1 or access.indices[using[0]].expr is not axis:
                return None
            found += using
        return tuple(found)


@dataclass(frozen=True, slots=True)
class Slab:
    """The part of a buffer that belongs to one row, which its `readers` could find in shared memory."""

    buffer: Buffer
    readers: tuple[Member, ...]
    extents: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return prod(self.extents) * self.buffer.dtype.bytes


class Group:
    """A root and the producers that go through its rows, each after its readers. None of them is among `apart`."""

    def __init__(self, graph: Graph, root: Profile, rows: Sequence[Var], apart: Container[str]) -> None:
        self.graph, self.rows = graph, tuple(rows)
        self.root = Member(root, {axis: axis for axis in rows})
        self._members = {root: self.root}
        self.shared_bytes = 0
        """What each row needs for the producers that have columns."""
        for name, profile in graph.profiles.items():
            if not profile.stage.results and name not in apart and len(self._members) < _MOST_MEMBERS:
                self._admit(profile)

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    def _admit(self, profile: Profile) -> None:
        if not all(reader in self._members for reader in self.graph.readers(profile)):
            return
        if (dimensions := self._dimensions(profile.stage.buffers)) is None:
            return
        member = Member(profile, {row: profile.stage.axes[n] for row, n in zip(self.rows, dimensions, strict=True)})
        if member.columns:
            is_small = (
                profile.fixed.issuperset(member.columns) and self.shared_bytes + member.row_bytes <= LARGEST_ROW_BYTES
            )
            has_lanes = self.root.spread or any(other.profile.lengths for other in self._members.values())
            if profile.stage.reduction or not is_small or not has_lanes:
                return
            self.shared_bytes += member.row_bytes
        self._members[profile] = member

    def _dimensions(self, buffers: Container[Buffer]) -> tuple[int, ...] | None:
        found = {m.dimensions(a) for m in self._members.values() for a in m.profile.accesses if a.buffer in buffers}
        return found.pop() if len(found) == 1 else None

    def slabs(self) -> list[Slab]:
        """Those that lie in one piece, and that the group reads about whole."""
        slabs: list[Slab] = []
        for buffer in dict.fromkeys([access.buffer for member in self.members for access in member.profile.accesses]):
            maker, dimensions = self.graph.makers.get(buffer), self._dimensions([buffer])
            shape = fixed_shape(self.graph, buffer)[len(self.rows) :]
            extents = tuple([extent for extent in shape if extent])
            if dimensions != tuple(range(len(self.rows))) or not shape or len(extents) < len(shape):
                continue
            if maker and (maker in self._members or len(maker.stage.buffers) > 1):
                continue
            reads = [(m, a) for m in self.members for a in m.profile.accesses if a.buffer is buffer]
            if any(index.expr.from_data for _, access in reads for index in access.indices):
                continue
            slab = Slab(buffer, tuple(dict.fromkeys([member for member, _ in reads])), extents)
            read = sum(count_of(member.profile, a.variables.difference(member.rows.values())) for member, a in reads)
            if 2 * read >= prod(extents) and slab.row_bytes <= LARGEST_ROW_BYTES:
                slabs.append(slab)
        return slabs
