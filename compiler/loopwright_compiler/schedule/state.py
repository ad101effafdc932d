"""A schedule: for each stage, its loops and where it is computed and stored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Final, Literal, TypeAlias

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Expr, Load, Var
from loopwright_compiler.ir.matrix import Instruction
from loopwright_compiler.ir.stmt import THREAD_INDICES, Scope
from loopwright_compiler.language.tree import Position
from loopwright_compiler.pipeline.stage import Pipeline, Stage
from loopwright_runtime.dtypes import DType
from loopwright_runtime.errors import ScheduleError

_FIRST_LINE: Final = Position(1, 1)


@dataclass(frozen=True, slots=True)
class Split:
    """`whole = outer * extent(inner) + inner`. `factor` is the extent of `inner` or, with `nparts`, of `outer`."""

    whole: Var
    outer: Var
    inner: Var
    factor: int
    nparts: bool
    at: Position

    @property
    def sources(self) -> tuple[Var, ...]:
        return (self.whole,)

    @property
    def products(self) -> tuple[Var, ...]:
        return (self.outer, self.inner)


@dataclass(frozen=True, slots=True)
class Fuse:
    """`fused` counts through `parts`, the last fastest. With no parts it has one step."""

    parts: tuple[Var, ...]
    fused: Var
    at: Position

    @property
    def sources(self) -> tuple[Var, ...]:
        return self.parts

    @property
    def products(self) -> tuple[Var, ...]:
        return (self.fused,)


Relation: TypeAlias = Split | Fuse
Marking: TypeAlias = Literal["parallel", "vectorize", "unroll", "bind", "cooperate", "tensorize", "distribute"]
Fill: TypeAlias = Literal["threads", "bulk", "producer"]
Role: TypeAlias = Literal["rows", "columns", "terms"]


@dataclass(frozen=True, slots=True)
class Mark:
    """How a loop runs. `lanes` belongs to `vectorize`, where None means the target's, and to `cooperate`.

    `index` is the hardware index of `bind`, and None for a virtual thread. `role` is the loop's part in a tile that is
    dealt out to a team of threads, for the tensor cores' `instruction` or in the same way.
    """

    step: Marking
    at: Position
    lanes: int | None = None
    index: Var | None = None
    role: Role | None = None
    instruction: Instruction | None = None

    @property
    def thread_indices(self) -> tuple[Var, ...]:
        """Those that tell this loop's steps apart."""
        if self.step == "cooperate":
            return THREAD_INDICES
        if self.role in ("rows", "columns"):
            return THREAD_INDICES[:1]
        return (self.index,) if self.index is not None and self.index in THREAD_INDICES else ()

    @property
    def is_virtual(self) -> bool:
        return self.step == "bind" and self.index is None

    @property
    def is_threaded(self) -> bool:
        """Whether its steps are a block's threads, real or virtual, which all see one copy of a shared stage."""
        return bool(self.thread_indices) or self.is_virtual

    @property
    def is_concurrent(self) -> bool:
        return self.step in ("parallel", "cooperate", "bind") or bool(self.thread_indices)


@dataclass(frozen=True, slots=True)
class Site:
    """The start of the body of a stage's loop or, with neither, the root."""

    stage: str | None = None
    loop: Var | None = None
    at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Layout:
    """A stage is stored in the order of `loops`, which `relations` derive from its axes."""

    loops: tuple[Var, ...]
    relations: tuple[Relation, ...]
    pad: int = 0


@dataclass(frozen=True, slots=True)
class Setting:
    """The number that a step gives a stage."""

    count: int
    at: Position


@dataclass(frozen=True, slots=True)
class Ahead(Setting):
    """A pipeline of `count` copies, and what fills them."""

    fill: Fill


@dataclass(frozen=True, slots=True)
class Lookahead:
    """A stage prefetches what it will read of `buffers` when `variable` is `distance` further on."""

    buffers: tuple[Buffer, ...]
    variable: Var
    distance: int
    at: Position


