"""What a schedule's GPU steps imply: which stages are launches, their memory, and where all threads must meet."""

from loopwright_compiler.ir.stmt import Scope
from loopwright_compiler.language.tree import Position
from loopwright_compiler.lower.cores.teams import team_size
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.lower.sites import Sites, describe
from loopwright_compiler.schedule.state import Mark, Plan, Site, refusal


def _gpu_marks(plan: Plan) -> list[Mark]:
    return [mark for mark in plan.marks.values() if mark.step in ("bind", "cooperate") or mark.role]


class Threads:
    """A stage is `collective` if all the block's threads must run it together, even those with nothing to compute."""

    def __init__(self, sites: Sites, machine: Machine) -> None:
        self._sites = sites
        self.launches: set[str] = set()
        for plan in sites.plans.values():
            if marks := _gpu_marks(plan):
                if not machine.has_gpu:
                    raise refusal(
                        f"{marks[0].step} is for GPUs, and the target is {machine.name}; use parallel and vectorize, or"
                        ' try the schedule with the target "sim"',
                        marks[0].at,
                    )
                self.launches.add(sites.root_of(plan).name)
            for mark in plan.marks.values():
                if mark.step in ("parallel", "tensorize") and not mark.role and not machine.has_cpu:
                    advice = "use bind" if mark.step == "parallel" else "remove this step"
                    raise refusal(f"{mark.step} is for CPUs, and the target is {machine.name}; {advice}", mark.at)
        self.teams = {name: team_size(sites.members(sites.plans[name]), machine) for name in self.launches}
        self.scopes = {name: self._scope(plan) for name, plan in sites.plans.items()}
        self.collective: set[str] = set()
        self.meeting_places: set[Site] = set()
        """The loops that have a collective stage somewhere inside."""
        for plan in sites.plans.values():
            in_launch = self.is_in_launch(plan)
            self._check_arrangement(plan, machine)
            sites.check_races(plan, self.scopes[plan.name] if in_launch else "global")
            if in_launch:
                self._check(plan)
                if self.is_shared(plan) or any(mark.thread_indices for mark in plan.marks.values()):
                    self.meeting_places.update(sites.around[plan.name])
                    self.collective.update([plan.name], [site.stage for site in sites.around[plan.name] if site.stage])

    def is_in_launch(self, plan: Plan) -> bool:
        return self._sites.root_of(plan).name in self.launches

    def team(self, plan: Plan) -> int | None:
        """The size of a team, if the stage's launch has them."""
        return self.teams.get(self._sites.root_of(plan).name)

    def is_fragment(self, plan: Plan) -> bool:
        return self.scopes[plan.name] == "local" and bool(plan.roles)

    def is_shared(self, plan: Plan) -> bool:
        return self.scopes[plan.name] == "shared" and self.is_in_launch(plan)

    def _thread_loops(self, path: tuple[Site, ...]) -> list[tuple[Site, Mark]]:
        return [(site, mark) for site in path if (mark := self._sites.mark(site)) and mark.thread_indices]

    def _scope(self, plan: Plan) -> Scope:
        storage = self._sites.storage[plan.name]
        if not self.is_in_launch(plan):
            if plan.scope in ("shared", "local") and any(map(self.is_in_launch, self._sites.readers[plan.name])):
                raise self._outlives_launch(plan)
            return plan.scope or ("local" if storage else "global")
        if not storage:
            if plan.scope in ("shared", "local"):
                raise self._outlives_launch(plan)
            if self._sites.around[plan.name]:
                assert plan.store is not None
                cause = f"{plan.name} is computed inside a launch, whose blocks would all write one buffer at the root"
                raise refusal(f"{cause}; store it at a loop inside the block loops", plan.store.at)
            return "global"
        if plan.scope == "global":
            cause = f"{plan.name} lives inside a launch, where each block or thread needs its own copy"
            raise refusal(f'{cause}; keep it in "shared" or "local" memory, or compute it at the root', plan.scope_at)
        return plan.scope or ("local" if self._thread_loops(storage) else "shared")

    def _outlives_launch(self, plan: Plan) -> Exception:
        return refusal(
            f"{plan.name} is stored at the root, but {plan.scope} memory lasts only as long as one launch; compute it"
            ' at a loop of its reader, or keep it in "global" memory',
            plan.scope_at,
        )

    def _check(self, plan: Plan) -> None:
        scope, around = self.scopes[plan.name], self._sites.around[plan.name]
        for loop, mark in plan.marks.items():
            if mark.step == "parallel":
                raise refusal(f"parallel is for CPU threads, and {plan.name} runs in a GPU launch; use bind", mark.at)
            if mark.index is not None and not mark.thread_indices and around:
                cause = f"{plan.name} is computed in {describe(plan.compute)}, and only a stage at the root has blocks"
                raise refusal(f"{cause}; bind {loop.label} to a thread index, or use compute_root", mark.at)
            if mark.step == "cooperate" and scope != "shared":
                cause = f"cooperate fills shared memory, and {plan.name} is in {scope} memory"
                raise refusal(f'{cause}; compute it inside the block loops, with store_in("shared")', mark.at)
            if mark.thread_indices and not mark.role and scope == "local":
                self._check_local(plan, mark, loop in plan.reducing)
        is_divided = any(outer and outer.is_threaded for outer in map(self._sites.mark, around))
        for reader in self._sites.readers[plan.name] if scope == "local" and is_divided else ():
            inside = [site.stage for site in self._sites.around[reader.name] if site.stage] + [reader.name]
            hosts = {site.stage for site in around}
            for name in inside:
                if name not in hosts and self.is_shared(self._sites.plans[name]):
                    raise refusal(
                        f"all the block's threads compute {name} together, but it needs {plan.name}, of which each"
                        f' holds only its own part; use {plan.name}.store_in("shared"), or compute it inside {name}',
                        plan.compute.at,
                    )

    def _check_arrangement(self, plan: Plan, machine: Machine) -> None:
        for step, setting in (("pipeline", plan.pipeline), ("swizzle", plan.swizzle)):
            if setting and not machine.has_gpu:
                raise refusal(f"{step} is for GPUs, and the target is {machine.name}; remove this step", setting.at)
            if setting and not self.is_shared(plan):
                where = f"in {self.scopes[plan.name]} memory" if self.is_in_launch(plan) else "in no launch"
                cause = f"{step} arranges a block's shared memory, and {plan.name} is {where}"
                raise refusal(f'{cause}; compute it inside loops bound to blocks, with store_in("shared")', setting.at)
        if plan.swizzle and len(plan.layout.loops if plan.layout else plan.stage.axes) < 2:
            cause = f"swizzle tells rows apart, and {plan.name} is stored as one row"
            raise refusal(f"{cause}; split its loop, and give both parts to layout", plan.swizzle.at)
        if plan.pipeline:
            self._check_pipeline(plan, plan.pipeline.at)

    def _check_pipeline(self, plan: Plan, at: Position) -> None:
        sites, loop = self._sites, describe(plan.compute)
        if (mark := sites.mark(plan.compute)) and mark.is_concurrent:
            cause = f"{plan.name} is computed in {loop}, whose steps all run at once, so none comes ahead of another"
            raise refusal(f"{cause}; compute it at a serial loop, such as the outer one of a reduction", at)
        if sites.storage[plan.name] != sites.around[plan.name]:
            cause = f"each step of {loop} has its own copy of {plan.name}, so its values cannot be stored further out"
            raise refusal(f"{cause}; remove this step, or the one that stores it there", at)
        members = sites.members(plan)
        for source in sites.plans.values():
            is_read = any(reader in members for reader in sites.readers[source.name])
            if is_read and source not in members and plan.compute in sites.around[source.name]:
                raise refusal(
                    f"{plan.name} is filled for later steps of {loop}, but needs {source.name}, which is computed only"
                    f" for the present one; inline {source.name}, or compute it inside {plan.name} or further out",
                    at,
                )

    def _check_local(self, plan: Plan, mark: Mark, reduces: bool) -> None:
        for site, outer in reversed(self._thread_loops(self._sites.around[plan.name])):
            if mark.index is not None and mark.index in outer.thread_indices:
                raise refusal(
                    f"{mark.index.label} already runs {describe(site)}, and nested loops cannot share an index; use"
                    f' another index, or make {plan.name} the work of the whole block with store_in("shared")',
                    mark.at,
                )
        if not reduces:
            cause = f"each thread has its own copy of the local {plan.name}, so threads cannot divide the work"
            raise refusal(f'{cause}; add {plan.name}.store_in("shared")', mark.at)
