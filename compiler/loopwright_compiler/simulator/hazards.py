"""Asynchronous products. Each may use its operands and totals at any time from its start to its team's wait."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.frame import Frame, Value
from loopwright_compiler.simulator.memory import Memory
from loopwright_compiler.simulator.races import Race, Watch, forbid


class _Registers:
    """Watches the ordinary accesses to registers that products use."""

    def __init__(self, size: int, fences: Callable[[Frame], Value]) -> None:
        self.users = np.zeros(size, np.int32)
        self.columns = np.zeros(size, np.int16)
        """Those of the last product that had the element as a total, or 0 if it was an operand."""
        self.touched = np.zeros(size, np.int64)
        """How many fences its thread had passed at the last ordinary access."""
        self._fences = fences

    def read(self, frame: Frame, position: Value) -> None:
        self._access(frame, position, "read")

    def write(self, frame: Frame, position: Value) -> None:
        self._access(frame, position, "written")

    def _access(self, frame: Frame, position: Value, verb: str) -> None:
        forbid(self.users[position], position, f"is {verb} before the wait for its product")
        self.touched[position] = self._fences(frame)


class _Shared:
    """Watches the writes to shared memory that products read, which they see only after the writer's fence."""

    def __init__(self, size: int, key: str, fenced: Watch) -> None:
        self.users = np.zeros(size, np.int32)
        self.writers = np.full(size, -1, np.int32)
        """The thread whose write awaits a fence."""
        self.fenced, self._key = fenced, key

    def read(self, frame: Frame, position: Value) -> None:
        pass

    def write(self, frame: Frame, position: Value) -> None:
        forbid(self.users[position], position, "is written before the wait for a product that reads it")
        self.writers[frame.spread(position)] = frame[self._key]


@dataclass(frozen=True, slots=True)
class _Use:
    """Elements that products have yet to finish with, each with a thread of its team and the number of its group."""

    memory: Memory
    positions: Array
    threads: Array
    groups: Array


class Products:
    """Those of some threads, which the frame's variable `key` tells apart."""

    def __init__(self, threads: int, key: str) -> None:
        self._key, self._committed, self._fences = key, np.zeros(threads, np.int64), np.zeros(threads, np.int64)
        self._registers: dict[Memory, _Registers] = {}
        self._shared: dict[Memory, _Shared] = {}
        self._uses: list[_Use] = []

    def guard_registers(self, memory: Memory) -> None:
        self._registers[memory] = _Registers(len(memory.data), lambda frame: self._fences[frame[self._key]])
        memory.watches += (self._registers[memory],)

    def guard_shared(self, memory: Memory, fenced: Watch) -> None:
        """To `fenced`, a fence is a write and a product a read."""
        if memory not in self._shared:
            self._shared[memory] = _Shared(len(memory.data), self._key, fenced)
            memory.watches += (self._shared[memory],)

    def release(self, memory: Memory) -> None:
        if guard := self._registers.pop(memory, None):
            for position in np.flatnonzero(guard.users)[:1]:
                raise memory.error(position, "is freed with no wait for its product")

    def use_registers(self, frame: Frame, memory: Memory, positions: Array, columns: int) -> None:
        guard = self._registers[memory]
        try:
            is_unfenced = guard.touched[positions] >= self._fences[frame[self._key]]
            forbid(is_unfenced, positions, "is used by a product with no fence since the last access to it")
            clashes = (guard.users[positions] > 0) & (guard.columns[positions] != columns)
            forbid(clashes, positions, "is used before the wait for a product of another shape")
        except Race as race:
            raise memory.error(race.position, race.cause) from None
        guard.columns[positions] = columns
        self._start(frame, memory, positions)

    def use_shared(self, frame: Frame, memory: Memory, positions: Array) -> None:
        guard = self._shared[memory]
        try:
            is_unfenced = (guard.writers[positions] >= 0) & memory.holds(positions)
            forbid(is_unfenced, positions, "is read by a product with no fence since it was written")
        except Race as race:
            raise memory.error(race.position, race.cause) from None
        try:
            guard.fenced.read(frame, positions)
        except Race as race:
            raise memory.error(race.position, "is read by a product with no barrier since its fence") from None
        self._start(frame, memory, positions)

    def make_visible(self, memory: Memory, positions: Array) -> None:
        """These were written by a bulk copy, which needs no fence."""
        if guard := self._shared.get(memory):
            guard.writers[positions] = -1

    def fence_registers(self, frame: Frame) -> None:
        self._fences[frame[self._key]] += 1

    def fence_shared(self, frame: Frame) -> None:
        lanes = self._lanes(frame)
        for memory, guard in self._shared.items():
            positions = np.flatnonzero(guard.writers >= 0)
            positions = positions[lanes[guard.writers[positions]] >= 0]
            if memory.in_flight is not None:
                positions = positions[~memory.in_flight[positions]]
            guard.fenced.note_write(frame.pick(lanes[guard.writers[positions]]), positions)
            guard.writers[positions] = -1

    def commit(self, frame: Frame) -> None:
        self._committed[frame[self._key]] += 1

    def wait(self, frame: Frame, pending: int) -> None:
        lanes = self._lanes(frame)
        complete = np.where(lanes >= 0, self._committed - pending, 0)
        uses, self._uses = self._uses, []
        for use in uses:
            ends = use.groups < complete[use.threads]
            if ends.any():
                np.subtract.at(self._users(use.memory), use.positions[ends], np.int32(1))
                if use.memory in self._shared:
                    use.memory.note_use(frame.pick(lanes[use.threads[ends]]), use.positions[ends])
            if (stays := ~ends).any():
                rest = replace(use, positions=use.positions[stays], threads=use.threads[stays])
                self._uses.append(replace(rest, groups=use.groups[stays]))

    def _start(self, frame: Frame, memory: Memory, positions: Array) -> None:
        threads = frame[self._key]
        np.add.at(self._users(memory), positions, np.int32(1))
        self._uses.append(_Use(memory, positions, threads, self._committed[threads]))

    def _users(self, memory: Memory) -> Array:
        return (self._shared.get(memory) or self._registers[memory]).users

    def _lanes(self, frame: Frame) -> Array:
        """Each thread's lane in the frame, or -1."""
        lanes = np.full(len(self._committed), -1)
        lanes[frame[self._key]] = np.arange(frame.size)
        return lanes
