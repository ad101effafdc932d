"""Writes a launch that goes through a group's rows once: a pointwise stage, a reduction, or a row-wise chain."""

from collections.abc import Container
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_runtime.cuda.target import WARP, GpuTarget
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu import device
from loopwright_tuner.gpu.groups import LARGEST_ROW_BYTES, Group, Member, Slab
from loopwright_tuner.gpu.loops import Loops
from loopwright_tuner.gpu.reads import bound_of, count_of, divides, has_independent_loops, length_of, operations, stride
from loopwright_tuner.gpu.rewrites import copy_to_shared
from loopwright_tuner.gpu.sweep_model import LONGEST_WINDOW, USUAL_TURNS, Patch, SweepModel
from loopwright_tuner.structure import Graph, Profile

_STEPS_OF_A_SHORT_LAUNCH: Final = 1 << 15
_SMALLEST_SLAB_BYTES: Final = 1 << 10


def choose_group(draft: Draft, graph: Graph, root: Profile, apart: Container[str], target: GpuTarget) -> Group:
    """Rows are single points, unless longer ones bring a reduction into the launch or make its loads coalesce."""
    axes = root.stage.axes
    read = [access.variables for access in root.accesses if access.buffer in graph.makers]
    choices = [axes, *[tuple([axis for axis in axes if axis in variables]) for variables in read]]
    choices += [axes[:count] for count in range(1, len(axes))]
    groups = {rows: Group(graph, root, rows, apart) for rows in choices}
    gains: dict[tuple[Var, ...], float] = {}
    for rows, group in groups.items():
        model = SweepModel(group, target)
        fused = sum(count_of(m.profile, m.profile.extents) for m in group.members[1:] if m.profile.lengths)
        slabs = [slab for slab in group.slabs() if slab.row_bytes >= _SMALLEST_SLAB_BYTES]
        blocks = model.rows / (1 if model.is_along else WARP)
        is_short = model.width * (1 if model.is_along else WARP) <= _STEPS_OF_A_SHORT_LAUNCH
        if rows == axes:
            gains[rows] = fused
        elif (fused or (slabs and root.lengths)) and (is_short or 8 * blocks >= target.multiprocessors):
            is_wanted = fused or any(_is_scattered(graph, slab) for slab in slabs)
            is_spread = 2 * blocks >= target.multiprocessors or (is_short and fused)
            gains[rows] = fused + len(rows) / len(axes) + 0.1 if is_wanted and is_spread else -1
    return groups[draft.choose(root.stage.name, "rows", sorted(gains, key=lambda rows: -gains[rows]), 0.7)]


def _is_scattered(graph: Graph, slab: Slab) -> bool:
    """Whether the threads that take neighbouring columns would read far apart."""
    return any(
        access.buffer is slab.buffer and stride(graph, access, member.columns[-1]) > 2
        for member in slab.readers
        if member.columns
        for access in member.profile.accesses
    )


