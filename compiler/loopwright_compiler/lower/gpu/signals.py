"""Barriers in shared memory, with the state of those who wait for them.

Whoever waits keeps a bit for each barrier: the parity that it awaits next. So steps may be skipped, and a pipeline may
start again at its first slot, wherever its last run ended.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bulk import AwaitPhase, InitializeBarriers
from loopwright_compiler.ir.expr import Buffer, Const, Expr, Load
from loopwright_compiler.ir.stmt import (
    Allocate,
    Barrier,
    Produce,
    Stmt,
    Store,
    Write,
    block,
)
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_runtime.dtypes import I32, I64


@dataclass(frozen=True, slots=True)
class Signal:
    """A barrier for each of some `slots`. If it `starts_set`, the first wait for each is over at once."""

    barriers: Buffer
    parities: Buffer
    slots: int
    starts_set: bool

    @staticmethod
    def named(name: str, slots: int, numbering: Numbering, *, starts_set: bool = False) -> "Signal":
        return Signal(numbering.buffer(name, I64), numbering.buffer(f"{name}.parities", I32), slots, starts_set)

    def at(self, slot: Expr) -> Load:
        return Load(self.barriers, (slot,))

    def wait(self, slot: Expr) -> Stmt:
        bits, place = Load(self.parities, ()), build.cast(slot, I32)
        turn = Store((Write(self.parities, (), bits ^ Const(1, I32) << place),))
        return block([AwaitPhase(self.at(slot), bits >> place & 1), turn])


def with_signals(body: Stmt, arrivals: Mapping[Signal, int]) -> Stmt:
    """Allocates them and sets them up. A new barrier counts as past a phase of parity 1."""
    counts = {signal.at(Const(slot)): count for signal, count in arrivals.items() for slot in range(signal.slots)}
    setup = InitializeBarriers(tuple(counts), tuple(counts.values()))
    parities = Store(tuple([Write(s.parities, (), Const(-s.starts_set, I32)) for s in arrivals]))
    body = block([Produce("barriers", setup, "ahead"), parities, Barrier(), body])
    for signal in reversed(list(arrivals)):
        body = Allocate(signal.barriers, (Const(signal.slots),), "shared", Allocate(signal.parities, (), "local", body))
    return body
