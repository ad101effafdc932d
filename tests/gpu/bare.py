"""The driver through bare ctypes, and hand-written kernels, for tests of the mock itself."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

_MAJOR_CAPABILITY = 75
_KERNEL = """.version 8.0
.target {target}
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
.visible .entry test(.param .u64 first, .param .u64 second) {{
.reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %r<8>; .reg .b64 %d<8>;
.reg .b32 %thread, %mine; .reg .b64 %in, %out;
mov.u32 %thread, %tid.x;
mov.u32 %mine, dynamic;
mad.lo.u32 %mine, %thread, {stride}, %mine;
ld.param.u64 %in, [first];
ld.param.u64 %out, [second];
mad.wide.u32 %in, %thread, {stride}, %in;
mad.wide.u32 %out, %thread, {stride}, %out;
{body}
ret;
}}"""


def kernel_text(body, stride=4, target="sm_75"):
    """`%in`, `%out` and, in shared memory, `%mine` point `stride` bytes further for each thread."""
    return _KERNEL.format(body=body, stride=stride, target=target)


class StatusError(Exception):
    """Its text is the name of a `CUresult`."""


class Bare:
    """Device 0's primary context is current inside `with`. `cuda.MemFree_v2(...)` calls `cuMemFree_v2`."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")

    def __enter__(self):
        self.Init(0)
        self.CtxPushCurrent_v2(self.new("DevicePrimaryCtxRetain", 0))
        return self

    def __exit__(self, *_):
        self.new("CtxPopCurrent_v2")

    def __getattr__(self, name):
        def call(*arguments):
            if status := self._library[f"cu{name}"](*arguments):
                words = ctypes.c_char_p()
                self._library.cuGetErrorName(status, byref(words))
                raise StatusError(words.value.decode().removeprefix("CUDA_ERROR_"))

        return call

    def new(self, name, *arguments):
        handle = c_void_p()
        getattr(self, name)(byref(handle), *arguments)
        return handle

    def library(self, text):
        return self.new("LibraryLoadData", text.encode(), None, None, 0, None, None, 0)

    def kernel(self, text):
        return self.new("LibraryGetKernel", self.library(text), b"test")

    def upload(self, array):
        address = self.new("MemAlloc_v2", c_size_t(max(array.nbytes, 1)))
        self.MemcpyHtoD_v2(address, array.tobytes(), c_size_t(array.nbytes))
        self.CtxSynchronize()
        return address

    def download(self, address, like):
        array = np.empty_like(like)
        self.MemcpyDtoH_v2(c_void_p(array.ctypes.data), address, c_size_t(array.nbytes))
        return array

    def launch(self, kernel, first, second, *, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=None):
        values = [c_uint64(first.value), c_uint64(second.value)]
        pointers = (c_void_p * 2)(*map(ctypes.addressof, values))
        self.LaunchKernel(kernel, *grid, *block, shared, stream, pointers, None)

    def run(self, body, rows, target="sm_75"):
        """One thread for each row. The result starts as zeros of the same shape and type."""
        if self.new("DeviceGetAttribute", _MAJOR_CAPABILITY, 0).value < int(target[3]):
            pytest.skip(f"needs {target}")
        kernel = self.kernel(kernel_text(body, rows[0].nbytes, target))
        result = self.upload(np.zeros_like(rows))
        self.launch(kernel, self.upload(rows), result, block=(len(rows), 1, 1), shared=rows.nbytes)
        return self.download(result, rows)
