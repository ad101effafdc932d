"""Orders bulk copies and their readers, with barriers in shared memory.

Each slot of a stage has a barrier that ends a phase when the slot is *full*. With a producer it has another, for when
all warps have read it, and it is *empty*.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from loopwright_compiler.ir.bulk import BulkLoad, Release
from loopwright_compiler.ir.expr import Buffer, Expr, Load
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Block,
    Launch,
    Produce,
    Stmt,
    block,
    children,
    free_buffers,
    is_nothing,
    map_children,
    statements,
)
from loopwright_compiler.lower.gpu.boxes import Boxes, Tile
from loopwright_compiler.lower.gpu.producer import Producer
from loopwright_compiler.lower.gpu.productions import only, without
from loopwright_compiler.lower.gpu.signals import Signal, with_signals
from loopwright_compiler.lower.tidy import map_inside
from loopwright_compiler.pipeline.stage import Numbering, Pipeline
from loopwright_compiler.schedule.state import Plan


@dataclass(frozen=True, slots=True)
class _Ring:
    plan: Plan
    full: Signal
    empty: Signal | None


class Rings:
    """Those of one launch. `stored` gives the shapes of the stages in global memory."""

    def __init__(
        self, plans: Iterable[Plan], pipeline: Pipeline, stored: Mapping[Buffer, tuple[Expr, ...]], numbering: Numbering
    ) -> None:
        self._plans = {plan.stage.buffers[0]: plan for plan in plans}
        self._shapes = {tensor.buffer: tensor.shape for tensor in (*pipeline.inputs, *pipeline.results)} | dict(stored)
        self._pipeline, self._numbering = pipeline, numbering
        self._rings: dict[str, _Ring] = {}

    def with_loads(self, launch: Launch) -> Stmt:
        """The launch with bulk loads in place of its tiles. Neither they nor their barriers have a slot yet."""
        has_tiles = any(plan.fill != "threads" for plan in self._plans.values())
        return self._with_loads(launch, self._pipeline.facts) if has_tiles else launch

    def _with_loads(self, statement: Stmt, facts: Facts) -> Stmt:
        if not isinstance(statement, Tile):
            return map_inside(statement, facts, self._with_loads)
        plan = self._plans[statement.buffer]
        copies = Boxes(statement, plan, self._shapes, facts).copies(self._pipeline.sizes)
        if plan.name not in self._rings:
            full = Signal.named(f"{plan.name}.full", plan.copies, self._numbering)
            empty = Signal.named(f"{plan.name}.empty", plan.copies, self._numbering, starts_set=True)
            self._rings[plan.name] = _Ring(plan, full, empty if plan.fill == "producer" else None)
        size = sum(copy.map.box_bytes for copy in copies)
        return BulkLoad(Load(self._rings[plan.name].full.barriers, ()), size, copies)

    def synchronized(self, body: Stmt, plan: Plan, slot: Expr, *, releases: bool) -> Stmt:
        """One step of a pipeline, in which the readers of a stage wait for its slot, and perhaps give it back."""
        if (ring := self._rings.get(plan.name)) is None:
            return body
        release = Release(ring.empty.at(slot), plan.stage.buffers) if ring.empty and releases else NOTHING

        def signalling(statement: Stmt) -> Stmt:
            if isinstance(statement, BulkLoad) and statement.barrier.buffer is ring.full.barriers:
                load = replace(statement, barrier=ring.full.at(slot))
                return block([ring.empty.wait(slot), load]) if ring.empty else load
            return map_children(statement, signalling)

        return signalling(_around_readers(body, plan, ring.full.wait(slot), release))

    def release(self, body: Stmt, plan: Plan, slot: Expr) -> Stmt:
        """What gives a step's slot back, for a pipeline that does so later."""
        ring = self._rings.get(plan.name)
        if ring is None or ring.empty is None:
            return NOTHING
        return _instead(only(body, plan.name), Release(ring.empty.at(slot), plan.stage.buffers))

    def finished(self, launch: Stmt) -> Stmt:
        """Sets the barriers up, and sets the producer apart. Slots last as long as their barriers."""
        rings = list(self._rings.values())
        if not rings or not isinstance(launch, Launch):
            return launch
        slots = {ring.plan.stage.buffers[0] for ring in rings}
        allocations = {s.buffer: s for s in statements(launch) if isinstance(s, Allocate) and s.buffer in slots}
        body = _without_allocations(launch.body, slots)
        arrivals = {ring.full: 1 for ring in rings}
        if apart := [ring.plan for ring in rings if ring.empty]:
            producer = Producer(launch, apart, self._numbering)
            arrivals |= {ring.empty: producer.warps for ring in rings if ring.empty} | producer.signals
            body = producer.split(body)
        body = with_signals(body, arrivals)
        for allocation in reversed(allocations.values()):
            body = replace(allocation, body=body)
        return replace(launch, body=body)


def _around_readers(body: Stmt, plan: Plan, before: Stmt, after: Stmt) -> Stmt:
    """Puts two statements as close around the stage's readers as they can go. They happen whenever its fill does."""
    if is_nothing(only(body, plan.name)):
        return body
    if isinstance(body, Produce):
        return block([body, before, after])
    parts = list(children(body))
    readers = [n for n, part in enumerate(parts) if plan.stage.buffers[0] in free_buffers(without(part, [plan.name]))]
    if not isinstance(body, Block) or not readers or not is_nothing(only(block(parts[readers[0] :]), plan.name)):
        return map_children(body, lambda child: _around_readers(child, plan, before, after))
    first, end, fill = readers[0], readers[-1] + 1, only(body, plan.name)
    return block([*parts[:first], _instead(fill, before), *parts[first:end], _instead(fill, after), *parts[end:]])


def _instead(fill: Stmt, other: Stmt) -> Stmt:
    return other if isinstance(fill, Produce) else map_children(fill, lambda child: _instead(child, other))


def _without_allocations(statement: Stmt, buffers: set[Buffer]) -> Stmt:
    statement = map_children(statement, lambda child: _without_allocations(child, buffers))
    return statement.body if isinstance(statement, Allocate) and statement.buffer in buffers else statement
