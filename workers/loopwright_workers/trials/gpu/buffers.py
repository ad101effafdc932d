"""Guarded arrays in a GPU's memory, each with a mirror on the host."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from pycuda import driver as cuda

from loopwright_workers.trials.guarded import NAN_BYTE, PATTERN, Banded, Bytes, Placement, room_bytes

_NANS: Final = np.full_like(PATTERN, NAN_BYTE)


class Buffer(Banded):
    """Kernels take it through the CUDA array interface, and so run on `stream`.

    Copies use the legacy default stream, which waits for that one and is waited for by it.
    """

    def __init__(
        self,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        placement: Placement,
        stream: cuda.Stream,
        pattern: Bytes = PATTERN,
    ) -> None:
        room = room_bytes(dtype, shape)
        self._allocation = cuda.mem_alloc(room)
        super().__init__(np.empty(room, np.uint8), dtype, shape, placement, pattern)
        self.address = int(self._allocation) + self._before.size
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.address if self.bytes.size else 0, False),  # An empty array may lie past its allocation.
            "typestr": dtype.str,
            "shape": shape,
            "stream": stream.handle,
        }
        self._upload(self._before, self._after)

    def upload(self) -> None:
        self._upload(self.bytes)

    def download(self) -> None:
        self._download(self.bytes)

    def fill(self, byte: int) -> None:
        if self.bytes.size:
            cuda.memset_d8(self.address, byte, self.bytes.size)

    def trespass(self) -> str | None:
        self._download(self._before, self._after)
        return super().trespass()

    def _upload(self, *parts: Bytes) -> None:
        for part in filter(len, parts):
            cuda.memcpy_htod(self._address_of(part), part)

    def _download(self, *parts: Bytes) -> None:
        for part in filter(len, parts):
            cuda.memcpy_dtoh(part, self._address_of(part))

    def _address_of(self, part: Bytes) -> int:
        return int(self._allocation) + int(part.ctypes.data - self._room.ctypes.data)


class InputBuffer(Buffer):
    """A GPU's allocations cannot be read-only, so it is compared with the original. A stray read finds NaNs."""

    def __init__(self, original: NDArray[Any], placement: Placement, stream: cuda.Stream) -> None:
        super().__init__(original.dtype, original.shape, placement, stream, _NANS)
        self._original = original.reshape(-1).view(np.uint8)
        self.bytes[:] = self._original
        self.upload()

    def trespass(self) -> str | None:
        self.download()
        if not np.array_equal(self.bytes, self._original):
            return f"to byte {np.argmax(self.bytes != self._original)}"
        return super().trespass()