class Sweep:
    """`lanes` threads share each row. Whichever of rows and lanes runs through memory gets `threadIdx.x`."""

    def __init__(self, draft: Draft, group: Group, target: GpuTarget) -> None:
        self._draft, self._group, self._target = draft, group, target
        self._name = name = group.root.name
        model = self._model = SweepModel(group, target)
        self._patch = Patch() if model.is_along else draft.choose(name, "patch", model.patches(), 1.0)
        self._vector = draft.choose(name, "vector", model.row_vectors(), 0.5) if model.is_along else 1
        self._lanes = draft.choose(name, "lanes", model.lanes(self._vector * self._patch.vector), 1.0)
        along = model.is_along and self._lanes > 1
        self._lane_index, self._row_index = ("threadIdx.x", "threadIdx.y")[:: 1 if along else -1]
        self._slabs = self._choose_slabs() if along else []
        self._row_bytes = sum(slab.row_bytes for slab in self._slabs)
        if group.shared_bytes:
            self._row_bytes += sum(member.row_bytes for member in group.members[1:])
        self._row_threads = self._choose_row_threads()
        self._run = draft.choose(name, "unroll", [4, 8, 2, 1], 0.3) if self._has_long_loop() else 4

    def _choose_slabs(self) -> list[Slab]:
        """A row that is read several times, or in scattered pieces, is fetched once, in whole vectors."""
        slabs, room = list[Slab](), LARGEST_ROW_BYTES - self._group.shared_bytes
        for number, slab in enumerate(self._group.slabs()):
            is_reread, is_scattered = len(slab.readers) > 1, _is_scattered(self._group.graph, slab)
            is_wanted = is_scattered or is_reread
            has_window = any(member.columns and member.profile.lengths for member in slab.readers)
            if (
                slab.row_bytes <= room
                and (is_wanted or has_window)
                and self._draft.choose(self._name, f"shared{number}", [is_wanted, not is_wanted], 0.7)
            ):
                slabs.append(slab)
                room -= slab.row_bytes
        return slabs

    def _choose_row_threads(self) -> int:
        model, patch, root = self._model, self._patch, self._group.root.profile
        rows = ceil(model.rows / (patch.vector * patch.height))
        if self._row_bytes:
            rows = 1 if model.last_row is None else length_of(root, model.last_row)
            rows = max(min(rows, LARGEST_ROW_BYTES // self._row_bytes), 1)
        sizes = [128, 256, 64, 512] if model.is_along else [256, 128, 512, 64]
        if not model.is_along and self._lanes > 1:
            sizes.sort(key=lambda size: size < WARP * self._lanes)
        else:
            sizes.sort(key=lambda size: size > 64 and rows * self._lanes < 2 * size * self._target.multiprocessors)
        counts = [min(max(size // self._lanes, 1), rows) for size in sizes]
        return self._draft.choose(self._name, "threads", counts, 0.5)

    def _has_long_loop(self) -> bool:
        whole = LONGEST_WINDOW if self._lanes * self._vector == 1 else 2 * USUAL_TURNS * self._lanes * self._vector
        return any(bound_of(member.profile, loop) > whole for member in self._group.members for loop in member.spread)

    def write(self) -> None:
        group, draft = self._group, self._draft
        copies = [copy_to_shared(draft, group.graph, s.buffer, [m.profile for m in s.readers]) for s in self._slabs]
        loops = Loops(draft, self._name)
        block, thread = self._write_rows(loops, self._write_patch(loops, group.root))
        self._write_row(loops, group.root)
        for member in group.members[1:]:
            loops = Loops(draft, member.name)
            # A stage in shared memory is the work of the whole block, and so are those that it reads.
            loops.step(f"compute_at({self._name}, {block if group.shared_bytes else thread})")
            self._write_patch(loops, member)
            if group.shared_bytes and self._row_threads > 1 and self._model.last_row is not None:
                loops.bind(member.rows[self._model.last_row].label, self._row_index)
            self._write_row(loops, member)
        for copy, slab in zip(copies, self._slabs, strict=True):
            loops, size = Loops(draft, copy), slab.buffer.dtype.bytes
            loops.step(f"compute_at({self._name}, {block})")
            vector = max(n for n in (1, 2, 4, 8) if n * size <= device.VECTOR_BYTES and slab.extents[-1] % n == 0)
            labels = [axis.label for axis in draft.stage(copy).axes]
            loops.cooperate(labels, self._row_threads * prod(slab.extents), self._row_threads * self._lanes, vector)

    def _write_patch(self, loops: Loops, member: Member) -> list[str]:
        """Moves the rows of a thread's patch innermost, and gives the loops over rows that are left."""
        patch, last = self._patch, self._model.last_row
        rows, inner = {axis: own.label for axis, own in member.rows.items()}, list[str]()
        for axis, length in ((patch.axis, patch.height), (last, patch.vector)):
            if axis is not None and length > 1:
                label = rows.pop(axis) if member is not self._group.root else axis.label
                if member is self._group.root:
                    rows[axis], label = loops.split(label, length, f"{label}_patch", f"{label}_in")
                inner.append(label)
                loops.step(f"vectorize({label}, {length})" if axis is last else f"unroll({label})")
        loops.arrange([*rows.values(), *[loop.label for loop in (*member.columns, *member.profile.lengths)], *inner])
        return list(rows.values())

    def _write_rows(self, loops: Loops, rows: list[str]) -> tuple[str, str]:
        """The loops over blocks and over a block's rows."""
        count, last = self._row_threads, self._model.last_row
        if self._row_bytes and last is not None:
            # Shared memory holds a box, so a block keeps to one axis.
            place = self._group.rows.index(last)
            rows[place], thread = loops.split(rows[place], count, f"{last.label}_block", f"{last.label}_thread")
            loops.arrange([*rows, thread])
            block = loops.fuse(rows, "block")
        elif (repeats := self._choose_repeats()) > 1:
            block, rest = loops.split(loops.fuse(rows, "row"), repeats * count, "block", "rest")
            repeat, thread = loops.split(rest, count, "repeat", "thread")
            loops.bind(repeat, "vthread")
        else:
            block, thread = loops.split(loops.fuse(rows, "row"), count, "block", "thread")
        loops.bind(block, "blockIdx.x")
        loops.bind(thread, self._row_index)
        return block, thread

    def _choose_repeats(self) -> int:
        """A thread with one short load in flight cannot keep memory busy, so it takes several, a block apart."""
        patch, root = self._patch, self._group.root.profile
        points, size = patch.vector * patch.height, operations(root)
        is_plain = len(self._group.members) == 1 and self._model.width == 1
        if not is_plain or 4 * points * size > device.MOST_UNROLLED / 4 or self._model.rows < 4 * points * WARP:
            return 1
        is_wanted = points == 1 and device.waves(self._target, self._model.rows) >= 4
        return self._draft.choose(self._name, "repeats", [4, 2, 1] if is_wanted else [1, 2, 4], 0.3)

    def _write_row(self, loops: Loops, member: Member) -> None:
        """Divides a row among its lanes, and unrolls what is left to each."""
        profile, spread, vector = member.profile, member.spread, self._vector
        size = operations(profile) * vector * self._patch.vector * self._patch.height * len(self._group.members)
        most = max(device.MOST_UNROLLED // size, 1)
        serial = [(loop.label, bound_of(profile, loop)) for loop in (*member.columns, *profile.lengths)]
        if spread and self._lanes * vector > 1:
            *before, (label, steps) = serial[: len(spread)]
            stem = label
            if vector > 1:
                label, inner = loops.split(label, vector, f"{label}_vector", f"{label}_in")
                loops.step(f"vectorize({inner}, {vector})")
            steps = -(-steps // vector) if isinstance(steps, int) else steps
            is_uneven = length_of(profile, spread[-1]) < 4 * self._lanes * vector
            is_uneven &= not divides(self._lanes * vector, profile, spread[-1]) or steps < self._lanes
            if self._lanes > 1 and before and is_uneven and (member.columns or has_independent_loops(profile)):
                stem = label = loops.fuse(
                    [*[name for name, _ in before], label], "column" if member.columns else "term"
                )
                before, steps = [], steps * prod(bound for _, bound in before)
            if self._lanes > 1:
                label, lane = loops.split(label, self._lanes, f"{stem}_turn", f"{stem}_lane")
                loops.bind(lane, self._lane_index)
                steps = -(-steps // self._lanes) if isinstance(steps, int) else steps
            serial[: len(spread)] = [*before, (label, steps)]
            most = min(most, LONGEST_WINDOW if member.columns and profile.lengths else 2 * USUAL_TURNS)
        most = min(most, LONGEST_WINDOW)
        for depth, (label, steps) in enumerate(reversed(serial)):
            is_long = depth == 0 and steps > 2 * self._run and profile.extents[(*spread, *profile.lengths)[-1]] >= 8
            loops.unroll(label, steps, most, min(self._run, most) if is_long else 1)
            if steps > most:
                break
            most //= int(steps)
