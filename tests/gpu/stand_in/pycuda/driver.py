"""The part of `pycuda.driver` that the workers use, over whichever `libcuda.so.1` the process opens.

PyCUDA needs the CUDA toolkit to build, which most test machines lack. This folder has no `__init__.py`, so where the
real package is on the path, it is the one that is imported: the same tests then hold this file to the real API.
"""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint64, c_void_p

import numpy as np

_library = ctypes.CDLL("libcuda.so.1")
_OUT_OF_MEMORY = 2


class Error(Exception):
    pass


class MemoryError(Error):
    pass


def _call(name, *arguments):
    if status := _library[name](*arguments):
        meaning = c_char_p()
        _library.cuGetErrorString(status, byref(meaning))
        kind = MemoryError if status == _OUT_OF_MEMORY else Error
        raise kind(f"{name.removesuffix('_v2')} failed: {meaning.value.decode()}")


def _make(kind, name, *arguments):
    made = kind()
    _call(name, byref(made), *arguments)
    return made


def _buffer(array):
    """Its address and size. Like PyCUDA, this takes only what has the buffer protocol, and no gaps."""
    view = memoryview(array)
    if not view.contiguous:
        raise ValueError("ndarray is not contiguous")
    return c_void_p(np.asarray(view).ctypes.data), c_size_t(view.nbytes)


def init():
    _call("cuInit", 0)


class Device:
    def __init__(self, ordinal):
        self._handle = _make(c_int, "cuDeviceGet", ordinal)

    def pci_bus_id(self):
        text = ctypes.create_string_buffer(1024)
        _call("cuDeviceGetPCIBusId", text, len(text), self._handle)
        return text.value.decode()

    def retain_primary_context(self):
        return Context(_make(c_void_p, "cuDevicePrimaryCtxRetain", self._handle))


class Context:
    def __init__(self, handle):
        self._handle = handle

    def push(self):
        _call("cuCtxPushCurrent_v2", self._handle)

    @staticmethod
    def pop():
        _make(c_void_p, "cuCtxPopCurrent_v2")


class Stream:
    def __init__(self):
        self._handle = _make(c_void_p, "cuStreamCreate", 0)
        self.handle = self._handle.value

    def synchronize(self):
        _call("cuStreamSynchronize", self._handle)


class Event:
    def __init__(self):
        self._handle = _make(c_void_p, "cuEventCreate", 0)

    def record(self, stream):
        _call("cuEventRecord", self._handle, stream._handle)
        return self

    def synchronize(self):
        _call("cuEventSynchronize", self._handle)
        return self

    def time_since(self, start):
        return _make(c_float, "cuEventElapsedTime", start._handle, self._handle).value


class DeviceAllocation:
    def __init__(self, address):
        self._address = address
        weakref.finalize(self, _library.cuMemFree_v2, address)

    def __int__(self):
        return self._address.value


def mem_alloc(size):
    return DeviceAllocation(_make(c_uint64, "cuMemAlloc_v2", c_size_t(size)))


def memset_d8(dest, data, size):
    _call("cuMemsetD8_v2", c_uint64(dest), c_ubyte(data), c_size_t(size))


def memcpy_htod(dest, src):
    _call("cuMemcpyHtoD_v2", c_uint64(dest), *_buffer(src))


def memcpy_dtoh(dest, src):
    address, size = _buffer(dest)
    _call("cuMemcpyDtoH_v2", address, c_uint64(src), size)
