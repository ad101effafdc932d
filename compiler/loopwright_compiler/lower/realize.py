"""Builds the whole nest: at each site, the regions of the stages placed there, their storage and their loops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, ONE, Buffer, Const, Expr, Var
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    NOTHING,
    THREAD_INDICES,
    Allocate,
    Launch,
    Produce,
    Stmt,
    block,
    map_children,
    when,
)
from loopwright_compiler.lower.carrying import Carrying
from loopwright_compiler.lower.compute import Computation
from loopwright_compiler.lower.cores.fragments import Fragment, own_elements
from loopwright_compiler.lower.cores.products import Multiplying
from loopwright_compiler.lower.cores.teams import MEMBER
from loopwright_compiler.lower.gpu.boxes import tile_of
from loopwright_compiler.lower.gpu.interleave import interleave
from loopwright_compiler.lower.gpu.limits import require_block_within_limits, require_memory_within_limits
from loopwright_compiler.lower.gpu.overrun import overrun_fragments, overrun_tiles
from loopwright_compiler.lower.gpu.pipelining import Pipelining
from loopwright_compiler.lower.gpu.rings import Rings
from loopwright_compiler.lower.gpu.threads import Threads
from loopwright_compiler.lower.loops import StageLoops
from loopwright_compiler.lower.nest import Nest
from loopwright_compiler.lower.place import Place
from loopwright_compiler.lower.prefetch import prefetches
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.lower.reduce import Reducing
from loopwright_compiler.lower.regions import Regions
from loopwright_compiler.lower.rescaling import rescaling
from loopwright_compiler.lower.sites import ROOT, Sites
from loopwright_compiler.lower.storage import View, locate_accesses
from loopwright_compiler.lower.tidy import facts_inside
from loopwright_compiler.lower.window import slide
from loopwright_compiler.pipeline.stage import FIRST_LOOP_ID, Numbering, Tensor
from loopwright_compiler.schedule.state import Mark, Plan, Schedule, Site, refusal


class Realizer:
    """`prepare` computes the `prepared` tensors, and `run` the results."""

    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self._machine, self._pipeline = machine, schedule.pipeline
        self._numbering = Numbering(FIRST_LOOP_ID)
        carrying = self._carrying = Carrying(schedule, self._numbering)
        sites = self._sites = Sites(carrying.schedule)
        carrying.check(sites)
        self._threads = Threads(sites, machine)
        self._regions = Regions(sites, self._threads, carrying)
        self._results = frozenset([tensor.buffer for tensor in schedule.pipeline.results])
        self._kept = self._results.union(*[plan.stage.reads for plan in sites.plans.values()])
        self._views: dict[Buffer, View] = {}
        self._fragments: dict[Buffer, Fragment] = {}
        self._storage_depths: dict[str, int] = {}
        self._extents: dict[Var, Expr] = {}
        """The extent of each hardware index, in the launch that is being built."""
        self._team: int | None = None
        self._virtual: set[Var] = set()
        self._spare: set[Var] = set()
        self._pipelined: dict[Var, list[Plan]] = {}
        facts = schedule.pipeline.facts
        root = Place(facts, facts, {name: plan.stage.domain for name, plan in sites.plans.items()})
        self._store(sites.stored[ROOT], root)
        roots = sites.computed[ROOT]
        early = [plan for plan in roots if plan.precomputed_at]
        prepare, run = [
            self._at_root([p for p in roots if bool(p.precomputed_at) == is_early], root) for is_early in (True, False)
        ]
        self.prepared = tuple([Tensor(b, self._views[b].shape) for plan in early for b in self._storage_of(plan)])
        located = [locate_accesses(body, self._views) for body in (prepare, run)]
        self.prepare, self.run = [carrying.swept(self._finished(body)) for body in located]

    def _finished(self, statement: Stmt) -> Stmt:
        """Applies to each launch what needs its accesses to be located."""
        if not isinstance(statement, Launch):
            return map_children(statement, self._finished) if self._threads.launches else statement
        shared = {name for name, plan in self._sites.plans.items() if self._threads.is_shared(plan)}
        facts = facts_inside(statement, self._pipeline.facts)
        body = own_elements(interleave(statement.body, self._virtual, shared), self._fragments, facts)
        launch = replace(statement, body=overrun_fragments(body, self._fragments.keys(), facts))
        require_memory_within_limits(launch, self._sites.plans.values(), self._machine)
        stored = {b: self._views[b].shape for plan in self._sites.stored[ROOT] for b in self._storage_of(plan)}
        rings = Rings(self._sites.plans.values(), self._pipeline, stored, self._numbering)
        pipelining = Pipelining(self._pipelined, self._numbering, self._machine.has_asynchronous_copies, rings)
        return overrun_tiles(pipelining.apply(launch), self._spare, self._pipeline.facts)

    def _at_root(self, roots: list[Plan], place: Place) -> Stmt:
        body: Stmt = NOTHING
        for plan, statement in reversed([(plan, self._launch(plan, place)) for plan in roots]):
            body = self._allocate([] if plan.precomputed_at else [plan], block([statement, body]))
        return body

    def _launch(self, plan: Plan, place: Place) -> Stmt:
        hoisted = [member for member in self._sites.members(plan)[:-1] if member in self._sites.allocated[ROOT]]
        if plan.name not in self._threads.launches:
            return self._allocate(hoisted, self._produce(plan, place))
        # Loops ask for the extents of their indices as they are built, and need to know the outcome.
        self._extents = dict.fromkeys((*BLOCK_INDICES, *THREAD_INDICES), ONE)
        self._team = self._threads.team(plan)
        self._extents[MEMBER] = Const(self._team or 1)
        while True:
            before, body = dict(self._extents), self._allocate(hoisted, self._produce(plan, place))
            if before == self._extents:
                grid, threads = [tuple([before[index] for index in kind]) for kind in (BLOCK_INDICES, THREAD_INDICES)]
                return Launch(grid, threads, body)

    def hardware_index(self, mark: Mark, extent: Expr) -> tuple[Expr, Expr]:
        if mark.index is not None:
            self._extents[mark.index] = simplify(build.maximum(self._extents[mark.index], extent), self._pipeline.facts)
        x, y, z = [self._extents[index] for index in THREAD_INDICES]
        if self._team and x is not Const(self._team):
            cause = f"threadIdx.x counts the {self._team} threads of a team, and this loop may have more steps"
            raise refusal(f"{cause}; split it, or bind it to threadIdx.y", mark.at)
        threads = x * y * z
        require_block_within_limits(x, y, z, mark.at)
        if mark.index is not None:
            return mark.index, self._extents[mark.index]
        if not isinstance(threads, Const):
            cause = f"cooperate needs a constant number of threads, and the block has {threads}"
            raise refusal(f"{cause}; split the loops that are bound to threads, and bind the inner ones", mark.at)
        return THREAD_INDICES[0] + x * (THREAD_INDICES[1] + y * THREAD_INDICES[2]), threads

    def attach(self, loops: StageLoops, level: int, place: Place, rest: Callable[[Place], Stmt]) -> Stmt:
        loop = loops.loops[level].site
        if loop is None:
            return rest(place)
        site = Site(loops.plan.name, loop)
        computed, stored = self._sites.computed.get(site, []), self._sites.stored.get(site, [])
        if computed or stored:
            regions = self._regions.in_step([*computed, *stored], loops, level, place)
            place = replace(place, regions={**place.regions, **regions})
            self._store(stored, place)
        if ahead := [plan for plan in computed if plan.copies > 1]:
            self._pipelined[loops.loops[level].variable] = ahead
        body = block([*[self._produce(plan, place) for plan in computed], rest(place)])
        return self._allocate(self._sites.allocated.get(site, []), body)

    def _storage_of(self, plan: Plan) -> list[Buffer]:
        return [buffer for buffer in plan.stage.buffers if buffer in self._kept and buffer not in self._results]

    def _store(self, plans: list[Plan], place: Place) -> None:
        for plan in plans:
            self._storage_depths[plan.name] = len(place.loops)
            buffers, layout = self._storage_of(plan), plan.layout
            if self._threads.is_fragment(plan) and (team := self._threads.team(plan)):
                self._fragments.update(dict.fromkeys(buffers, fragment := Fragment.of(plan, team)))
                layout = fragment.layout
            if buffers:
                self._views.update(dict.fromkeys(buffers, View.of(plan, place.regions[plan.name], place, layout)))

    def _allocate(self, plans: list[Plan], body: Stmt) -> Stmt:
        for plan in reversed(plans):
            for buffer in reversed(self._storage_of(plan)):
                # There is no view if the loops in between turned out to be empty.
                if buffer in self._views:
                    lanes = len(self._fragments[buffer].lanes) if buffer in self._fragments else 0
                    body = Allocate(buffer, self._views[buffer].shape[lanes:], self._threads.scopes[plan.name], body)
        return body

    def _produce(self, plan: Plan, place: Place) -> Stmt:
        region, is_needed = place.regions[plan.name], plan.stage.live
        if self._threads.is_shared(plan):
            place = replace(place, threads={}, idle=())
        if not place.idle and not plan.is_carried:
            window = slide(region, place.loops[self._storage_depths[plan.name] :], place.facts)
            if window.foldable is not None:
                view = self._views[self._storage_of(plan)[0]]
                view.fold_axis(window.foldable, place.facts.upper(region[window.foldable].extent))
            region, is_needed = window.region, is_needed & window.is_needed
        if plan.name not in self._threads.collective:
            is_needed, place = build.in_turn([is_needed, *place.idle]), replace(place, idle=())
        is_needed = simplify(is_needed, place.facts)
        if is_needed is FALSE:
            return NOTHING
        if plan.fill != "threads":
            tile = tile_of(plan, self._views[self._storage_of(plan)[0]], self._numbering, self._machine)
            return when(is_needed, Produce(plan.name, tile))
        place = replace(place, facts=place.facts.assume(is_needed))
        in_launch = self._threads.is_in_launch(plan)
        threads = build.product([self._extents[index] for index in THREAD_INDICES]) if in_launch else None
        loops = StageLoops(
            self._carrying.in_block(plan, place),
            region,
            place,
            self._numbering,
            vector_bytes=self._machine.vector_bytes,
            block_threads=threads.value if isinstance(threads, Const) else 1 if in_launch else None,
            team=self._threads.team(plan),
        )
        self._virtual.update([loop.variable for loop in loops.loops if loop.mark and loop.mark.is_virtual])
        levels = {Site(plan.name, loop.site): n for n, loop in enumerate(loops.loops, 1)}
        meeting = max([n for site, n in levels.items() if site in self._threads.meeting_places], default=0)
        hosting = max([n for site, n in levels.items() if self._sites.is_used(site)], default=0)
        writers = THREAD_INDICES if in_launch and self._threads.scopes[plan.name] != "local" else ()
        ahead = prefetches(loops, self._pipeline, on_gpu=in_launch or not self._machine.has_cpu)
        computation = Computation(
            loops, Nest(loops, self), self._numbering, self._kept, meeting, hosting, writers, ahead
        )
        if loops.plan.stage.reduction is None:
            return when(is_needed, Produce(plan.name, computation.pointwise(place)))
        parts = computation, loops.plan.stage.reduction, place
        if plan.name in self._carrying.merges:
            reducing = rescaling(*parts, self._carrying, [*self._virtual])
        else:
            reducing = Multiplying(*parts, plan.instruction) if plan.instruction else Reducing(*parts)
        self._spare.update(reducing.spare_loops if in_launch else ())
        return when(is_needed, Produce(plan.name, reducing.statement(place)))
