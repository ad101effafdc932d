"""Arrays whose surroundings show a kernel's stray reads and writes."""

import ctypes
import math
import mmap
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Final, Self, TypeAlias, assert_never

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

BAND_BYTES: Final = 64 << 10
PATTERN: Final = np.frombuffer(np.random.default_rng(0).bytes(4 * BAND_BYTES), np.uint8)
NAN_BYTE: Final = 0xFF
"""Repeated, it is a NaN in every floating-point type."""

_GUARD_BYTES: Final = 1 << 20
_HUGE_PAGES_FROM: Final = 4 << 20
"""NumPy asks for huge pages from this size on, and kernels should be timed on memory like their users'."""

_PROT_NONE: Final = 0

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Placement(Enum):
    """Where an array lies in its room. The rest of the room is its guard bands."""

    CENTRED = auto()
    SKEWED = auto()
    """Centred, but aligned to no more than its element."""
    LOW = auto()
    HIGH = auto()


class Banded:
    """An array between two guard bands, in a `room` of `room_bytes`."""

    def __init__(
        self, room: Bytes, dtype: np.dtype[Any], shape: tuple[int, ...], placement: Placement, pattern: Bytes = PATTERN
    ) -> None:
        size = dtype.itemsize * math.prod(shape)
        start = _start(placement, room.size - size, dtype.itemsize)
        self._room, self._pattern = room, pattern
        self._before, self._after = room[:start], room[start + size :]
        for band in (self._before, self._after):
            band[:] = pattern[: band.size]
        self.bytes: Bytes = room[start : start + size]
        self.array: NDArray[Any] = self.bytes.view(dtype).reshape(shape)

    def fill(self, byte: int) -> None:
        self.bytes.fill(byte)

    def trespass(self) -> str | None:
        """Where a guard band was written to, if one was."""
        if (changed := self._changed(self._after)).size:
            return f"{changed[-1] + 1} bytes past the end"
        if (changed := self._changed(self._before)).size:
            return f"{self._before.size - changed[0]} bytes before the start"
        return None

    def _changed(self, band: Bytes) -> NDArray[np.intp]:
        return np.flatnonzero(band != self._pattern[: band.size])


class GuardedArray(Banded):
    """In this process's memory, between two regions that fault when touched."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], placement: Placement) -> None:
        room = room_bytes(dtype, shape)
        try:
            mapping = mmap.mmap(-1, room + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"no memory for {room} more bytes") from error
        if room - 2 * BAND_BYTES >= _HUGE_PAGES_FROM:
            with suppress(OSError):  # Not every kernel has them.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(mapping, np.uint8)
        _protect(memory[:_GUARD_BYTES], _PROT_NONE)
        _protect(memory[-_GUARD_BYTES:], _PROT_NONE)
        super().__init__(memory[_GUARD_BYTES:-_GUARD_BYTES], dtype, shape, placement)

    @classmethod
    def frozen_copy(cls, array: NDArray[Any], placement: Placement) -> Self:
        """A copy that faults when written to."""
        guarded = cls(array.dtype, array.shape, placement)
        guarded.array[...] = array
        guarded.array.flags.writeable = False
        _protect(guarded._room, mmap.PROT_READ)
        return guarded


def room_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    return -(-(dtype.itemsize * math.prod(shape) + 2 * BAND_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE


def _start(placement: Placement, slack: int, element_bytes: int) -> int:
    match placement:
        case Placement.CENTRED:
            return BAND_BYTES
        case Placement.SKEWED:
            return BAND_BYTES + element_bytes
        case Placement.LOW:
            return 0
        case Placement.HIGH:
            return slack
        case _:
            assert_never(placement)


def _protect(pages: Bytes, protection: int) -> None:
    if _mprotect(pages.ctypes.data, pages.size, protection) != 0:
        raise OSError(ctypes.get_errno(), "mprotect failed")
