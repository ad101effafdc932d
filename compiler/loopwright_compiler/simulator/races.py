"""Finds races by remembering who last wrote and read each element."""

from collections.abc import Callable
from typing import Final, Protocol

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.frame import Evaluate, Frame, Value

ERA: Final = 1 << 32
"""A stamp is `era * ERA + actor`, and eras count from 1. Nothing orders two actors' accesses within one era."""

_SEVERAL: Final = ERA - 1


class Race(Exception):
    def __init__(self, position: int, cause: str) -> None:
        self.position, self.cause = position, cause


class Guard(Protocol):
    """Is told of each access to a buffer, and raises `Race` at one that it forbids."""

    def read(self, frame: Frame, position: Value) -> None: ...

    def write(self, frame: Frame, position: Value) -> None: ...


def forbid(is_wrong: Value, position: Value, cause: str) -> None:
    if np.count_nonzero(is_wrong):
        raise Race(np.ravel(position)[np.argmax(is_wrong)], cause)


def _clash(earlier: Value, stamp: Value) -> Value:
    difference = earlier ^ stamp
    return (difference > 0) & (difference < ERA)


class Watch:
    """Guards one buffer against races among one kind of `actors`: a loop's steps, blocks, threads or vector lanes."""

    def __init__(self, size: int, stamp: Evaluate, actors: str, name: Callable[[int], str]) -> None:
        self._writers, self._readers = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self._stamp, self._actors, self._name = stamp, actors, name

    def read(self, frame: Frame, position: Value) -> None:
        position, stamp = self._access(frame, position)
        self._forbid(self._writers, "written", position, stamp, "read")
        shared = _clash(self._readers[position], stamp)
        if type(position) is not ndarray:
            self._readers[position] = stamp | _SEVERAL if shared else stamp
            return
        self._readers[position] = stamp
        shared |= _clash(self._readers[position], stamp)
        if np.count_nonzero(shared):
            self._readers[position[shared]] |= _SEVERAL

    def write(self, frame: Frame, position: Value) -> None:
        position, stamp = self._access(frame, position)
        self._forbid(self._writers, "written", position, stamp, "written")
        self._forbid(self._readers, "read", position, stamp, "written")
        self._writers[position] = stamp
        if type(stamp) is ndarray:
            # Of the lanes that write one element at once, only one leaves its stamp.
            self._forbid(self._writers, "written", position, stamp, "written")

    def note_write(self, frame: Frame, position: Value) -> None:
        """One that cannot race with what came before."""
        position, stamp = self._access(frame, position)
        self._writers[position] = stamp

    def _access(self, frame: Frame, position: Value) -> tuple[Value, Value]:
        stamp = self._stamp(frame)
        return frame.spread(position) if type(stamp) is ndarray else position, stamp

    def _forbid(self, history: Array, was: str, position: Value, stamp: Value, now: str) -> None:
        earlier = history[position]
        clash = _clash(earlier, stamp)
        if np.count_nonzero(clash) if type(clash) is ndarray else clash:
            lane = int(np.argmax(clash))
            place, first, second = [int(v[lane] if type(v) is ndarray else v) for v in (position, earlier, stamp)]
            other = "several" if first % ERA == _SEVERAL else self._name(first % ERA)
            cause = f"is {was} by {other} and {now} by {self._name(second % ERA)}: a race between {self._actors}"
            raise Race(place, cause)
