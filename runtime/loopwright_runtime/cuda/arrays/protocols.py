"""Arrays of other libraries, which come and go through the CUDA array interface and DLPack."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from loopwright_runtime.cuda.arrays import dlpack
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.cuda.driver import LEGACY_STREAM, driver
from loopwright_runtime.cuda.memory import Allocation
from loopwright_runtime.dtypes import BF16, DType

_POINTER_DEVICE_ORDINAL: Final = 9


def view_of(name: str, value: Any, stream: int) -> View | None:
    """An interface that names its stream comes first, since work can then go on there. DLPack at least orders it."""
    if isinstance(value, np.ndarray):
        return None
    interface = getattr(value, "__cuda_array_interface__", None)
    if (interface is None or interface.get("stream") is None) and hasattr(value, "__dlpack_device__"):
        device_type, _ = value.__dlpack_device__()
        if device_type in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return dlpack.borrow(name, value, stream or LEGACY_STREAM)
    return None if interface is None else _from_interface(name, value, interface)


def _from_interface(name: str, owner: object, interface: Mapping[str, Any]) -> View:
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which a kernel cannot heed")
    if interface.get("stream") == 0:
        raise ValueError(f"{name} names the stream 0, which the CUDA array interface forbids as ambiguous")
    address, is_read_only = interface["data"]
    kind, strides = interface["typestr"], interface.get("strides")
    return View(
        owner=owner,
        ordinal=driver().get("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, address) if address else None,
        stream=interface.get("stream"),
        address=address or 0,
        dtype=BF16.numpy if kind[1:] == "V2" else np.dtype(kind),  # The interface has no other way to say bfloat16.
        shape=tuple(interface["shape"]),
        strides=None if strides is None else tuple(strides),
        is_writable=not is_read_only,
    )


class DeviceArray:
    """A finished result in a GPU's memory, which any library can take without a copy."""

    def __init__(self, memory: Allocation, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype.numpy
        self._dtype = dtype
        self._ordinal = memory.device.ordinal
        self._view = View(memory, self._ordinal, None, memory.address if memory.size else 0, self.dtype, shape, None)

    def __repr__(self) -> str:
        return f"<DeviceArray {self._dtype}{list(self.shape)} on cuda:{self._ordinal}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": None}
        return {"version": 3, "data": (self._view.address, False), "stream": None, **layout}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared where it is; take it first, then copy it")
        return dlpack.lend(self._view, self._dtype, max_version)
