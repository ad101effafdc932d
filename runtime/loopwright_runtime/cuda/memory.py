"""Device memory that comes from the driver, for when no array library offers its own. The device must be current."""

import threading
import weakref
from contextlib import suppress
from typing import Final

from loopwright_runtime.cuda.device import Device
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.memory import RECYCLED_BYTES, Array, size_class

ALIGNMENT: Final = 256
_MOST_BYTES: Final = (1 << 63) - 1
_MOST_SPARES: Final = 64


class Allocation:
    """Only its own context can use it. It is freed when nothing refers to it, and the driver then waits for work."""

    def __init__(self, device: Device, size: int) -> None:
        if size > _MOST_BYTES:  # ctypes would keep only the low bits.
            raise DeviceError(f"cannot allocate {size} bytes on {device}")
        self.device = device
        self.size = size
        self.context_id = driver().context_id()
        with driver().apart_from_captures():
            self.address = driver().get("cuMemAlloc_v2", max(size, 1))
        weakref.finalize(self, _free, device, self.context_id, self.address).atexit = False


def living_context(context_id: int, address: int) -> int | None:
    """An allocation's context, unless that has been destroyed, in which case the address may be someone else's."""
    owner = driver().context_of(address)
    return owner if owner and driver().context_id(owner) == context_id else None


def _free(device: Device, context_id: int, address: int) -> None:
    # After a fault or a fork the memory is beyond reach, and a finalizer has nobody to tell.
    with suppress(DeviceError), device.current(), driver().apart_from_captures():
        if owner := living_context(context_id, address):
            with driver().inside(owner):
                driver().call("cuMemFree_v2", address)


def clear(address: int, size: int, stream: int) -> None:
    driver().call("cuMemsetD8Async", address, 0, size, stream)
    driver().wait(stream)


def upload(address: int, dense: Array, stream: int) -> None:
    """The array must last until the stream has been waited for."""
    if dense.nbytes:
        with driver().apart_from_captures():
            driver().call("cuMemcpyHtoDAsync_v2", address, dense.ctypes.data, dense.nbytes, stream)


def download(dense: Array, address: int, stream: int) -> None:
    if dense.nbytes:
        with driver().apart_from_captures():
            driver().call("cuMemcpyDtoHAsync_v2", dense.ctypes.data, address, dense.nbytes, stream)
        driver().wait(stream)


class _Spares:
    """Blocks that calls have finished with. Allocating is slow, and freeing stalls the whole device."""

    def __init__(self) -> None:
        self._blocks: list[Allocation] = []  # The oldest first.
        self._lock = threading.Lock()

    def take(self, device: Device, size: int) -> Allocation:
        size, context_id = size_class(size), driver().context_id()
        with self._lock:
            for index, block in enumerate(self._blocks):
                if block.size == size and block.context_id == context_id:
                    return self._blocks.pop(index)
        return Allocation(device, size)

    def give(self, idle: list[Allocation]) -> None:
        with self._lock:
            blocks = self._blocks + [block for block in idle if block.size <= RECYCLED_BYTES]
            self._blocks = blocks[-_MOST_SPARES:]
            while sum(block.size for block in self._blocks) > RECYCLED_BYTES:
                del self._blocks[0]


spares: Final = _Spares()

_captured: Final[list[object]] = []


def keep_if_captured(memory: object, stream: int) -> bool:
    """A graph may be replayed at any time, and nothing says when it has gone; so what it uses is kept for good."""
    if is_captured := driver().is_capturing(stream):
        _captured.append(memory)
    return is_captured
