"""Buffers that check every access."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir.expr import Buffer
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.frame import STORING, Frame, Value
from loopwright_compiler.simulator.races import Race, Watch

_UNSIGNED: Final = np.dtype(np.uint64)


class Memory:
    """A buffer's elements, flat. With an `owner`, there is a copy for each value of that variable, end to end.

    `written` says which elements hold a value. It is None for an input, which has them all and takes no more.
    `in_flight` says which of them an asynchronous copy has yet to deliver.
    """

    __slots__ = ("data", "in_flight", "in_registers", "name", "owner", "shape", "size", "watches", "written")

    def __init__(self, name: str, shape: tuple[int, ...], data: Array, written: Array | None) -> None:
        self.name, self.shape, self.size, self.data, self.written = name, shape, math.prod(shape), data, written
        self.owner: Hashable | None = None
        self.in_registers = False
        self.in_flight: Array | None = None
        self.watches: tuple[Watch, ...] = ()

    @staticmethod
    def fresh(buffer: Buffer, shape: tuple[int, ...], copies: int = 1, owner: Hashable | None = None) -> Memory:
        if any(extent < 0 for extent in shape):
            raise SimulationError(f"{buffer.name} is allocated with the negative shape {list(shape)}")
        count = math.prod(shape) * copies
        memory = Memory(buffer.name, shape, np.empty(count, buffer.dtype.numpy), np.zeros(count, bool))
        memory.owner = owner
        return memory

    def load(self, frame: Frame, indices: Sequence[Value]) -> Value:
        position = self._position(frame, indices, "read")
        try:
            for watch in self.watches:
                watch.read(frame, position)
        except Race as race:
            raise self._error(race.position, race.cause) from None
        if self.written is not None:
            written = self.written[position]
            if np.count_nonzero(written) < len(written) if type(written) is ndarray else not written:
                if frame.tainted is None:
                    raise self._error(np.ravel(position)[np.argmin(written)], "is read before it is written")
                frame.tainted[frame[STORING][~frame.spread(written)]] = True
        return self.data[position]

    def store(self, frame: Frame, indices: Sequence[Value], value: Value) -> None:
        position = self._position(frame, indices, "written")
        self._note_write(frame, position)
        self.data[frame.spread(position) if type(value) is ndarray else position] = value

    def send(self, frame: Frame, indices: Sequence[Value], value: Value) -> Array:
        """Starts a write, and gives its positions. It may happen at once, or when they `land`, so it counts as both."""
        self.store(frame, indices, value)
        positions = frame.spread(self._position(frame, indices, "written"))
        if self.in_flight is None:
            self.in_flight = np.zeros(len(self.data), bool)
        self.in_flight[positions] = True
        return positions

    def land(self, frame: Frame, positions: Array) -> None:
        assert self.in_flight is not None
        self.in_flight[positions] = False
        self._note_write(frame, positions)

    def require_landed(self, frame: Frame) -> None:
        if self.in_flight is not None:
            for _, position in np.argwhere(self.in_flight.reshape(-1, self.size)[np.unique(frame[self.owner])])[:1]:
                raise self._error(position, "is freed with no wait for its copy")

    def _note_write(self, frame: Frame, position: Value) -> None:
        if self.written is None:
            raise self._error(np.ravel(position)[0], "is written, but belongs to an input")
        try:
            for watch in self.watches:
                watch.write(frame, position)
        except Race as race:
            raise self._error(race.position, race.cause) from None
        self.written[position] = True

    def spoil(self, frame: Frame, indices: Sequence[Value]) -> None:
        """These elements may now hold anything."""
        assert self.written is not None
        self.written[self._position(frame, indices, "written by a vector's idle lane")] = False

    def require_complete(self) -> None:
        if self.written is not None and not self.written.all():
            raise self._error(int(np.argmin(self.written)), "is part of a result, but is never written")

    def _position(self, frame: Frame, indices: Sequence[Value], verb: str) -> Value:
        for stray in frame.strays:
            stray.require_none(frame, self.name)
        position = 0 if self.owner is None else frame[self.owner]
        if len(indices) != len(self.shape):
            raise SimulationError(f"{self.name} has {len(self.shape)} dimensions, but is {verb} with {len(indices)}")
        for index, extent in zip(indices, self.shape):  # noqa: B905 - a keyword makes this hot call much slower
            if np.count_nonzero(index.view(_UNSIGNED) >= extent) if type(index) is ndarray else not 0 <= index < extent:
                lane = np.argmax((index < 0) | (index >= extent))
                element = self._element([frame.spread(part)[lane] for part in indices])
                raise SimulationError(f"{element} is {verb} out of bounds: the shape is {list(self.shape)}")
            position = position * extent + index
        if self.in_flight is not None and np.count_nonzero(early := self.in_flight[position]):
            raise self._error(np.ravel(position)[np.argmax(early)], f"is {verb} before the wait for its copy")
        return position

    def _element(self, indices: Sequence[Value]) -> str:
        return f"{self.name}[{', '.join(map(str, indices)) or '()'}]"

    def _error(self, position: int, cause: str) -> SimulationError:
        return SimulationError(f"{self._element(np.unravel_index(position % self.size, self.shape))} {cause}")


@contextmanager
def watching(watches: Sequence[tuple[Memory, Watch]]) -> Iterator[None]:
    for memory, watch in watches:
        memory.watches += (watch,)
    yield
    for memory, _ in watches:
        memory.watches = memory.watches[:-1]
