"""CuPy's arrays."""

from functools import cache
from types import ModuleType
from typing import Any

from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.cuda.memory import keep_if_captured
from loopwright_runtime.dtypes import DTYPES, U8, DType


class CuPy(Library):
    """Its allocator knows nothing of graphs, and would hand out again a temporary that one still uses."""

    ARRAY = "cupy.ndarray"

    def __init__(self, module: ModuleType) -> None:
        self._cupy = module
        self._dtype = cache(lambda name: DTYPES[name].numpy)

    def ordinal(self, array: Any) -> int:
        return array.data.device_id  # type: ignore[no-any-return]

    def stream(self, ordinal: int) -> int:
        return self._cupy.cuda.get_current_stream(ordinal).ptr  # type: ignore[no-any-return]

    def plain_address(self, value: Any, dtype: DType, ordinal: int) -> int:
        if (
            isinstance(value, self._cupy.ndarray)
            and value.dtype is self._dtype(dtype.name)
            and value.flags.c_contiguous
            and value.data.device_id == ordinal
        ):
            return value.data.ptr  # type: ignore[no-any-return]
        return 0

    def view(self, name: str, array: Any) -> View:
        ordinal = self.ordinal(array)
        return View(array, ordinal, self.stream(ordinal), array.data.ptr, array.dtype, array.shape, array.strides)

    def dense(self, array: Any) -> Any:
        ordinal = self.ordinal(array)
        with self._cupy.cuda.Device(ordinal):
            copy = array.copy(order="C")
        keep_if_captured(copy, self.stream(ordinal))
        return copy

    def empty(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> tuple[Any, int]:
        cupy = self._cupy
        if cupy.cuda.runtime.getDevice() == ordinal:
            array = cupy.empty(shape, self._dtype(dtype.name))
        else:
            with cupy.cuda.Device(ordinal):
                array = cupy.empty(shape, self._dtype(dtype.name))
        return array, array.data.ptr

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        array, address = self.empty((size,), U8, ordinal)
        keep_if_captured(array, self.stream(ordinal))
        return array, address
