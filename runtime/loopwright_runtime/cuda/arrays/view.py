"""Where an array lies in a GPU's memory, whoever owns it."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from loopwright_runtime.arguments import DENSE
from loopwright_runtime.cuda.memory import download
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import Array

# One type for every length: ctypes would make and remember a new one for each.
_Span: Final = ctypes.c_char * (1 << 62)


@dataclass(frozen=True, slots=True)
class View:
    owner: object
    """Keeps the memory alive."""
    ordinal: int | None
    """Its device. An empty array may have none."""
    stream: int | None
    """The stream that its library uses it on, if the library says."""
    address: int
    dtype: np.dtype[Any] | str
    """Text, for a type that no kernel takes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes. None is row-major."""
    is_writable: bool = True

    def require_type(self, name: str, tensor: Tensor) -> None:
        if isinstance(self.dtype, str) or self.dtype != tensor.dtype.numpy:
            raise TypeError(f"{name} must be {tensor.dtype.numpy}, not {self.dtype}")
        if not self.address and 0 not in self.shape:
            raise TypeError(f"{name} has no memory of its own")

    @property
    def is_dense(self) -> bool:
        return self.outline().flags.num & DENSE == DENSE

    def outline(self) -> Array:
        """A NumPy array at the same addresses, for NumPy to reason about its layout. Reading it would crash."""
        start, _ = self._span()
        outline = self._laid_over(_Span.from_address(start), start, _Outline)
        outline.flags.writeable = self.is_writable
        return outline

    def to_host(self, stream: int) -> Array:
        """A dense copy, made after the stream's work so far. The device must be current."""
        start, size = self._span()
        memory = np.empty(size, np.uint8)
        download(memory, start, stream)
        return np.require(self._laid_over(memory, start, np.ndarray), requirements=("C", "A"))

    def _span(self) -> tuple[int, int]:
        """The lowest address, and the number of bytes from there to the end of the highest element."""
        count, element = math.prod(self.shape), np.dtype(self.dtype).itemsize
        if self.strides is None or not count:
            return self.address, count * element
        reaches = [stride * (extent - 1) for stride, extent in zip(self.strides, self.shape, strict=True)]
        return self.address + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + element

    def _laid_over(self, memory: Any, start: int, kind: type[Array]) -> Array:
        if 0 in self.shape:
            return kind(self.shape, self.dtype)
        return kind(self.shape, self.dtype, memory, self.address - start, self.strides)


class _Outline(np.ndarray[Any, np.dtype[Any]]):
    def __repr__(self) -> str:
        """Debuggers and tracebacks print local variables."""
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__
