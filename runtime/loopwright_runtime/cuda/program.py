"""A GPU artifact's launcher, linked into this process, and its PTX handed to the driver."""

import ctypes
import re
from collections.abc import Sequence
from typing import Final

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.device import Device, current_device, devices
from loopwright_runtime.cuda.driver import driver, show_version
from loopwright_runtime.cuda.target import ARCHITECTURES
from loopwright_runtime.errors import ArtifactError, DeviceError, TargetError
from loopwright_runtime.native import LinkedCode, SizedCode

_INVALID_VALUE: Final = 1
_Load: Final = ctypes.CFUNCTYPE(ctypes.c_int32)
_PTX_VERSION: Final = re.compile(r"^\.version (\d+)\.(\d+)", re.MULTILINE)


class GpuProgram(LinkedCode):
    """Raises `ArtifactError`, with what is missing, unless some GPU of this machine can run the artifact."""

    def __init__(self, artifact: Artifact) -> None:
        self.manifest = manifest = artifact.manifest
        if manifest.isa not in ARCHITECTURES:
            raise self._refusal("which this release does not know; upgrade Loopwright")
        try:
            best = max(devices(), key=lambda device: (self._suits(device), device.capability))
        except TargetError as error:
            raise self._refusal(f"and {error}") from None
        self._require_capability(best)
        if (needed := _oldest_driver(artifact.ptx or "")) > driver().version:
            raise self._refusal(
                f"and the NVIDIA driver is too old for its PTX: it supports CUDA {show_version(driver().version)},"
                f" not {show_version(needed)}; upgrade the driver"
            )
        super().__init__(artifact, None, ("load", "unload"))
        self.has_fault_record = manifest.has_fault_record
        self._loaded_on: set[int] = set()

    def load(self, device: Device) -> None:
        if device.ordinal in self._loaded_on:
            return
        self._require_capability(device)
        with device.current(), driver().apart_from_captures():
            if status := _Load(self.address("load"))():
                raise self.error(status)
        self._loaded_on.add(device.ordinal)

    def unload(self) -> None:
        """Only for an owner who knows that none of the kernel's work is waiting in a stream or held by a graph."""
        self._loaded_on.clear()
        if status := _Load(self.address("unload"))():
            raise self.error(status)

    def with_sizes(self, sizes: Sequence[int]) -> SizedCode:
        return SizedCode(self, sizes)

    def error(self, status: int, details: Sequence[int] = ()) -> Exception:
        if status == -_INVALID_VALUE and not (device := current_device()).runs_all_of(ARCHITECTURES[self.manifest.isa]):
            return self._refusal(f"and {device} has less shared memory; build it again with the target 'cuda'")
        if status < 0:
            return DeviceError(f"the kernel {self.manifest.name!r} failed: {driver().explain(-status)}")
        return super().error(status, details)

    def _suits(self, device: Device) -> bool:
        needed = ARCHITECTURES[self.manifest.isa].capability
        return device.capability == needed if self.manifest.architecture_specific else device.capability >= needed

    def _require_capability(self, device: Device) -> None:
        if device.capability < ARCHITECTURES[self.manifest.isa].capability:
            raise self._refusal(f"and {device} is older; build it again with the target 'cuda'")
        if not self._suits(device):
            raise self._refusal(f"with wgmma instructions, which {device} lacks; tune it again with the target 'cuda'")

    def _refusal(self, cause: str) -> ArtifactError:
        return ArtifactError(f"the kernel {self.manifest.name!r} was built for {self.manifest.isa}, {cause}")


_programs: Final[dict[str, GpuProgram]] = {}


def lasting_program(artifact: Artifact) -> GpuProgram:
    """One for each artifact, never unloaded: a stream or a graph may hold its work after every `Kernel` has gone."""
    return _programs.get(artifact.sha256) or _programs.setdefault(artifact.sha256, GpuProgram(artifact))


def _oldest_driver(ptx: str) -> int:
    """PTX 8.0 came with CUDA 12.0, and they rise together, except that 12.6 brought no new PTX."""
    if not (found := _PTX_VERSION.search(ptx)):
        return 0
    major, minor = map(int, found.groups())
    return 1000 * (major + 4) + 10 * (minor + (major == 8 and minor >= 6))
