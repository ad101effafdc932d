"""What the model knows of a GPU: its limits, and roughly its rates. Times are in cycles of one multiprocessor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final, TypeVar

from loopwright_runtime.cuda.target import REGISTERS_PER_MULTIPROCESSOR, WARP, GpuTarget

_Option = TypeVar("_Option")

VECTOR_BYTES: Final = 16
LINE_BYTES: Final = 128
"""What shared memory or the first cache hands a warp in a cycle."""
WARPS_ISSUED: Final = 4
MEMORY_BYTES_PER_CYCLE: Final = 13
L2_BYTES_PER_CYCLE: Final = 32
MOST_THREADS: Final = 512
"""Half of what a block may have, which leaves each thread 128 registers."""
MOST_UNROLLED: Final = 4000
"""Operations in a loop's body. More would overflow the instruction cache, and be slow to compile."""

_BANK_BYTES: Final = 4
_MOST_RESIDENT_BLOCKS: Final = 16
_SHARED_BYTES_TO_REDUCE: Final = 8 << 10


def shared_budget(target: GpuTarget) -> int:
    """The bytes that a launch's stages may take, beside what reductions across threads need."""
    return target.isa.shared_bytes_per_block - _SHARED_BYTES_TO_REDUCE


def resident_blocks(target: GpuTarget, threads: int, registers: float, shared_bytes: float) -> int:
    """How many blocks a multiprocessor holds at once."""
    whole_warps = -(-threads // WARP) * WARP
    return int(
        min(
            target.isa.threads_per_multiprocessor / whole_warps,
            REGISTERS_PER_MULTIPROCESSOR / (whole_warps * registers),
            target.isa.shared_bytes_per_block / max(shared_bytes, 1),
            _MOST_RESIDENT_BLOCKS,
        )
    )


def waves(target: GpuTarget, threads: float) -> float:
    """How many times over these threads would fill the device."""
    return threads / (target.multiprocessors * target.isa.threads_per_multiprocessor)


def bank_cycles(addresses: Sequence[int], width: int) -> int:
    """The cycles for a warp whose threads each touch `width` bytes of shared memory, from these addresses."""
    together = min(LINE_BYTES // width, WARP)
    cycles = 0
    for first in range(0, len(addresses), together):
        words = {address // _BANK_BYTES for address in addresses[first : first + together]}
        cycles += max(Counter([word % WARP for word in words]).values())
    return cycles


def ranked(costs: Mapping[_Option, float], most: int = 8) -> list[_Option]:
    """The cheapest options, without those that are hopeless."""
    limit = 3 * min(costs.values())
    return [option for option in sorted(costs, key=costs.__getitem__) if costs[option] <= limit][:most]
