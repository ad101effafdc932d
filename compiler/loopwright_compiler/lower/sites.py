"""Where each stage is computed, stored and allocated, checked once the whole schedule is known."""

from collections import defaultdict
from typing import Final

from loopwright_compiler.ir.expr import FAULT_FLAG, Buffer
from loopwright_compiler.ir.stmt import Scope
from loopwright_compiler.schedule.state import Mark, Plan, Schedule, Site, refusal

ROOT: Final = Site()


def describe(site: Site) -> str:
    return "the root" if site.loop is None else f"{site.stage}'s loop {site.loop.label}"


class Sites:
    """The stages that a result needs, and the tree that their places form."""

    def __init__(self, schedule: Schedule) -> None:
        self.plans = _needed(schedule)
        self.readers: dict[str, list[Plan]] = {name: [] for name in self.plans}
        makers = {buffer: plan.name for plan in self.plans.values() for buffer in plan.stage.buffers}
        for plan in self.plans.values():
            sources = plan.stage.reads.difference(plan.stage.buffers)
            for name in dict.fromkeys([makers[buffer] for buffer in sources if buffer in makers]):
                self.readers[name].append(plan)
        self.around: dict[str, tuple[Site, ...]] = {}
        """The loops around each stage's computation, outermost first."""
        self.storage: dict[str, tuple[Site, ...]] = {}
        """Those of them that are around its storage too."""
        for plan in reversed(self.plans.values()):
            self._place(plan)
        self.computed: dict[Site, list[Plan]] = defaultdict(list)
        self.stored: dict[Site, list[Plan]] = defaultdict(list)
        self.allocated: dict[Site, list[Plan]] = defaultdict(list)
        for plan in self.plans.values():
            self.computed[plan.compute].append(plan)
            self.stored[plan.store or plan.compute].append(plan)
            self.allocated[self._allocation(plan)].append(plan)
        self._check_precomputed(schedule, makers)

    def mark(self, site: Site) -> Mark | None:
        return self.plans[site.stage].marks.get(site.loop) if site.stage and site.loop is not None else None

    def is_used(self, site: Site) -> bool:
        return any(placed.get(site) for placed in (self.computed, self.stored, self.allocated))

    def root_of(self, plan: Plan) -> Plan:
        around = self.around[plan.name]
        return self.plans[around[0].stage] if around and around[0].stage else plan

    def members(self, root: Plan) -> list[Plan]:
        """A stage at the root, and all that are computed in its loops."""
        inner = [plan for loop in root.loops for plan in self.computed.get(Site(root.name, loop), ())]
        return [*[member for plan in inner for member in self.members(plan)], root]

    def _path(self, site: Site) -> tuple[Site, ...] | None:
        if site.stage is None or site.loop is None:
            return ()
        if site.stage not in self.around:
            return None
        loops = self.plans[site.stage].loops
        return (*self.around[site.stage], *[Site(site.stage, loop) for loop in loops[: loops.index(site.loop) + 1]])

    def _place(self, plan: Plan) -> None:
        site = plan.compute
        for outer in self._path(site) or ():
            if (mark := self.mark(outer)) and mark.step in ("tensorize", "distribute"):
                whole = "one instruction" if mark.step == "tensorize" else "a team's tile"
                raise refusal(f"{describe(outer)} is part of {whole}; compute {plan.name} further out", site.at)
        for reader in self.readers[plan.name] if site != ROOT else ():
            if reader.name != site.stage and site not in self.around[reader.name]:
                raise refusal(
                    f"{plan.name} is computed in {describe(site)}, but its reader {reader.name} is computed outside"
                    f" that loop; compute {reader.name} inside it too, or {plan.name} further out",
                    site.at,
                )
            if reader.name == site.stage and not plan.is_carried:
                self._check_inside_reduction(plan, reader)
        around = self.around[plan.name] = self._path(site) or ()
        self.storage[plan.name] = self._outside(plan, plan.store, around, "stored", "computed")

    def _check_inside_reduction(self, plan: Plan, host: Plan) -> None:
        reduction, site = host.stage.reduction, plan.compute
        assert site.loop is not None
        if reduction is None or host.reducing.isdisjoint(host.loops[: host.loops.index(site.loop) + 1]):
            return
        if any(not expr.buffers.isdisjoint(plan.stage.buffers) for expr in (*reduction.extents, *host.stage.values)):
            raise refusal(
                f"{host.name} reads {plan.name} in a loop bound or in `init`, outside the steps of its reduction;"
                f" compute {plan.name} at a loop outside {host.reduction_loops[0].label}",
                site.at,
            )

    def _outside(
        self, plan: Plan, site: Site | None, inner: tuple[Site, ...], verb: str, other: str
    ) -> tuple[Site, ...]:
        if site is None:
            return inner
        path = self._path(site)
        if path is None or inner[: len(path)] != path:
            place = describe(inner[-1] if inner else ROOT)
            raise refusal(
                f"{plan.name} is {other} at {place}, so it cannot be {verb} in {describe(site)}; choose that"
                " place, or a loop around it",
                site.at,
            )
        return path

    def _allocation(self, plan: Plan) -> Site:
        storage = self.storage[plan.name]
        depth = len(self._outside(plan, plan.hoist, storage, "allocated", "stored"))
        # An allocation is never shared between threads, so it stops inside their loop.
        for level, site in enumerate(storage, 1):
            if (mark := self.mark(site)) and mark.is_concurrent:
                depth = max(depth, level)
        if plan.copies > 1:
            depth = min(depth, max(len(storage) - 1, 0))  # The copies last from step to step.
        return storage[depth - 1] if depth else ROOT

    def check_races(self, plan: Plan, scope: Scope) -> None:
        for site in self.around[plan.name][len(self.storage[plan.name]) :]:
            mark = self.mark(site)
            if mark and mark.is_concurrent and not (scope == "shared" and mark.is_threaded):
                assert plan.store is not None
                raise refusal(
                    f"{plan.name} is stored outside {describe(site)}, whose steps run in parallel and would all write"
                    f" that one buffer; store it at that loop or inside, or move its allocation with hoist_storage",
                    plan.store.at,
                )

    def _check_precomputed(self, schedule: Schedule, makers: dict[Buffer, str]) -> None:
        pipeline = schedule.pipeline
        for plan in self.plans.values():
            at = self.root_of(plan).precomputed_at
            if at is None:
                if plan.precomputed_at:
                    cause = f"{plan.name} is precomputed whole, so it cannot be in {describe(plan.compute)}"
                    raise refusal(f"{cause}; remove one of the two steps", plan.compute.at)
                continue
            for buffer in sorted(plan.stage.reads - pipeline.constants, key=lambda buffer: buffer.id):
                if buffer is FAULT_FLAG:
                    raise refusal(f"{plan.name} has an index that each call must check; remove this step", at)
                if buffer not in makers:
                    raise refusal(f"{plan.name} reads {buffer.name}, which is not constant; declare it constant", at)
                if not self.root_of(self.plans[makers[buffer]]).precomputed_at:
                    cause = f"{plan.name} reads {buffer.name}, which is computed at each call"
                    raise refusal(f"{cause}; precompute or inline that too", at)
            for scalar in pipeline.scalars:
                if plan.stage.uses(scalar):
                    raise refusal(f"{plan.name} uses {scalar.label}, which each call may change; remove this step", at)


def _needed(schedule: Schedule) -> dict[str, Plan]:
    read: set[Buffer] = set()
    needed: list[Plan] = []
    for plan in reversed(list(schedule.plans.values())):
        if plan.stage.results or not read.isdisjoint(plan.stage.buffers):
            needed.append(plan)
            read |= plan.stage.reads
    return {plan.name: plan for plan in reversed(needed)}
