"""Buffers that check every access."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir.expr import Buffer
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.frame import STORING, THREAD, Frame, Value
from loopwright_compiler.simulator.races import Guard, Race, Watch

_UNSIGNED: Final = np.dtype(np.uint64)
_SCATTER: Final = np.uint64(0x9E3779B97F4A7C15)


class Memory:
    """A buffer's elements, flat. With an `owner`, there is a copy for each value of that variable, end to end.

    `written` says which elements hold a value. It is None for an input, which has them all and takes no more.
    `in_flight` says which of them an asynchronous copy has yet to deliver. Fragments keep the `marks` of what was
    put in them: see `provenance`. Where bulk copies land, `unfenced` are the reads that no fence has followed.
    """

    def __init__(self, name: str, shape: tuple[int, ...], data: Array, written: Array | None) -> None:
        self.name, self.shape, self.size, self.data, self.written = name, shape, math.prod(shape), data, written
        self.owner: Hashable | None = None
        self.in_registers = False
        self.in_flight: Array | None = None
        self.marks: Array | None = None
        self.unfenced: list[tuple[Array, Array]] | None = None
        self.watches: tuple[Guard, ...] = ()

    @staticmethod
    def fresh(buffer: Buffer, shape: tuple[int, ...], copies: int = 1, owner: Hashable | None = None) -> Memory:
        if any(extent < 0 for extent in shape):
            raise SimulationError(f"{buffer.name} is allocated with the negative shape {list(shape)}")
        count = math.prod(shape) * copies
        memory = Memory(buffer.name, shape, np.empty(count, buffer.dtype.numpy), np.zeros(count, bool))
        memory.owner = owner
        return memory

    def load(self, frame: Frame, indices: Sequence[Value]) -> Value:
        position, trail = self.locate(frame, indices, "read"), frame.trail
        if trail is None or trail.is_seen:
            self.note_read(frame, position)
        elif self.data.dtype.kind not in "biu":
            lanes = frame[STORING]
            trail.marks[lanes] = np.maximum(trail.marks[lanes], self.marks_at(frame.spread(position)))
        if self.written is not None:
            written = self.written[position]
            if np.count_nonzero(written) < len(written) if type(written) is ndarray else not written:
                if frame.tainted is None:
                    raise self.error(np.ravel(position)[np.argmin(written)], "is read before it is written")
                frame.tainted[frame[STORING][~frame.spread(written)]] = True
        return self.data[position]

    def store(self, frame: Frame, indices: Sequence[Value], value: Value) -> None:
        position = self.locate(frame, indices, "written")
        self.note_write(frame, position)
        self.data[frame.spread(position) if type(value) is ndarray else position] = value

    def send(self, frame: Frame, indices: Sequence[Value], value: Value) -> Array:
        """Starts a write, and gives its positions. It may happen at once, or when they `land`, so it counts as both."""
        self.store(frame, indices, value)
        positions = frame.spread(self.locate(frame, indices, "written"))
        if self.in_flight is None:
            self.in_flight = np.zeros(len(self.data), bool)
        self.in_flight[positions] = True
        return positions

    def land(self, frame: Frame, positions: Array) -> None:
        assert self.in_flight is not None
        self.in_flight[positions] = False
        self.note_write(frame, positions)

    def require_landed(self, frame: Frame) -> None:
        if self.in_flight is not None:
            for _, position in np.argwhere(self.in_flight.reshape(-1, self.size)[np.unique(frame[self.owner])])[:1]:
                raise self.error(position, "is freed with no wait for its copy")

    def holds(self, positions: Array) -> Array:
        return np.ones(len(positions), bool) if self.written is None else self.written[positions]

    def marks_at(self, positions: Array) -> Array:
        if self.marks is not None:
            return self.marks[positions]
        return (positions + (zlib.crc32(self.name.encode()) << 31)).view(_UNSIGNED) * _SCATTER

    def put(self, positions: Array, values: Array, is_missing: Array) -> None:
        """Changes elements whose write has been noted."""
        assert self.written is not None
        self.data[positions], self.written[positions] = values, ~is_missing

    def note_read(self, frame: Frame, position: Value) -> None:
        self.note_use(frame, position)
        if self.unfenced is not None:
            self.unfenced.append((frame[THREAD], frame.spread(position)))

    def note_use(self, frame: Frame, position: Value) -> None:
        """A read that needs no fence after it, such as an asynchronous product's."""
        if self.in_flight is not None:
            self._require_arrived(position, "read")
        try:
            for watch in self.watches:
                watch.read(frame, position)
        except Race as race:
            raise self.error(race.position, race.cause) from None

    def note_write(self, frame: Frame, position: Value, is_kept: bool = False) -> None:
        """Unless their state `is_kept`, the elements now hold values."""
        if self.in_flight is not None:
            self._require_arrived(position, "written")
        if self.written is None:
            raise self.error(np.ravel(position)[0], "is written, but belongs to an input")
        try:
            for watch in self.watches:
                watch.write(frame, position)
        except Race as race:
            raise self.error(race.position, race.cause) from None
        if not is_kept:
            self.written[position] = True

    def spoil(self, frame: Frame, indices: Sequence[Value]) -> None:
        """These elements may now hold anything."""
        assert self.written is not None
        self.written[self.locate(frame, indices, "written by a vector's idle lane")] = False

    def require_complete(self) -> None:
        if self.written is not None and not self.written.all():
            raise self.error(int(np.argmin(self.written)), "is part of a result, but is never written")

    def locate(self, frame: Frame, indices: Sequence[Value], verb: str) -> Value:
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
        return position

    def _require_arrived(self, position: Value, verb: str) -> None:
        assert self.in_flight is not None
        if np.count_nonzero(early := self.in_flight[position]):
            raise self.error(np.ravel(position)[np.argmax(early)], f"is {verb} before the wait for its copy")

    def _element(self, indices: Sequence[Value]) -> str:
        return f"{self.name}[{', '.join(map(str, indices)) or '()'}]"

    def error(self, position: int, cause: str) -> SimulationError:
        return SimulationError(f"{self._element(np.unravel_index(position % self.size, self.shape))} {cause}")


@contextmanager
def watching(watches: Sequence[tuple[Memory, Watch]]) -> Iterator[None]:
    for memory, watch in watches:
        memory.watches += (watch,)
    yield
    for memory, _ in watches:
        memory.watches = memory.watches[:-1]
