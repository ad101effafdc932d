"""CuPy's arrays."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import numpy as np

from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.cuda.memory import keep_if_captured
from loopwright_runtime.dtypes import DType
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Inputs, Values


class CuPy(Library):
    """Its allocator knows nothing of graphs, and would hand out again a temporary that one still uses."""

    ARRAY = "cupy.ndarray"

    def __init__(self, module: ModuleType) -> None:
        self._cupy = module
        self.address = attrgetter("data.ptr")
        self.stream = lambda ordinal: module.cuda.get_current_stream(ordinal).ptr

    def ordinal(self, array: Any) -> int:
        return array.data.device_id  # type: ignore[no-any-return]

    def read(self, inputs: Inputs, values: Values, slots: Slots) -> tuple[Any, ...]:
        reading: tuple[Any, ...] = ()
        for place, slot, dtype, _ in inputs:
            array = values[place]
            if not (isinstance(array, self._cupy.ndarray) and array.dtype is dtype and array.flags.c_contiguous):
                return ()
            memory = array.data
            slots[slot] = address = memory.ptr
            if not address or address % dtype.itemsize or (reading and memory.device_id != reading[1]):
                return ()
            reading += (array.shape,) if reading else (self, memory.device_id, array.shape)
        return reading

    def view(self, name: str, array: Any) -> View:
        ordinal = self.ordinal(array)
        return View(array, ordinal, self.stream(ordinal), array.data.ptr, array.dtype, array.shape, array.strides)

    def dense(self, array: Any) -> Any:
        ordinal = self.ordinal(array)
        with self._cupy.cuda.Device(ordinal):
            copy = array.copy(order="C")
        keep_if_captured(copy, self.stream(ordinal))
        return copy

    def maker(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> Callable[[], Any]:
        return partial(self._empty, shape, dtype.numpy, ordinal)

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        array = self._empty((size,), np.dtype(np.uint8), ordinal)
        keep_if_captured(array, self.stream(ordinal))
        return array, array.data.ptr

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int) -> Any:
        cupy = self._cupy
        if cupy.cuda.runtime.getDevice() == ordinal:
            return cupy.empty(shape, dtype)
        with cupy.cuda.Device(ordinal):
            return cupy.empty(shape, dtype)
