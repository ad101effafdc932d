"""This machine's GPUs."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Final

from loopwright_runtime.cuda.driver import FORKED, driver
from loopwright_runtime.cuda.target import ARCHITECTURES, Architecture
from loopwright_runtime.errors import TargetError

# Values of `CUdevice_attribute`.
_MULTIPROCESSORS: Final = 16
_L2_BYTES: Final = 38
_MAJOR: Final = 75
_MINOR: Final = 76
_SHARED_BYTES_PER_BLOCK: Final = 97


@dataclass(frozen=True)
class Device:
    ordinal: int
    """Its number among the visible devices, as in PyTorch's `cuda:1`."""
    handle: int
    chip: str
    capability: int
    multiprocessors: int
    l2_bytes: int
    shared_bytes_per_block: int

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.chip}, sm_{self.capability})"

    @property
    def architecture(self) -> Architecture:
        """The newest one whose every kernel runs here. Raises `TargetError` if there is none."""
        if not (safe := list(filter(self.runs_all_of, ARCHITECTURES.values()))):
            raise TargetError(f"{self} is too old: the oldest that Loopwright supports is {next(iter(ARCHITECTURES))}")
        return max(safe, key=lambda architecture: architecture.capability)

    def runs_all_of(self, architecture: Architecture) -> bool:
        """Newer devices compile older PTX, but some have less shared memory."""
        return (
            architecture.capability <= self.capability
            and architecture.shared_bytes_per_block <= self.shared_bytes_per_block
        )

    @cached_property
    def primary_context(self) -> int:
        """The context that PyTorch and CuPy use too. It is never released."""
        return driver().get("cuDevicePrimaryCtxRetain", self.handle)

    def is_current(self) -> bool:
        return driver().current_device() == self.handle

    def current(self) -> AbstractContextManager[None]:
        """Work in this thread's context if that is on this device, and else in the primary one."""
        return nullcontext() if self.is_current() else driver().inside(self.primary_context)


def devices() -> tuple[Device, ...]:
    """At least one. Raises `TargetError`, with what is missing, if there is none to use. It makes no context."""
    if driver().is_inherited:
        raise TargetError(FORKED)
    return _devices()


def current_device() -> Device:
    """The device of this thread's context, or else the first."""
    found, handle = devices(), driver().current_device()
    return next((device for device in found if device.handle == handle), found[0])


def numbered_device(number: int) -> Device:
    found = devices()
    if type(number) is not int or not 0 <= number < len(found):
        raise TargetError(f"there is no GPU {number!r}; this machine has {', '.join(map(str, found))}")
    return found[number]


@cache
def _devices() -> tuple[Device, ...]:
    if not (count := driver().get("cuDeviceGetCount")):
        raise TargetError("the NVIDIA driver finds no GPU")
    return tuple(map(_describe, range(count)))


def _describe(ordinal: int) -> Device:
    handle, name = driver().get("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    driver().call("cuDeviceGetName", name, len(name), handle)
    major, minor, *limits = (
        driver().get("cuDeviceGetAttribute", attribute, handle)
        for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _L2_BYTES, _SHARED_BYTES_PER_BLOCK)
    )
    return Device(ordinal, handle, name.value.decode(errors="replace"), 10 * major + minor, *limits)
