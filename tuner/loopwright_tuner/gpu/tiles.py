"""Writes a launch in which each block takes a tile, and stages what the tile reads in shared memory.

That serves contractions, with their epilogues; transposing reads; and stencils over a stage that is costly to repeat.
"""

from dataclasses import replace
from math import inf, prod
from typing import Final

from loopwright_compiler.ir.expr import Load, Var
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu import banks, device, tile_model
from loopwright_tuner.gpu.groups import Member
from loopwright_tuner.gpu.loops import Loops
from loopwright_tuner.gpu.reads import (
    Footprint,
    bound_of,
    contiguous_loop,
    count_of,
    heaviest,
    length_of,
    operations,
    reads_by_buffer,
    reduction_loops,
)
from loopwright_tuner.gpu.tile_model import Operand, Tiling, Work
from loopwright_tuner.structure import Graph, Profile

_FIRST_WITH_ASYNCHRONOUS_COPIES: Final = 80


class Tiled:
    """`leader` does the work, and is the root itself or the stage of which that is an epilogue. It reads `staged`."""

    def __init__(
        self, draft: Draft, graph: Graph, root: Profile, leader: Member, staged: list[Profile], target: GpuTarget
    ) -> None:
        self._draft, self._graph, self._root, self._leader, self._target = draft, graph, root, leader, target
        profile = leader.profile
        self._windows, self._chunked, self._others = reduction_loops(profile)
        reads = reads_by_buffer(profile)
        self._staged = {
            stage: self._operand(stage, Footprint.of(profile, reads.pop(stage.stage.buffers[0]))) for stage in staged
        }
        moving = [each for each in reads.values() if not profile.lengths or each[0].variables & profile.lengths.keys()]
        direct = [Operand(Footprint.of(profile, accesses), is_staged=False) for accesses in moving]
        state = profile.stage.reduction.reducer.left if profile.stage.reduction else ()
        axes = [own for own in leader.rows.values() if bound_of(profile, own) > 1] or [profile.stage.axes[-1]]
        self._work = Work(
            axes=tuple([(axis, length_of(profile, axis)) for axis in axes]),
            open_axes=frozenset([loop for loop in profile.extents if bound_of(profile, loop) == inf]),
            windows=tuple([(loop, int(bound_of(profile, loop))) for loop in self._windows]),
            chunked=None if self._chunked is None else (self._chunked, length_of(profile, self._chunked)),
            others=count_of(profile, self._others),
            operands=(*self._staged.values(), *direct),
            instructions=profile.work,
            operations=(operations(profile), operations(root) if root is not profile else 0),
            words=sum(max(variable.dtype.bytes // 4, 1) for variable in state),
            result_bytes=root.stage.buffers[0].dtype.bytes,
            target=target,
        )

    def _operand(self, stage: Profile, footprint: Footprint) -> Operand:
        axes = stage.stage.axes
        along = contiguous_loop(self._graph, stage, heaviest(stage))
        fill = 2 if isinstance(stage.stage.values[0], Load) else 16 + stage.work
        return Operand(footprint, True, fill, axes.index(along) if along in axes else len(axes) - 1)

    def write(self) -> None:
        draft, work, name = self._draft, self._work, self._leader.name
        points = draft.choose(name, "tile", [dict(tile) for tile in tile_model.thread_tiles(work)], 1.0)
        boxes = tile_model.tilings(work, tuple(points.items()))
        options = [dict(box.threads) for box in boxes]
        tiling = boxes[options.index(draft.choose(name, "threads", options, 1.0))]
        lengths = [option.chunk for option in tile_model.chunks(work, tiling)]
        tiling = replace(tiling, chunk=draft.choose(name, "chunk", lengths, 0.7))
        warp = draft.choose(name, "warp", banks.warps(work, tiling), 0.4)
        root = Loops(draft, self._root.stage.name)
        block, thread, inner = self._write_tiles(root, tiling, warp)
        site = root.name, block
        if self._leader.profile is not self._root:
            self._unroll_tile(root, inner, tiling)
            loops, inner = Loops(draft, name), {axis: axis.label for axis in inner}
            loops.step(f"compute_at({root.name}, {thread})")
            loops.arrange([*[axis.label for axis in self._leader.rows.values() if axis not in inner], *inner.values()])
        else:
            loops = root
        if self._chunked is not None:
            site = name, self._write_reduction(loops, self._chunked, inner, tiling)
        self._unroll_tile(loops, inner, tiling)
        stages = self._choose_stages(tiling)
        for stage, operand in self._staged.items():
            layout = draft.choose(stage.stage.name, "layout", banks.layouts(work, tiling, warp, operand), 0.3)
            self._write_staged(stage, operand, site, tiling, layout, stages)

    def _write_tiles(self, loops: Loops, tiling: Tiling, warp: banks.Warp) -> tuple[str, str, dict[Var, str]]:
        """The loops over blocks and over threads, and the loop for each of the leader's axes in a thread's tile."""
        points, threads, last = dict(tiling.points), dict(tiling.threads), tiling.threads[-1][0]
        blocks, virtual, spread, inner = list[str](), list[str](), dict[Var, list[str]](), dict[Var, str]()
        points[last] //= warp.virtual
        for axis, own in self._leader.rows.items():
            label, each, count = axis.label, points.get(own, 1), threads.get(own, 1)
            if each > 1:
                rest, inner[own] = loops.split(label, each, f"{label}_tile", f"{label}_in")
            else:
                rest = label
            if count > 1:
                rest, within = loops.split(
                    rest,
                    count,
                    f"{label}_{'block' if warp.virtual == 1 or own is not last else 'row'}",
                    f"{label}_thread",
                )
                spread[own] = [within]
                if own is last and 1 < warp.across < count:
                    spread[own] = list(loops.split(within, warp.across, f"{label}_warp", f"{label}_lane"))
                if own is last and warp.virtual > 1:
                    rest, piece = loops.split(rest, warp.virtual, f"{label}_block", f"{label}_piece")
                    virtual.append(piece)
            blocks.append(rest)
        order = [spread[axis].pop(0) for axis, count in banks.thread_order(tiling, warp) if count > 1]
        if not order:
            blocks[-1], only = loops.split(blocks[-1], 1, "tile", "thread")
            order = [only]
        inner = {axis: inner[axis] for axis in points if axis in inner}
        loops.arrange([*blocks, *virtual, *order, *inner.values()])
        block, thread = loops.fuse(blocks, "block"), loops.fuse(order, "thread")
        loops.bind(block, "blockIdx.x")
        for piece in virtual:
            loops.bind(piece, "vthread")
        loops.bind(thread, "threadIdx.x")
        return block, thread, inner

    def _write_reduction(self, loops: Loops, chunked: Var, inner: dict[Var, str], tiling: Tiling) -> str:
        """Gives the loop in whose steps the operands are staged."""
        label, work = chunked.label, self._work
        step, term = loops.split(label, tiling.chunk, f"{label}_chunk", f"{label}_in")
        inside = [(term, tiling.chunk), *[(loop.label, length) for loop, length in work.windows]]
        outside = [*[loop.label for loop in self._others], step]
        loops.arrange([*outside, *[loop for loop, _ in inside], *inner.values()])
        size = work.operations[0] * tiling.point_count
        terms = prod(length for _, length in inside)
        most = max(min(device.MOST_UNROLLED * 4 // (3 * size), terms), 1)
        most = self._draft.choose(loops.name, "unroll", [most, max(most // 2, 1), max(most // 4, 1)], 0.3)
        for loop, length in reversed(inside):
            loops.unroll(loop, length, most, max(n for n in (1, 2, 4, 8) if n <= max(most, 1) and length % n == 0))
            most //= length
        return loops.fuse(outside, "step")

    def _unroll_tile(self, loops: Loops, inner: dict[Var, str], tiling: Tiling) -> None:
        last, width = tiling.points[-1]
        vector = max(n for n in (1, 2, 4) if width % n == 0 and n * self._work.words <= 4)
        for axis, loop in inner.items():
            loops.step(f"vectorize({loop}, {vector})" if axis is last and vector > 1 else f"unroll({loop})")

    def _choose_stages(self, tiling: Tiling) -> int:
        """Copies of each operand. More hide more of memory's latency, until they crowd other blocks out."""
        work, isa = self._work, self._target.isa
        depths = [3, 2, 4] if isa.capability >= _FIRST_WITH_ASYNCHRONOUS_COPIES else [2]
        depths = [n for n in depths if n <= tiling.steps(work) and self._staged and tile_model.fits(work, tiling, n)]
        options = sorted([*depths, 1], key=lambda n: n > 1 and not tile_model.leaves_room(work, tiling, n))
        return self._draft.choose(self._leader.name, "pipeline", options, 0.7)

    def _write_staged(
        self, stage: Profile, operand: Operand, site: tuple[str, str], tiling: Tiling, layout: banks.Layout, stages: int
    ) -> None:
        loops, labels = Loops(self._draft, stage.stage.name), [axis.label for axis in stage.stage.axes]
        box, stored = operand.footprint.box(tiling.of_block(self._work)), banks.moved_last(len(labels), layout.last)
        loops.step(f"compute_at({site[0]}, {site[1]})")
        if layout.pad or layout.last != len(labels) - 1:
            loops.step(f"layout({', '.join([labels[n] for n in stored])}{f', pad={layout.pad}' if layout.pad else ''})")
        if layout.swizzle:
            loops.step(f"swizzle(rows={layout.swizzle})")
        if layout.last != operand.source and self._repack(stage, stored):
            operand = replace(operand, source=layout.last)
        vector = operand.fill_vector(box) if operations(stage) < 64 else 1
        order = [labels[n] for n in banks.moved_last(len(labels), operand.source)]
        loops.cooperate(order, prod(box), tiling.thread_count, vector)
        if stages > 1:
            # What must pass through registers is fetched one step ahead, however many copies there are.
            loops.step(f"pipeline({stages if layout.last == operand.source else 2})")

    def _repack(self, stage: Profile, stored: list[int]) -> bool:
        """Lays a constant out once as shared memory will hold it, so that it can be copied in whole vectors."""
        draft, name, value = self._draft, stage.stage.name, stage.stage.values[0]
        is_copy = isinstance(value, Load) and value.children == stage.stage.axes
        if not (isinstance(value, Load) and is_copy and value.buffer in draft.pipeline.constants):
            return False
        if not draft.choose(name, "repack", [True, False], 0.3):
            return False
        packed = draft.new_stage(f"{value.buffer.name}_packed", name, "packed")
        draft.apply(f'{packed} = {value.buffer.name}.cache_read("global", readers=[{name}])')
        loops, labels = Loops(draft, packed), [draft.stage(packed).axes[n].label for n in stored]
        loops.step("precompute()")
        loops.step(f"layout({', '.join(labels)})")
        loops.arrange(labels)
        block, thread = loops.split(loops.fuse(labels, "element"), 256, "block", "thread")
        loops.bind(block, "blockIdx.x")
        loops.bind(thread, "threadIdx.x")
        return True