@dataclass(frozen=True, slots=True, eq=False)
class Merge:
    """An online softmax. Each step of the host's `loop` takes a block of `length` steps of its reduction's `variable`.

    The maximum, and then the other sums, are `carried` from block to block. `rows` are where each sum reads the
    maximum. The `unbounded` sums have a factor that may be huge or infinite.
    """

    host: str
    loop: Var
    length: int
    variable: Var
    carried: Mapping[str, Stage]
    rows: Mapping[str, tuple[Expr, ...]]
    unbounded: frozenset[str]
    at: Position

    @property
    def top(self) -> str:
        return next(iter(self.carried))

    def scale(self, name: str, dtype: DType) -> Expr:
        """What this sum's earlier terms must be multiplied by, in the present block."""
        return build.cast(Load(self.carried[self.top].buffers[-1], self.rows[name]), dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """One stage and all that the schedule says of it.

    `loops` are the present ones, outermost first. `reducing` holds every variable that comes from the reduction.
    `names` may still hold loops that a later step replaced. `store` and `hoist` default to the site before them.
    """

    stage: Stage
    loops: tuple[Var, ...]
    reducing: frozenset[Var]
    names: Mapping[str, Var]
    relations: tuple[Relation, ...] = ()
    marks: Mapping[Var, Mark] = field(default_factory=dict)
    reordered_at: Position | None = None
    compute: Site = Site()
    store: Site | None = None
    hoist: Site | None = None
    scope: Scope | None = None
    scope_at: Position | None = None
    layout: Layout | None = None
    precomputed_at: Position | None = None
    pipeline: Ahead | None = None
    swizzle: Setting | None = None
    lookaheads: tuple[Lookahead, ...] = ()

    @staticmethod
    def plain(stage: Stage) -> Plan:
        loops = (*stage.axes, *stage.reduction_variables)
        return Plan(stage, loops, frozenset(stage.reduction_variables), {loop.label: loop for loop in loops})

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def copies(self) -> int:
        return self.pipeline.count if self.pipeline else 1

    @property
    def is_carried(self) -> bool:
        """Whether it updates its own last values."""
        return not self.stage.reads.isdisjoint(self.stage.buffers)

    @property
    def fill(self) -> Fill:
        return self.pipeline.fill if self.pipeline else "threads"

    @property
    def spatial_loops(self) -> tuple[Var, ...]:
        return tuple([loop for loop in self.loops if loop not in self.reducing])

    @property
    def reduction_loops(self) -> tuple[Var, ...]:
        return tuple([loop for loop in self.loops if loop in self.reducing])

    @property
    def roles(self) -> dict[Role, Var]:
        return {mark.role: loop for loop, mark in self.marks.items() if mark.role}

    @property
    def instruction(self) -> Instruction | None:
        return next((mark.instruction for mark in self.marks.values() if mark.instruction), None)

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple([site for site in (self.compute, self.store, self.hoist) if site is not None])


@dataclass(frozen=True, slots=True, eq=False)
class Schedule:
    """`plans` is in an order in which stages come after those they read. `at` is the step being applied."""

    pipeline: Pipeline
    plans: Mapping[str, Plan]
    next_id: int
    inlined: Mapping[str, Position] = field(default_factory=dict)
    at: Position = _FIRST_LINE
    merges: tuple[Merge, ...] = ()

    @staticmethod
    def plain(pipeline: Pipeline) -> Schedule:
        # A job compiles thousands of schedules. What the facts learn from one should go when it does.
        own = replace(pipeline, facts=pipeline.facts.copy())
        return Schedule(own, {stage.name: Plan.plain(stage) for stage in pipeline.stages}, pipeline.next_id)

    def with_plan(self, plan: Plan) -> Schedule:
        return replace(self, plans={**self.plans, plan.name: plan})

    def with_plans(self, plans: Iterable[Plan]) -> Schedule:
        return replace(self, plans={plan.name: plan for plan in plans})

    def with_variables(self, labels: Iterable[str]) -> tuple[Schedule, tuple[Var, ...]]:
        variables = tuple([Var(self.next_id + n, label) for n, label in enumerate(labels)])
        return replace(self, next_id=self.next_id + len(variables)), variables

    def readers(self, plan: Plan) -> list[Plan]:
        return [other for other in self.plans.values() if not other.stage.reads.isdisjoint(plan.stage.buffers)]

    def with_sites_moved(self, moves: Mapping[Site, Site]) -> Schedule:
        def moved(site: Site) -> Site:
            return replace(moves[site], at=site.at) if site in moves else site

        return self.with_plans(
            replace(
                plan,
                compute=moved(plan.compute),
                store=plan.store and moved(plan.store),
                hoist=plan.hoist and moved(plan.hoist),
            )
            if any(site in moves for site in plan.sites)
            else plan
            for plan in self.plans.values()
        )


def refusal(cause: str, at: Position | None = None) -> ScheduleError:
    """Without a position, the step that is being applied lends its own."""
    return ScheduleError(cause, at.line, at.column) if at else ScheduleError(cause)


def listed(loops: Iterable[Var]) -> str:
    return ", ".join([loop.label for loop in loops]) or "none"
