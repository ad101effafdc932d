"""How a stage's reads move through memory, in the terms that matter to a warp."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, inf, prod
from typing import Final

from loopwright_compiler.ir.build import linear_parts
from loopwright_compiler.ir.expr import Buffer, Const, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_tuner.structure import NOMINAL_SIZE, Access, Graph, Profile

_LONG_SYMBOLIC_LOOP: Final = 1024
_NEAR: Final = 8
_LONGEST_WINDOW: Final = 7
_MOST_WINDOW_TERMS: Final = 49


def bound_of(profile: Profile, loop: Var) -> float:
    """The most steps that a loop can have, or infinity."""
    return max(profile.longest.get(loop, profile.extents[loop] if loop in profile.fixed else inf), 1)


def length_of(profile: Profile, loop: Var) -> int:
    """The steps that a loop is taken to have. What is left open is taken to be large enough to be worth a GPU."""
    extent = profile.extents[loop]
    return max(extent, _LONG_SYMBOLIC_LOOP) if 2 * extent >= NOMINAL_SIZE and bound_of(profile, loop) == inf else extent


def count_of(profile: Profile, loops: Iterable[Var]) -> int:
    return prod(length_of(profile, loop) for loop in loops)


def divides(factor: int, profile: Profile, loop: Var) -> bool:
    """Whether pieces of this length come out even, as far as can be told."""
    return bound_of(profile, loop) == inf or bound_of(profile, loop) % factor == 0


def has_independent_loops(profile: Profile) -> bool:
    """Whether the reduction's loops can be fused and put in any order."""
    return all(not n.from_data and n.variables.isdisjoint(profile.lengths) for n in profile.lengths.values())


def reduction_loops(profile: Profile) -> tuple[list[Var], Var | None, list[Var]]:
    """The short loops that a step takes whole, the loop that is cut into chunks, and the rest."""
    chunked = max(reversed(profile.lengths), key=lambda loop: min(length_of(profile, loop), 64), default=None)
    windows: list[Var] = []
    for loop in reversed(profile.lengths):
        bounds = [bound_of(profile, other) for other in (loop, *windows)]
        if loop is not chunked and bounds[0] <= _LONGEST_WINDOW and prod(bounds) <= _MOST_WINDOW_TERMS:
            windows.insert(0, loop)
        elif profile.is_ordered:  # The three kinds nest as rest, chunks and windows, which must be the text's order.
            chunked = loop
            break
    return windows, chunked, [loop for loop in profile.lengths if loop is not chunked and loop not in windows]


@lru_cache(maxsize=512)
def operations(profile: Profile) -> int:
    """What one more copy of the stage's body adds to a kernel."""
    stage = profile.stage
    exprs = (*stage.expressions, *(stage.reduction.reducer.combine if stage.reduction else ()))
    return max(sum(bool(node.children) and node.dtype is not INDEX for node in nodes(exprs)), 1)


def fixed_shape(graph: Graph, buffer: Buffer) -> list[int | None]:
    if maker := graph.makers.get(buffer):
        extents = tuple([span.extent for span in maker.stage.domain])
    else:
        extents = next(tensor.shape for tensor in graph.pipeline.inputs if tensor.buffer is buffer)
    return [max(int(extent.value), 1) if isinstance(extent, Const) else None for extent in extents]


def stride(graph: Graph, access: Access, loop: Var) -> float:
    """The elements by which a read moves at each step of a loop."""
    moved = 0.0
    for index, extent in zip(access.indices, graph.shape(access.buffer), strict=True):
        if index.expr.from_data and loop in index.slopes:
            return inf
        moved = moved * extent + index.slopes.get(loop, 0)
    return abs(moved)


def heaviest(profile: Profile) -> Access | None:
    """The read that covers the most memory."""
    return max(profile.accesses, key=lambda a: count_of(profile, a.variables) * a.buffer.dtype.bytes, default=None)


def contiguous_loop(graph: Graph, profile: Profile, access: Access | None) -> Var | None:
    """The loop along which a read moves through neighbouring elements. Of several, it is the longest."""
    loops = [loop for loop in profile.extents if access and 0 < stride(graph, access, loop) <= 2]
    return max(loops, key=lambda loop: length_of(profile, loop), default=None)


@dataclass(frozen=True, slots=True)
class Footprint:
    """Some reads of one buffer. For each dimension: the step that each loop takes, and how far apart the reads are.

    If it `is_exact`, `box` is what the compiler will allocate at most. Otherwise it is an estimate.
    """

    steps: tuple[tuple[tuple[Var, float], ...], ...]
    spreads: tuple[int, ...]
    reads: int
    element_bytes: int
    is_exact: bool

    @staticmethod
    def of(profile: Profile, accesses: Sequence[Access]) -> Footprint:
        steps, spreads, is_exact = [], [], True
        for indices in zip(*[access.indices for access in accesses], strict=True):
            terms, offsets = zip(*[linear_parts(index.expr) for index in indices], strict=True)
            is_exact &= len(set(terms)) == 1 and all(atom in profile.extents for atom, _ in terms[0])
            steps.append(tuple([(loop, abs(slope)) for loop, slope in indices[0].slopes.items() if slope]))
            centres = offsets if len(set(terms)) == 1 else [round(index.centre) for index in indices]
            spreads.append(max(centres) - min(centres))
        return Footprint(tuple(steps), tuple(spreads), len(accesses), accesses[0].buffer.dtype.bytes, is_exact)

    def moves_with(self, loop: Var) -> bool:
        return any(loop is other for steps in self.steps for other, _ in steps)

    def box(self, lengths: Mapping[Var, int]) -> list[int]:
        """The extents that the reads cover while the loops take this many steps, or else one."""
        return [
            ceil(1 + spread + sum(step * (lengths.get(loop, 1) - 1) for loop, step in steps))
            for steps, spread in zip(self.steps, self.spreads, strict=True)
        ]

    def distinct(self, lengths: Mapping[Var, int]) -> int:
        """The elements of that box that are read."""
        loops = {loop for steps in self.steps for loop, _ in steps}
        return min(prod(self.box(lengths)), self.reads * prod(lengths.get(loop, 1) for loop in loops))


def reads_by_buffer(profile: Profile) -> dict[Buffer, list[Access]]:
    reads: dict[Buffer, list[Access]] = {}
    for access in profile.accesses:
        reads.setdefault(access.buffer, []).append(access)
    return reads


def neighbouring_reads(profile: Profile) -> list[list[Access]]:
    """The reads in groups that move together, close enough for neighbouring points to share elements."""

    def is_near(first: Access, second: Access) -> bool:
        return first.buffer is second.buffer and all(
            abs(ours.centre - theirs.centre) <= _NEAR and ours.slopes.keys() == theirs.slopes.keys()
            for ours, theirs in zip(first.indices, second.indices, strict=True)
        )

    groups: list[list[Access]] = []
    for access in profile.accesses:
        if (group := next((group for group in groups if is_near(group[0], access)), None)) is None:
            groups.append(group := [])
        group.append(access)
    return groups
