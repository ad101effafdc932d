"""Ranks the ways to go through a group's rows: the threads that share a row, and the rows that one thread takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, log2, prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_runtime.cuda.target import WARP, GpuTarget
from loopwright_tuner.gpu import device
from loopwright_tuner.gpu.device import LINE_BYTES, MEMORY_BYTES_PER_CYCLE, VECTOR_BYTES, WARPS_ISSUED, ranked, waves
from loopwright_tuner.gpu.groups import Group, Member
from loopwright_tuner.gpu.reads import (
    Footprint,
    bound_of,
    contiguous_loop,
    count_of,
    divides,
    heaviest,
    length_of,
    neighbouring_reads,
    operations,
    stride,
)

LONGEST_WINDOW: Final = 32
"""A reduction of up to this many terms is unrolled whole."""
USUAL_TURNS: Final = 8
"""With more vectors than this for each thread, the rows in progress no longer fit on the chip."""

_SHORTEST_RUN: Final = 8
_INSTRUCTIONS_TO_START: Final = 24
_INSTRUCTIONS_TO_MEET: Final = 40
_MOST_WORDS_HELD: Final = 72


@dataclass(frozen=True, slots=True)
class Patch:
    """The rows that one thread takes: `vector` of them along the last row axis, times `height` along another."""

    vector: int = 1
    axis: Var | None = None
    height: int = 1


class SweepModel:
    """A group runs `along` its rows if each of them lies in one piece of memory, and otherwise across them."""

    def __init__(self, group: Group, target: GpuTarget) -> None:
        self._group, self._graph, self._target = group, group.graph, target
        root = group.root.profile
        self.rows = count_of(root, group.rows)
        self.last_row = next((axis for axis in reversed(group.rows) if bound_of(root, axis) > 1), None)
        self._passes = [member for member in group.members if member.spread]
        self.width = max([count_of(member.profile, member.spread) for member in self._passes], default=1)
        """The most steps that the threads of one row can divide."""
        self._reductions = sum(not member.columns for member in self._passes)
        self.is_along = self.width > 1 and (self.last_row is None or self._runs_along())

    def _runs_along(self) -> bool:
        member = max(self._passes, key=lambda member: count_of(member.profile, member.profile.extents))
        if (root := self._group.root).columns:
            return root.profile.stage.axes[-1] in root.columns
        access = heaviest(member.profile)
        loop = contiguous_loop(self._graph, member.profile, access)
        if access is None or self.last_row is None or loop not in member.spread:
            return False
        return stride(self._graph, access, member.rows[self.last_row]) >= _SHORTEST_RUN

    def _element_bytes(self, members: Iterable[Member]) -> list[int]:
        stages = [member.profile for member in members]
        buffers = [access.buffer for profile in stages if (access := heaviest(profile)) and access.variables]
        return [buffer.dtype.bytes for buffer in (*buffers, *self._written())]

    def _written(self) -> list[Buffer]:
        stage = self._group.root.profile.stage
        return [buffer for _, buffer in stage.results] or list(stage.buffers)

    def row_vectors(self) -> list[int]:
        """The lengths of vector for a thread that goes along a row, best first."""
        ends = [(member.profile, member.spread[-1]) for member in self._passes]
        sizes = [access.buffer.dtype.bytes for profile, _ in ends if (access := heaviest(profile))]
        lengths = [
            length
            for length in (8, 4, 2)
            if length * max(sizes, default=4) <= VECTOR_BYTES
            and all(
                (divides(length, profile, loop) or self.rows == 1)
                and length <= length_of(profile, loop)
                and length * operations(profile) <= device.MOST_UNROLLED / 4
                for profile, loop in ends
            )
        ]
        is_contiguous = all(contiguous_loop(self._graph, p, heaviest(p)) is loop for p, loop in ends if p.accesses)
        return [*lengths, 1] if is_contiguous else [1, *lengths]

    def lanes(self, vector: int) -> list[int]:
        """The numbers of threads that could share a row, best first. `vector` is the elements in a thread's step."""
        steps = ceil(self.width / vector) if self.is_along else self.width
        most = min(device.MOST_THREADS if self.is_along else WARP, 2 * steps - 1)
        if not self.is_along and steps <= LONGEST_WINDOW and waves(self._target, self.rows / vector) >= 1:
            return [1]
        counts = [1 << power for power in range(most.bit_length())]
        if self.is_along and not self._reductions:
            counts += range(3 * WARP, min(most, steps + WARP - 1) + 1, WARP)
        return ranked({count: self._cycles_with(count, steps, vector) for count in counts}, 5)

    def _cycles_with(self, lanes: int, steps: int, vector: int) -> float:
        """For each element."""
        turns, size = ceil(steps / lanes), max(self._element_bytes(self._passes))
        work = sum(member.profile.work + len(member.profile.accesses) for member in self._passes)
        meets = lanes > (WARP if self.is_along else 1)
        merging = self._reductions * (2 * log2(lanes) + meets * _INSTRUCTIONS_TO_MEET)
        issue = lanes * (turns * vector * work + merging + _INSTRUCTIONS_TO_START) / (steps * vector)
        memory = size * (1 + bool(self._group.root.columns)) / MEMORY_BYTES_PER_CYCLE
        if self.is_along and self.last_row is not None:
            memory *= 1 + VECTOR_BYTES / (lanes * vector * size)
        if meets and not self.is_along:
            memory *= 1.03
        if len(self._passes) > 1 and turns > USUAL_TURNS:
            memory *= 1.2 + 0.02 * log2(turns)
        threads = self.rows * lanes / (1 if self.is_along else vector)
        if not self._reductions and self._group.root.columns:
            # Such a row waits in shared memory, which limits the rows that are resident.
            memory *= 1 + 0.05 * turns
        return (memory + 0.3 * issue / (WARP * WARPS_ISSUED)) * self._starving(threads, min(turns, 4))

    def _starving(self, threads: float, loads_in_flight: float) -> float:
        """How much slower than a full device these threads are, at the start and end too."""
        filled = waves(self._target, threads)
        return max(0.5 / (filled * loads_in_flight**0.5), 1) * (1 + 0.04 / max(filled, 1))

    def patches(self) -> list[Patch]:
        """For a group that runs across its rows, best first."""
        last, root, members = self.last_row, self._group.root.profile, self._group.members
        if last is None or self._group.shared_bytes:
            return [Patch()]
        # The rows of a patch take their terms in step.
        free = [
            axis
            for axis in self._group.rows
            if not any(m.rows[axis] in n.variables for m in members for n in m.profile.lengths.values())
        ]
        is_flat = self.rows == length_of(root, last)
        longest = VECTOR_BYTES // min(self._element_bytes(members)) if last in free else 1
        vectors = [n for n in (1, 2, 4, 8, 16) if n <= longest and (divides(n, root, last) or is_flat)]
        heights = [(axis, n) for axis in free if axis is not last for n in range(2, 9) if n <= length_of(root, axis)]
        patches = [Patch(vector, *height) for vector in vectors for height in [(None, 1), *heights]]
        reads = [
            (member, Footprint.of(member.profile, accesses), stride(self._graph, accesses[0], member.rows[last]))
            for member in members
            for accesses in neighbouring_reads(member.profile)
            if self._graph.makers.get(accesses[0].buffer) not in [other.profile for other in members]
        ]
        costs = {patch: cost for patch in patches if (cost := self._cycles_of(patch, last, reads)) is not None}
        return ranked(costs)

    def _cycles_of(self, patch: Patch, last: Var, reads: list[tuple[Member, Footprint, float]]) -> float | None:
        """For each warp's worth of rows, or None if the patch is too large."""
        root, members, points = self._group.root.profile, self._group.members, patch.vector * patch.height
        lengths = {last: patch.vector} | ({patch.axis: patch.height} if patch.axis is not None else {})
        requests = cache = held = 0.0
        for member, footprint, moved in reads:
            profile, own = member.profile, {member.rows[axis]: length for axis, length in lengths.items()}
            steps = count_of(profile, [*member.columns, *profile.lengths])
            window = {loop: profile.extents[loop] for loop in profile.lengths} if steps <= LONGEST_WINDOW else {}
            is_whole = moved == 1 and footprint.box(own | window)[-1] == patch.vector
            each = min(patch.vector, VECTOR_BYTES // footprint.element_bytes) if is_whole else 1
            count = footprint.distinct(own | window) / each * (1 if window else steps)
            lines = WARP * patch.vector * min(moved, LINE_BYTES) * footprint.element_bytes / LINE_BYTES
            requests, cache = requests + count, cache + count * min(max(lines, 1), WARP)
            held += footprint.distinct(own) * max(footprint.element_bytes / 4, 1 / each)
        states = sum(max(b.dtype.bytes / 4, 1) for m in members if m.profile.lengths for b in m.profile.stage.buffers)
        size = points * sum(operations(member.profile) for member in members)
        if points > 1 and (held + 2 * points * states > _MOST_WORDS_HELD or size > device.MOST_UNROLLED / 4):
            return None
        written = sum(buffer.dtype.bytes for buffer in self._written())
        stores = patch.height * ceil(patch.vector * written / VECTOR_BYTES)
        work = sum(member.profile.work * member.profile.terms for member in members)
        issue = work + (2 * requests + 2 * stores + _INSTRUCTIONS_TO_START) / points
        memory = (
            WARP * (written + min(self.width, requests) * min(self._element_bytes(members))) / MEMORY_BYTES_PER_CYCLE
        )
        # Large patches take registers from other threads, and write fewer whole lines at a time.
        cycles = (memory + issue / WARPS_ISSUED + cache / points) * (1 + 0.01 * patch.height + 0.001 * points)
        waste = prod(ceil(length_of(root, axis) / n) * n / length_of(root, axis) for axis, n in lengths.items())
        tails = 1.1 ** sum(not divides(length, root, axis) for axis, length in lengths.items())
        lanes = min(max(self.width // 8, 1), 8)
        return cycles * waste * tails * self._starving(lanes * self.rows / points, min(requests, 4) or 1)
