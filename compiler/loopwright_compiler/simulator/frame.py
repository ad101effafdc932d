"""The lanes that run a statement together, and their variables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir.expr import Buffer, Expr
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.errors import SimulationError

if TYPE_CHECKING:
    from loopwright_compiler.simulator.memory import Memory

Value: TypeAlias = Any
"""An array with an element for each lane, or a scalar that holds in all of them. A scalar index is a Python int."""

STORING: Final = "the lane of a speculative store"
THREAD: Final = "the thread"


class Memories(dict[Buffer, "Memory"]):
    def __missing__(self, buffer: Buffer) -> Memory:
        raise SimulationError(f"{buffer.name} is used where it has no storage")


class Trail(NamedTuple):
    """Reads that the hardware would not make are unseen: they only leave their marks, by the lane in STORING."""

    marks: Array
    is_seen: bool


class Frame(dict[Hashable, Value]):
    """Maps variables to their values in `size` lanes, all of them active. A lane is a GPU thread or a vector lane.

    Control flow makes a new frame of the `chosen` lanes of its parent, which fetches each variable at its first use.
    """

    __slots__ = ("chosen", "is_branch", "known", "memories", "parent", "size", "spare", "strays", "tainted", "trail")

    def __init__(self, memories: Memories, size: int = 1, parent: Frame | None = None) -> None:
        self.memories, self.size, self.parent = memories, size, parent
        self.chosen: Array | None = None
        self.known: dict[Expr, Value] = {}
        """The shared nodes of the present statement that have been evaluated."""
        self.is_branch = False
        """Whether this frame evaluates a part of its parent's statement."""
        self.spare: Frame | None = None if parent is None else parent.spare
        """The lanes of the present vector that lie past its count."""
        self.strays: tuple[Stray, ...] = () if parent is None else parent.strays
        self.tainted: Array | None = None if parent is None else parent.tainted
        """In a speculative store, the lanes that have read what holds no value, by their number in STORING."""
        self.trail: Trail | None = None if parent is None else parent.trail

    def __missing__(self, variable: Hashable) -> Value:
        if self.parent is None:
            raise SimulationError(f"{variable} is used where it has no value")
        value = self[variable] = self._inherited(self.parent[variable])
        return value

    def _inherited(self, value: Value) -> Value:
        return value[self.chosen] if type(value) is ndarray and self.chosen is not None else value

    def pick(self, chosen: Array) -> Frame:
        """The lanes with these numbers, which may repeat."""
        frame = Frame(self.memories, len(chosen), self)
        frame.chosen = chosen
        return frame

    def speculating(self) -> tuple[Frame, Array]:
        """The same lanes, free to read what holds no value, and the record of which have done so."""
        frame, tainted = Frame(self.memories, self.size, self), np.zeros(self.size, bool)
        frame[STORING], frame.tainted = np.arange(self.size), tainted
        return frame, tainted

    def recall(self, node: Expr) -> Value | None:
        """What the rest of the statement has found the node to be."""
        value = self.known.get(node)
        if value is None and self.is_branch and self.parent is not None:
            return self._inherited(self.parent.recall(node))
        return value

    def spread(self, value: Value) -> Array:
        return value if type(value) is ndarray else np.full(self.size, value)


class Stray:
    """A `Let` whose value left its range in some lanes. As a key of their frame, it gives that value."""

    def __init__(self, label: str) -> None:
        self.label = label

    def require_none(self, frame: Frame, buffer: str) -> None:
        values, stops = frame.spread(frame[self]), frame.spread(frame[self, "stop"])
        for lane in np.flatnonzero((values < 0) | (values >= stops))[:1]:
            raise SimulationError(
                f"{buffer} is accessed while {self.label} is {values[lane]}, outside its promised range({stops[lane]})"
            )


Evaluate: TypeAlias = Callable[[Frame], Value]
Evaluator: TypeAlias = Callable[[Sequence[Expr]], Callable[[Frame], list[Value]]]
Execute: TypeAlias = Callable[[Frame], None]
