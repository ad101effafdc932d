"""What this machine is, and what it can run."""

import math
import os
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Final

from loopwright_runtime.cuda.device import Device, current_device, numbered_device
from loopwright_runtime.cuda.target import ARCHITECTURES, AnyTarget, Architecture, GpuTarget
from loopwright_runtime.errors import ArtifactError, TargetError
from loopwright_runtime.jit import llvm
from loopwright_runtime.manifest import Manifest
from loopwright_runtime.target import AARCH64, INSTRUCTION_SETS, X86_64_V3, InstructionSet, Target

MAX_THREADS: Final = 1024
TARGET_NAMES: Final = ("cpu", *INSTRUCTION_SETS, "cuda", *ARCHITECTURES)


def host_target(threads: int | None = None) -> Target:
    """This machine, with its widest instruction set. `threads` defaults to all that the process may use."""
    runnable = runnable_instruction_sets()
    if not runnable:
        raise TargetError(
            f"this processor ({platform.machine()}, {chip_model()}) cannot run Loopwright's kernels, which need "
            f"x86-64 with AVX2 and FMA, or AArch64; to build for another machine, name its target: {X86_64_V3.name}"
        )
    return _on_this_chip(max(runnable, key=lambda isa: isa.vector_bytes), threads)


def device_target(device: Device, architecture: Architecture | None = None) -> GpuTarget:
    """One of this machine's GPUs, with its own architecture unless an older one is given."""
    isa = architecture or device.architecture
    if not device.runs_all_of(isa):
        raise TargetError(f"{device} cannot serve as {isa.name}; its own target is {device.architecture.name}")
    launcher = launcher_instruction_set()
    # Each chip has its own winners, and hosts of two kinds cannot load each other's.
    chip = f"{device.chip} (AArch64 host)" if launcher == AARCH64 else device.chip
    is_newer = device.capability > isa.capability
    return GpuTarget(isa, launcher, device.multiprocessors, chip, device.l2_bytes, device.ordinal, is_newer)


def resolve_target(name: str, threads: int | None = None) -> AnyTarget:
    """`cpu` and `cuda` are this machine.

    A named instruction set that this machine lacks stands for a generic chip. So does every named GPU architecture:
    looking for a device would start the driver, which is slow and does not survive `fork`.
    """
    if name == "cpu":
        return host_target(threads)
    if name in INSTRUCTION_SETS:
        isa = INSTRUCTION_SETS[name]
        is_here = isa in runnable_instruction_sets()
        return _on_this_chip(isa, threads) if is_here else Target(isa, _thread_count(threads))
    if name not in TARGET_NAMES:
        raise TargetError(f"unknown target {name!r}; choose one of {', '.join(TARGET_NAMES)}")
    if threads is not None and _thread_count(threads) != 1:
        raise TargetError(f"threads counts a processor's threads, and does not apply to {name}; leave it out")
    if name == "cuda":
        return device_target(current_device())
    architecture = ARCHITECTURES[name]
    return GpuTarget(architecture, launcher_instruction_set(), architecture.usual_multiprocessors)


def tuning_target(name: str, threads: int | None = None, device: int | None = None) -> AnyTarget:
    """As `resolve_target`, for kernels that will be timed here: a time means nothing unless the hardware is real."""
    if name == "cuda" and device is not None:
        name = numbered_device(device).architecture.name
    target, usable = resolve_target(name, threads), usable_threads()
    if isinstance(target, GpuTarget):
        return device_target(current_device() if device is None else numbered_device(device), target.isa)
    if device is not None:
        raise TargetError(f"device picks a GPU, and does not apply to {name}; leave it out, or use the target cuda")
    if target.threads > usable:
        raise TargetError(f"cannot tune for {target.threads} threads, since this process may use only {usable}")
    return target


def launcher_instruction_set() -> InstructionSet:
    """The narrowest for this kind of processor: a GPU kernel's host code gains nothing from wide vectors."""
    return AARCH64 if _is_native(AARCH64) else X86_64_V3


def runnable_instruction_sets() -> tuple[InstructionSet, ...]:
    return tuple(isa for isa in INSTRUCTION_SETS.values() if _is_native(isa) and not _missing(isa.features))


def require_runnable(manifest: Manifest) -> None:
    """Raise `ArtifactError` unless this machine has every instruction that the kernel may use."""
    isa = INSTRUCTION_SETS.get(manifest.launcher or manifest.isa)
    built_for, again = manifest.isa, "build it again with the target 'cpu'"
    if manifest.launcher:
        built_for += f" with host code for {manifest.launcher}"
        again = "build it again on this machine, where the same schedule gives the same PTX"
    if isa is None:
        cause = "which this release does not know; upgrade Loopwright"
    elif not _is_native(isa):
        cause = f"and this machine is {platform.machine()}; {again}"
    elif missing := _missing((*isa.features, *manifest.features)):
        cause = f"and this processor lacks {', '.join(missing)}; {again}"
    else:
        return
    raise ArtifactError(f"the kernel {manifest.name!r} was built for {built_for}, {cause}")


def usable_threads() -> int:
    """The least of the cores in the affinity mask, the cgroup's CPU quota and `LOOPWRIGHT_THREADS`."""
    limits = [
        MAX_THREADS,
        len(os.sched_getaffinity(os.getpid())),
        *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")),
    ]
    if setting := os.environ.get("LOOPWRIGHT_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise TargetError(f"LOOPWRIGHT_THREADS must be a whole number of at least 1, not {setting!r}")
        limits.append(int(setting))
    return min(limits)


def cgroup_quotas(membership: Path, mount: Path) -> Iterator[int]:
    """The CPU quotas, in whole cores, of the process's control groups and their ancestors (versions 1 and 2)."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for ancestor in (relative, *relative.parents):
            folder = mount / controllers / ancestor
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal():
                    # Round down: threads that outrun the quota are all stopped until the next period.
                    yield max(1, math.floor(int(quota) / int(period)))


@cache
def chip_model() -> str:
    """The processor's name and microarchitecture. Virtual machines often give one name to several generations."""
    fields = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    name = next((" ".join(value.split()) for key, _, value in fields if key.strip() == "model name"), "")
    microarchitecture: str = llvm().get_host_cpu_name()
    return f"{name} ({microarchitecture})" if name else microarchitecture


def _on_this_chip(isa: InstructionSet, threads: int | None) -> Target:
    generic = Target(isa, _thread_count(threads))
    caches = _data_cache_bytes()
    return Target(isa, generic.threads, chip_model(), caches.get(1, generic.l1_bytes), caches.get(2, generic.l2_bytes))


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return usable_threads()
    if isinstance(threads, bool) or not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise TargetError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return threads


def _is_native(isa: InstructionSet) -> bool:
    return platform.system() == "Linux" and isa.triple.startswith(f"{platform.machine()}-")


def _missing(features: Iterable[str]) -> list[str]:
    return sorted(set(features) - _features())


@cache
def _features() -> frozenset[str]:
    """What both the processor and the operating system support. Every AArch64 machine has the baseline."""
    baseline = AARCH64.features if _is_native(AARCH64) else ()
    return frozenset([*baseline, *(name for name, present in llvm().get_host_cpu_features().items() if present)])


@cache
def _data_cache_bytes() -> dict[int, int]:
    sizes = {}
    for folder in Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cache").glob("index*"):
        level, kibibytes = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and level.isdecimal() and kibibytes.isdecimal() and int(kibibytes):
            sizes[int(level)] = int(kibibytes) << 10
    return sizes


def _read(path: Path) -> str:
    """Containers and sandboxes hide some of the kernel's files."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
