"""Asynchronous copies. Each lands as late as it may: when its thread waits for its group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.frame import Frame, Value
from loopwright_compiler.simulator.memory import Memory


@dataclass(slots=True)
class _Flight:
    """Elements on their way into a buffer, with the thread that copies each, and the number of its group."""

    memory: Memory
    positions: Array
    threads: Array
    groups: Array


class Copies:
    """Those of some threads, which the frame's variable `key` tells apart."""

    def __init__(self, threads: int, key: str) -> None:
        self._key, self._committed = key, np.zeros(threads, np.int64)
        self._flights: list[_Flight] = []

    def start(self, frame: Frame, memory: Memory, indices: Sequence[Value], value: Value) -> None:
        threads = frame[self._key]
        self._flights.append(_Flight(memory, memory.send(frame, indices, value), threads, self._committed[threads]))

    def commit(self, frame: Frame) -> None:
        self._committed[frame[self._key]] += 1

    def wait(self, frame: Frame, pending: int) -> None:
        threads = frame[self._key]
        lanes, complete = np.zeros_like(self._committed), np.zeros_like(self._committed)
        lanes[threads], complete[threads] = np.arange(frame.size), self._committed[threads] - pending
        flights, self._flights = self._flights, []
        for flight in flights:
            lands = flight.groups < complete[flight.threads]
            if lands.any():
                flight.memory.land(frame.pick(lanes[flight.threads[lands]]), flight.positions[lands])
            if (stays := ~lands).any():
                rest = flight.positions[stays], flight.threads[stays], flight.groups[stays]
                self._flights.append(_Flight(flight.memory, *rest))
