"""Gives fills to a producer, which goes through the same loops and guards as the block's threads, at its own pace.

A guard that reads what those threads have computed is beyond it. They tell it the outcome, through shared memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bulk import BulkLoad, Release
from loopwright_compiler.ir.expr import TRUE, ZERO, Const, Expr, Load
from loopwright_compiler.ir.stmt import (
    NOTHING,
    THREAD_INDICES,
    Allocate,
    If,
    Launch,
    Let,
    Produce,
    Stmt,
    Store,
    Write,
    block,
    children,
    free_variables,
    map_children,
    statements,
    when,
)
from loopwright_compiler.lower.gpu.productions import pruned
from loopwright_compiler.lower.gpu.signals import Signal
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_compiler.schedule.state import Plan, refusal
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK, WARP
from loopwright_runtime.dtypes import BOOL

_WIDEST_TEAM: Final = 4 * WARP


def with_producer(threads: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """A block of a constant shape, grown by at least a warp after its last thread. Teams along x stay as they are."""
    x, y, z = extents = [extent.value for extent in threads if isinstance(extent, Const)]
    axis = 2 if z > 1 else 1 if y > 1 or x <= _WIDEST_TEAM else 0
    extents[axis] += -(-WARP // prod(extents[:axis]))
    return tuple(map(Const, extents))


class Producer:
    """That of a launch, for the stages of these plans. `signals` are those that it needs for itself."""

    def __init__(self, launch: Launch, plans: Sequence[Plan], numbering: Numbering) -> None:
        self._stages, self._plan = {plan.name for plan in plans}, plans[0]
        self._on_chip = frozenset([part.buffer for part in statements(launch) if isinstance(part, Allocate)])
        self.warps = self._warps(launch.block)
        self._told = Signal.named("producer.told", 1, numbering)
        self._heard = Signal.named("producer.heard", 1, numbering, starts_set=True)
        self._message, self._outcome = [numbering.buffer(f"producer.{name}", BOOL) for name in ("message", "outcome")]
        self.signals = {self._told: self.warps, self._heard: 1} if any(map(self._is_told, statements(launch))) else {}

    def split(self, body: Stmt) -> Stmt:
        work = self._fills(body)
        if any(isinstance(part, Allocate) for part in statements(work)) or free_variables(work) & {*THREAD_INDICES}:
            cause = "the loops around it depend on what the block's threads compute"
            raise self._refusal(cause, "compute their bounds at the root")
        both = block([Produce("producer", work, "apart"), self._rest(body)])
        return pruned(Allocate(self._message, (), "shared", pruned(Allocate(self._outcome, (), "local", both))))

    def _refusal(self, cause: str, advice: str) -> Exception:
        assert self._plan.pipeline is not None
        cause = f"{self._plan.name} can have no producer: {cause}"
        return refusal(f'{cause}; {advice}, or use fill="bulk"', self._plan.pipeline.at)

    def _warps(self, shape: tuple[Expr, ...]) -> int:
        threads = build.product(shape)
        if not isinstance(threads, Const) or threads.value % WARP:
            raise self._refusal(f"the block has {threads} threads", f"give it a constant multiple of {WARP}")
        total = build.product(with_producer(shape))
        if isinstance(total, Const) and total.value > MOST_THREADS_PER_BLOCK:
            cause = f"with one, the block would have {total} threads, and the limit is {MOST_THREADS_PER_BLOCK}"
            raise self._refusal(cause, "use fewer")
        return int(threads.value) // WARP

    def _is_fill(self, statement: Stmt) -> bool:
        return isinstance(statement, Produce) and statement.stage in self._stages

    def _is_told(self, statement: Stmt) -> bool:
        is_private = isinstance(statement, If) and not statement.condition.buffers.isdisjoint(self._on_chip)
        return is_private and any(map(self._is_fill, statements(statement)))

    def _fills(self, statement: Stmt) -> Stmt:
        if isinstance(statement, Produce):
            return replace(statement, timing="ahead") if self._is_fill(statement) else self._fills(statement.body)
        inner = pruned(map_children(statement, self._fills)) if children(statement) else NOTHING
        if isinstance(inner, If) and self._is_told(inner):
            listen = Store((Write(self._outcome, (), Load(self._message, ())),))
            thank = BulkLoad(self._heard.at(ZERO), 0, ())
            sure, outcome = self._sure(inner.condition), Load(self._outcome, ())
            hear = when(~sure, block([self._told.wait(ZERO), listen, thank]))
            return block([hear, replace(inner, condition=build.select(sure, TRUE, outcome))])
        return inner.body if isinstance(inner, Let) and inner.variable not in free_variables(inner.body) else inner

    def _rest(self, statement: Stmt) -> Stmt:
        if self._is_fill(statement):
            return NOTHING
        inner = map_children(statement, self._rest)
        if not isinstance(statement, If) or not self._is_told(statement):
            return inner
        is_first = build.all_of([index <= 0 for index in THREAD_INDICES])
        write = Store((Write(self._message, (), statement.condition),))
        tell = Produce(self._message.name, when(is_first, write), "ahead")
        steps = [self._heard.wait(ZERO), tell, Release(self._told.at(ZERO), (self._message,))]
        return block([when(~self._sure(statement.condition), block(steps)), inner])

    def _sure(self, condition: Expr) -> Expr:
        """Where the producer can see for itself that the condition holds, and need not wait to be told."""
        cases = condition.children if build.is_op(condition, "or") else ()
        return build.any_of([case for case in cases if case.buffers.isdisjoint(self._on_chip)])
