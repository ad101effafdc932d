"""Cuts a stage's points into blocks: tasks for the threads, each small enough for what it reuses to stay in cache."""

from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_runtime.target import Target
from loopwright_tuner.structure import Graph, Profile, Region, Span, hull

CYCLES_PER_FAR_BYTE: Final = 0.06
"""For data that comes from beyond the core's own caches."""

CYCLES_TO_SHARE: Final = 4000
"""For handing a loop to the pool and waiting for its end."""

_CYCLES_PER_TASK: Final = 30
_BYTES_TO_START_A_ROW: Final = 192
_SLOWDOWN_BY_PANEL: Final = 0.25
_STRAGGLING: Final = 0.3
"""The part of one task's time for which, on average, the other threads have nothing left to do."""

MOST_FUSED: Final = 12


def stored_bytes(profile: Profile, region: Region) -> float:
    return prod(region[axis].length for axis in profile.stage.axes) * sum(b.dtype.bytes for b in profile.stage.buffers)


def cycles_at_root(profile: Profile, cycles: float) -> float:
    """For computing a stage whole, so that it travels out of the caches and back."""
    return cycles + 4 * CYCLES_PER_FAR_BYTE * stored_bytes(profile, profile.whole) + CYCLES_TO_SHARE


class BlockModel:
    """`cycles` are each stage's, if computed once. `packing` is what an operand costs for each element, each block.

    `panels` are the operands that a block goes through again and again, with the part of each that is in use at a time.
    """

    def __init__(
        self,
        root: Profile,
        graph: Graph,
        target: Target,
        cycles: Mapping[str, float],
        packing: Mapping[Buffer, float],
        panels: Mapping[Buffer, float],
    ) -> None:
        self._root, self._graph, self._target = root, graph, target
        self._cycles, self._packing, self._panels = cycles, packing, panels

    def best(self, granule: Mapping[Var, int]) -> dict[Var, int]:
        """Cuts the axes from the outermost inward, and from the best block on that way moves while the model gains."""
        root, axes = self._root, self._root.stage.axes
        times: dict[tuple[int, ...], float] = {}

        def block(pieces: Mapping[Var, int]) -> dict[Var, int]:
            return {axis: length_of_piece(root.extents[axis], granule[axis], pieces[axis]) for axis in axes}

        def time(pieces: Mapping[Var, int]) -> float:
            key = tuple(block(pieces).values())
            if key not in times:
                times[key] = self.time(block(pieces))
            return times[key]

        way = [dict.fromkeys(axes, 1)]
        for axis in axes:
            while block(way[-1])[axis] > granule[axis]:
                way.append({**way[-1], axis: 2 * way[-1][axis]})
        best = min(way, key=time)
        while True:
            finer = [{**best, axis: 2 * best[axis]} for axis in axes]
            moves = [{**base, axis: base[axis] // 2} for base in (best, *finer) for axis in axes if base[axis] > 1]
            step = min([*finer, *moves], key=time, default=best)
            if time(step) >= 0.998 * time(best):
                return block(best)
            best = step

    def time(self, block: Mapping[Var, int]) -> float:
        root, threads = self._root, self._target.threads
        tasks = prod(ceil(root.extents[axis] / length) for axis, length in block.items())
        first: Region = {axis: Span(root.whole[axis].centre, min(n, root.extents[axis])) for axis, n in block.items()}
        share = prod(span.length for span in first.values()) / root.points
        regions, apart = {root.stage.name: first}, 0.0
        task = self._cycles[root.stage.name] * share + _CYCLES_PER_TASK
        members = [root]
        for profile in self._graph.profiles.values():
            readers = self._graph.readers(profile)
            if profile.stage.results or profile is root:
                continue
            whole = self._cycles[profile.stage.name]
            if len(members) > MOST_FUSED or not all(reader in members for reader in readers):
                apart += cycles_at_root(profile, whole)
                continue
            region = self._graph.region(profile, regions)
            size = stored_bytes(profile, region)
            fused = whole * size / stored_bytes(profile, profile.whole) + self._spill(size)
            if fused / share > cycles_at_root(profile, whole):
                apart += cycles_at_root(profile, whole)
            else:
                task, regions[profile.stage.name] = task + fused, region
                members.append(profile)
        task += self._traffic(members, regions, task)
        if tasks == 1 or threads == 1:
            return task / share + apart / threads
        even = task / share / threads
        return (
            max(even, task * (ceil(tasks / threads) - (tasks * share > 1.001) / 2))
            + _STRAGGLING * task
            + CYCLES_TO_SHARE
            + apart / threads
        )

    def _spill(self, size: float) -> float:
        return 2 * CYCLES_PER_FAR_BYTE * max(size - self._target.l2_bytes / 4, 0)

    def _traffic(self, members: Sequence[Profile], regions: Mapping[str, Region], computing: float) -> float:
        made = {buffer for member in members for buffer in member.stage.buffers}
        reached: dict[Buffer, list[list[tuple[float, float]]]] = {}
        for member in members:
            outside = [access for access in member.accesses if access.buffer not in made]
            for access, ends in zip(outside, member.reach(outside, regions[member.stage.name]), strict=True):
                reached.setdefault(access.buffer, []).append(ends)
        root = self._root.stage
        boxes = {buffer: hull(ends, self._graph.shape(buffer)) for buffer, ends in reached.items()}
        boxes[root.buffers[0]] = [regions[root.name][axis] for axis in root.axes]
        cycles = 0.0
        for buffer, box in boxes.items():
            elements = prod(span.length for span in box)
            size = elements * buffer.dtype.bytes
            rows = elements / _contiguous(box, self._graph.shape(buffer))
            cycles += CYCLES_PER_FAR_BYTE * (size + rows * _BYTES_TO_START_A_ROW) + elements * self._packing.get(
                buffer, 0
            )
            # A panel that does not fit is fetched again for every tile that uses it.
            if size * self._panels.get(buffer, 0) > self._target.l2_bytes / 2:
                cycles += _SLOWDOWN_BY_PANEL * computing
        return cycles


def _contiguous(box: Sequence[Span], shape: Sequence[int]) -> float:
    run = 1.0
    for span, extent in zip(box[::-1], shape[::-1], strict=True):
        run *= span.length
        if span.length < extent:
            break
    return run


def length_of_piece(extent: int, granule: int, pieces: int) -> int:
    return ceil(ceil(extent / granule) / pieces) * granule
