"""Aligned memory for results and workspaces, used again once nothing refers to it.

The C library maps large blocks afresh each time, and the page faults can cost more than the kernel that fills them.

A block is an array of bytes that owns its memory, so every view of it, however derived, keeps it referenced. Its
reference count therefore says whether it is free. Looking at a block adds a reference too: two threads can never
both see it free, and taking one needs no lock.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Final, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Block: TypeAlias = tuple[Array, int, int]
"""An array of bytes; the offset of its first aligned byte; and that byte's address."""

ALIGNMENT: Final = 64
RECYCLED_BYTES: Final = 256 << 20
_BLOCKS_PER_SIZE: Final = 8

# NumPy's ABI puts an array's data pointer right after the object's header, and `array.ctypes.data` is ten times slower
# than reading it there. `POINTERS[id(array) >> 3]` is that pointer: this is all of memory, shifted by one header.
POINTERS: Final = memoryview((ctypes.c_char * (1 << 62)).from_address(object.__basicsize__)).cast("B").cast("Q")


def size_class(size: int) -> int:
    """Round up by at most an eighth, so that similar sizes share blocks."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


def new_block(size: int) -> Block:
    try:
        owner = np.empty(size + ALIGNMENT, np.uint8)
    except ValueError:
        raise MemoryError(f"cannot allocate {size} bytes") from None
    address = POINTERS[id(owner) >> 3]
    offset = -address % ALIGNMENT
    return owner, offset, address + offset


def _references_to_a_free_block() -> int:
    """Counted just as `Recycler.take` counts, since interpreters differ in which references they count."""
    for owner, _offset, _address in (new_block(0),):
        return sys.getrefcount(owner)
    raise AssertionError


_FREE: Final = _references_to_a_free_block()


class Recycler:
    """Remembers the latest blocks, in use or not, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: dict[int, tuple[Block, ...]] = {}  # By size class, the least recently grown first.
        self._lock = threading.Lock()

    def take(self, size: int) -> Block:
        """A block that nothing else uses. `size` must be a size class."""
        for owner, offset, address in self._shelves.get(size, ()):
            if sys.getrefcount(owner) == _FREE:
                return owner, offset, address
        owner, offset, address = new_block(size)
        # Never wait: a signal handler may have interrupted the lock's holder.
        if size <= self._capacity and self._lock.acquire(blocking=False):
            try:
                self._remember(size, (owner, offset, address))
            finally:
                self._lock.release()
        return owner, offset, address

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _remember(self, size: int, block: Block) -> None:
        shelves = self._shelves
        shelves[size] = (*shelves.pop(size, ()), block)[-_BLOCKS_PER_SIZE:]
        excess = sum(size * len(shelf) for size, shelf in shelves.items()) - self._capacity
        while excess > 0:
            oldest = next(iter(shelves))
            shelves[oldest] = shelves[oldest][1:]
            if not shelves[oldest]:
                del shelves[oldest]
            excess -= oldest


_recycler: Final = Recycler(RECYCLED_BYTES)
os.register_at_fork(after_in_child=_recycler.reset_lock)
take_block: Final[Callable[[int], Block]] = _recycler.take
