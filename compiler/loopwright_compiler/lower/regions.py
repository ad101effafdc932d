"""What the stages placed in a loop must cover for one of its steps."""

from collections.abc import Mapping
from dataclasses import replace

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.lower.carrying import Carrying
from loopwright_compiler.lower.cores.fragments import from_origin
from loopwright_compiler.lower.gpu.threads import Threads
from loopwright_compiler.lower.loops import StageLoops
from loopwright_compiler.lower.operands import is_operand, whole_tiles
from loopwright_compiler.lower.place import Place
from loopwright_compiler.lower.sites import Sites
from loopwright_compiler.pipeline.reads import cover
from loopwright_compiler.schedule.state import Plan


class Regions:
    def __init__(self, sites: Sites, threads: Threads, carrying: Carrying) -> None:
        self._sites, self._threads, self._carrying = sites, threads, carrying

    def in_step(self, wanted: list[Plan], loops: StageLoops, level: int, place: Place) -> dict[str, Box]:
        """The regions of these stages, and of those between them and the host, whose `loops` are fixed up to `level`.

        Each is cut to its region further out. That keeps it inside storage and proofs even where bounds are loose.
        """
        regions: dict[str, Box] = {}
        host = replace(loops.plan, stage=replace(loops.plan.stage, axes=(*loops.plan.stage.axes, *loops.fused)))
        ranges = loops.ranges(level, place.facts)
        fixed = [loop.site for loop in loops.loops[: level + 1] if loop.site is not None]

        def region(plan: Plan) -> Box:
            if plan.name not in regions:
                buffers, limits = frozenset(plan.stage.buffers), place.regions[plan.name]
                readers = [
                    host if reader.name == host.name else self._carrying.in_block(reader, place)
                    for reader in self._sites.readers[plan.name]
                ]
                reads = [
                    read
                    for reader in readers
                    for read in self._carrying.reads(reader.stage, buffers, covered(reader), place.facts)
                ]
                widest = from_origin(limits, place.facts) if self._threads.is_fragment(plan) else limits
                box = cover(reads, widest, place.facts)
                box = place.for_all_threads(box, limits) if self._threads.is_shared(plan) else box
                if is_operand(plan):
                    box = whole_tiles(plan, box, readers[0], fixed if readers[0] is host else (), place)
                regions[plan.name] = box
            return regions[plan.name]

        def covered(reader: Plan) -> Mapping[Var, Interval]:
            return ranges if reader is host else dict(zip(reader.stage.axes, region(reader), strict=True))

        for plan in wanted:
            region(plan)
        return regions
