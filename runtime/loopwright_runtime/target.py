"""The machines that kernels are built for."""

from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """What code may assume of a machine. A kernel runs wherever its instruction set is present."""

    name: str
    triple: str
    llvm_cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    vector_registers: int


_X86_V3: Final = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2")
_X86_V4: Final = (*_X86_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

X86_64_V3: Final = InstructionSet("cpu:x86-64-v3", "x86_64-unknown-linux-gnu", "x86-64-v3", _X86_V3, 32, 16)
X86_64_V4: Final = InstructionSet("cpu:x86-64-v4", "x86_64-unknown-linux-gnu", "x86-64-v4", _X86_V4, 64, 32)
AARCH64: Final = InstructionSet("cpu:aarch64", "aarch64-unknown-linux-gnu", "generic", ("neon",), 16, 32)

INSTRUCTION_SETS: Final = {isa.name: isa for isa in (X86_64_V3, X86_64_V4, AARCH64)}


@dataclass(frozen=True, slots=True)
class Target:
    """An instruction set, a thread count, and what the tuner's model should know of the chip.

    Only `isa` and `threads` change the code that a schedule compiles to.
    """

    isa: InstructionSet
    threads: int
    chip: str = "generic"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
