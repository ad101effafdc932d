"""The GPUs that kernels are built for."""

from dataclasses import dataclass
from typing import Final, TypeAlias

from loopwright_runtime.target import InstructionSet, Target

WARP: Final = 32
MOST_THREADS_PER_BLOCK: Final = 1024
MOST_REGISTERS_PER_THREAD: Final = 255
REGISTERS_PER_MULTIPROCESSOR: Final = 1 << 16


@dataclass(frozen=True, slots=True)
class Architecture:
    """A compute capability, such as 90 for `sm_90`, and its limits."""

    capability: int
    shared_bytes_per_block: int
    threads_per_multiprocessor: int
    usual_multiprocessors: int
    """Those of its best-known chip, for a target that names no chip."""

    @property
    def name(self) -> str:
        return f"cuda:sm_{self.capability}"


ARCHITECTURES: Final = {
    architecture.name: architecture
    for architecture in (
        Architecture(75, 64 << 10, 1024, 40),
        Architecture(80, 163 << 10, 2048, 108),
        Architecture(86, 99 << 10, 1536, 72),
        Architecture(87, 163 << 10, 1536, 16),
        Architecture(89, 99 << 10, 1536, 128),
        Architecture(90, 227 << 10, 2048, 132),
        Architecture(100, 227 << 10, 2048, 148),
        Architecture(120, 99 << 10, 1536, 170),
    )
}


@dataclass(frozen=True, slots=True)
class GpuTarget:
    """Only `isa` and `launcher`, the processor that calls the driver, change the code that a schedule compiles to."""

    isa: Architecture
    launcher: InstructionSet
    multiprocessors: int
    chip: str = "generic"
    l2_bytes: int = 4 << 20
    device: int | None = None
    """Its number, if it is one of this machine's GPUs."""
    is_newer_than_isa: bool = False
    """That GPU then lacks the instructions that only `isa` has, and a search should not offer them."""

    @property
    def threads(self) -> int:
        """The processor's threads that a call uses."""
        return 1


AnyTarget: TypeAlias = Target | GpuTarget
