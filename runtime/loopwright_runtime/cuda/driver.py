"""NVIDIA's driver, `libcuda.so.1`, through ctypes."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from functools import cache
from typing import Any, Final

from loopwright_runtime.errors import DeviceError, TargetError

LEGACY_STREAM: Final = 1
PER_THREAD_STREAM: Final = 2

OLDEST_VERSION: Final = 12_000
"""CUDA 12.0 brought libraries of kernels that belong to no one context."""

_LIBRARY: Final = "libcuda.so.1"
_NOT_INITIALIZED: Final = 3
_NO_DEVICE: Final = 100
_RELAXED_CAPTURE: Final = 2
_EVENT_WITHOUT_TIMING: Final = 2
_NON_BLOCKING_STREAM: Final = 1
_POINTER_CONTEXT: Final = 1

_OneInteger: Final = c_int * 1
_OneId: Final = c_uint64 * 1

# cuda.h maps some names to `_v2` symbols. The plain ones still exist, and take 32-bit addresses.
_PARAMETERS: Final[dict[str, tuple[Any, ...]]] = {
    "cuCtxGetId": (c_void_p, POINTER(c_uint64)),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuInit": (c_uint,),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_uint8, c_size_t, c_void_p),
    "cuPointerGetAttribute": (POINTER(c_uint64), c_int, c_uint64),  # A narrower answer fills the low bytes.
    "cuPointerGetAttributes": (c_uint, POINTER(c_int), POINTER(c_void_p), c_uint64),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
}

FORKED: Final = (
    "CUDA does not work in a process that was forked after its parent first used it; start processes by 'spawn', or"
    " load GPU kernels only after the fork"
)
_BROKEN: Final = (
    "this or an earlier kernel faulted, and CUDA no longer works in this process; compute-sanitizer can find which"
)
_ADVICE: Final = {
    2: "free some of the GPU's memory",
    _NOT_INITIALIZED: FORKED,
    34: "the libcuda.so.1 that was found is the toolkit's stub; take its folder out of LD_LIBRARY_PATH",
    222: "the driver is too old for this kernel's PTX; upgrade it",
    **dict.fromkeys((700, 714, 715, 716, 717, 718, 719), _BROKEN),
}


class NoGpuError(TargetError):
    """This machine has no driver or no GPU, as opposed to one that does not work."""


class Driver:
    """The driver, started. Raises `TargetError`, with what is missing, on a machine that has no usable one."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY, ctypes.RTLD_GLOBAL)  # Launchers link to its symbols.
        except OSError as error:
            raise NoGpuError(f"no NVIDIA driver is installed ({error})") from None
        self._functions: dict[str, Any] = {}
        self.is_inherited = False
        """Whether this process is a fork of the one that started the driver."""
        status = self.function("cuInit")(0)
        if status == _NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            hidden = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
            raise NoGpuError(f"the NVIDIA driver finds no GPU{hidden}")
        if status:
            raise TargetError(f"the NVIDIA driver cannot start: {self.explain(status)}")
        self.version = self.get("cuDriverGetVersion")
        if self.version < OLDEST_VERSION:
            raise TargetError(
                f"the NVIDIA driver is too old: it supports CUDA {show_version(self.version)}, and Loopwright needs"
                f" {show_version(OLDEST_VERSION)}; upgrade it"
            )
        # Calls of kernels ask these, and they never block: so they keep the GIL, and convert no arguments.
        self._get_device = ctypes.PYFUNCTYPE(c_int)(("cuCtxGetDevice", self._library))
        self._get_context_id = ctypes.PYFUNCTYPE(c_int)(("cuCtxGetId", self._library))
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_inherited", True))

    def function(self, name: str) -> Any:
        """It returns a `CUresult`, unchecked."""
        if name not in self._functions:
            self._functions[name] = ctypes.CFUNCTYPE(c_int, *_PARAMETERS[name])((name, self._library))
        return self._functions[name]

    def call(self, name: str, *arguments: object) -> None:
        if self.is_inherited:
            raise DeviceError(FORKED)
        if status := self.function(name)(*arguments):
            raise DeviceError(f"{name.removesuffix('_v2')} failed: {self.explain(status)}")

    def get(self, name: str, *arguments: object) -> int:
        """Call a function that answers through its first parameter."""
        answer = _PARAMETERS[name][0]._type_()
        self.call(name, answer, *arguments)
        return int(answer.value or 0)

    def explain(self, status: int) -> str:
        name, meaning = c_char_p(), c_char_p()
        self.function("cuGetErrorName")(status, name)
        self.function("cuGetErrorString")(status, meaning)
        text = (
            f"{meaning.value.decode()} ({name.value.decode()})" if name.value and meaning.value else f"error {status}"
        )
        return f"{text}; {_ADVICE[status]}" if status in _ADVICE else text

    def current_device(self) -> int | None:
        """The handle of the device of this thread's context, if it has one."""
        handle = _OneInteger()
        return None if self.is_inherited or self._get_device(handle) else handle[0]

    def context_id(self, context: int | None = None) -> int:
        """Of this thread's context, unless one is given. Unlike a handle, it is never used again for another."""
        answer = _OneId()
        if context or self._get_context_id(None, answer):
            self.call("cuCtxGetId", context, answer)
        return int(answer[0])

    @contextmanager
    def inside(self, context: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.function("cuCtxPopCurrent_v2")(c_void_p())

    def context_of(self, address: int) -> int | None:
        """The context that owns this memory, if any does."""
        context = c_void_p()
        self.call("cuPointerGetAttributes", 1, c_int(_POINTER_CONTEXT), c_void_p(ctypes.addressof(context)), address)
        return context.value

    @contextmanager
    def private_stream(self) -> Iterator[int]:
        """Waiting for it waits for no other stream, and spoils no capture."""
        with self.apart_from_captures():
            stream = self.get("cuStreamCreate", _NON_BLOCKING_STREAM)
            try:
                yield stream
            finally:
                self.function("cuStreamDestroy_v2")(stream)

    def is_capturing(self, stream: int) -> bool:
        if stream <= LEGACY_STREAM:  # It cannot be captured.
            return False
        state = _OneInteger()
        self.call("cuStreamIsCapturing", stream, state)
        return bool(state[0])

    def order(self, earlier: int, later: int) -> None:
        """Make one stream's future work wait for all that another has been given so far."""
        event = self.get("cuEventCreate", _EVENT_WITHOUT_TIMING)
        try:
            self.call("cuEventRecord", event, earlier)
            self.call("cuStreamWaitEvent", later, event, 0)
        finally:
            self.function("cuEventDestroy_v2")(event)

    def wait(self, stream: int) -> None:
        with self.apart_from_captures():
            self.call("cuStreamSynchronize", stream)

    @contextmanager
    def apart_from_captures(self) -> Iterator[None]:
        """While a stream is captured, the driver forbids every thread to allocate, free or wait, outside this."""
        mode = c_int(_RELAXED_CAPTURE)
        self.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.function("cuThreadExchangeStreamCaptureMode")(mode)


@cache
def driver() -> Driver:
    return Driver()


def show_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
