"""A launch's blocks, several at a time, with each thread as a lane."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Final

import numpy as np

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.ir.stmt import BLOCK_INDICES, THREAD_INDICES
from loopwright_compiler.lower.gpu.limits import MOST_LOCAL_BYTES, MOST_THREADS_ALONG_Z
from loopwright_compiler.simulator.bulk import Transfers
from loopwright_compiler.simulator.copies import Copies
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.frame import THREAD, Frame, Value
from loopwright_compiler.simulator.hazards import Products
from loopwright_compiler.simulator.memory import Memory
from loopwright_compiler.simulator.races import ERA, Watch
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK

WARP: Final = 32
MOST_BLOCKS_ALONG_X: Final = 2**31 - 1
MOST_SHARED_BYTES: Final = 227 << 10

_LANES_AT_ONCE: Final = 8192
_BYTES_AT_ONCE: Final = 32 << 20

# Keys of a launch's frames: the batch, and the lane's block, which like its THREAD is numbered within that batch.
BATCH: Final = "the launch"
BLOCK: Final = "the block"


def require_within_limits(grid: Sequence[int], block: Sequence[int], shared: Mapping[str, int], local: int) -> None:
    """`shared` gives the bytes of each buffer in a block, and `local` those of a thread."""
    if min(*grid, *block) < 1:
        raise SimulationError(f"a launch of {tuple(grid)} blocks of {tuple(block)} threads is empty")
    for needed, limit, what in (
        (math.prod(block), MOST_THREADS_PER_BLOCK, f"threads in a block of {tuple(block)}"),
        (block[2], MOST_THREADS_ALONG_Z, "threads along threadIdx.z"),
        (grid[0], MOST_BLOCKS_ALONG_X, "blocks along blockIdx.x"),
        (sum(shared.values()), MOST_SHARED_BYTES, f"bytes of shared memory in a block, for {', '.join(shared)}"),
        (local, MOST_LOCAL_BYTES, "bytes of local memory in a thread"),
    ):
        if needed > limit:
            raise SimulationError(f"a launch needs {needed:,} {what}, and a GPU's limit is {limit:,}")


def _coordinates(number: Value, shape: Sequence[int]) -> tuple[Value, ...]:
    """x, y and z, of which x runs fastest."""
    x, y, z = shape
    return number % x if x > 1 else 0, number // x % y if y > 1 else 0, number // (x * y) if z > 1 else 0


class Batch:
    """The blocks that run in step with each other. Each has an era of its own, which a barrier ends."""

    def __init__(self, grid: Sequence[int], block: Sequence[int], numbers: range, era: int) -> None:
        self._grid, self._block, self._numbers = grid, block, numbers
        self.threads = math.prod(block)
        self.lanes = len(numbers) * self.threads
        self._stamps, self.next_era = np.zeros(self.lanes, np.int64), era
        self._shared: dict[Buffer, Memory] = {}
        self.copies, self.products = Copies(self.lanes, THREAD), Products(self.lanes, THREAD)
        self.transfers = Transfers(self.products)

    def frame(self, host: Frame) -> Frame:
        frame = Frame(host.memories, self.lanes, host)
        frame[BATCH], frame[THREAD] = self, np.arange(self.lanes)
        frame[BLOCK], thread = np.divmod(frame[THREAD], self.threads)
        if len(self._numbers) == 1:
            frame[BLOCK] = 0
        frame.update(zip(BLOCK_INDICES, _coordinates(frame[BLOCK] + self._numbers.start, self._grid), strict=True))
        frame.update(zip(THREAD_INDICES, _coordinates(thread, self._block), strict=True))
        self.synchronize(frame)
        return frame

    def require_whole_blocks(self, frame: Frame, meeting: str) -> None:
        if frame.size < self.lanes:
            arrived = np.bincount(frame[THREAD] // self.threads)
            for block in np.flatnonzero(arrived % self.threads)[:1]:
                raise SimulationError(
                    f"only {arrived[block]} of the {self.threads} threads of block"
                    f" {_coordinates(self._numbers[block], self._grid)} reach {meeting}"
                )

    def count_teams(self, frame: Frame, members: int, meeting: str) -> int:
        """The hardware makes a team of each run of so many threads, and all or none of them must be here."""
        threads = frame[THREAD]
        if frame.size % members == 0:
            teams = threads.reshape(-1, members)
            firsts = teams[:, :1] % self.threads
            is_placed = (firsts % members == 0) & (firsts + members <= self.threads)
            if np.all(is_placed & (teams - teams[:, :1] == np.arange(members))):
                return len(teams)
        raise SimulationError(f"only part of a team of {members} threads reaches {meeting}")

    def guard(self, memory: Memory) -> None:
        """Asynchronous products will use it."""
        if memory.owner == BLOCK:
            self.products.guard_shared(memory, watch_threads(memory, self._block))
        else:
            self.products.guard_registers(memory)

    def synchronize(self, frame: Frame) -> None:
        self.require_whole_blocks(frame, "a barrier")
        threads = frame[THREAD]
        self._stamps[threads] = (self.next_era + frame[BLOCK]) * ERA + threads % self.threads
        self.next_era += len(self._numbers)

    def shared(self, frame: Frame, buffer: Buffer, shape: tuple[int, ...]) -> Memory:
        """Each entry to an allocation finds it unwritten, but a slow thread may still be at the last one's contents."""
        memory = self._shared.get(buffer)
        if memory is None or memory.shape != shape:
            memory = self._shared[buffer] = Memory.fresh(buffer, shape, len(self._numbers), BLOCK)
            memory.watches = (watch_threads(memory, self._block),)
        assert memory.written is not None
        memory.written.reshape(len(self._numbers), memory.size)[np.unique(frame[BLOCK])] = False
        return memory

    def thread_stamp(self, frame: Frame) -> Value:
        return self._stamps[frame[THREAD]]

    def block_stamp(self, frame: Frame) -> Value:
        return ERA + self._numbers.start + frame[BLOCK]

    def teams(self, frame: Frame, axes: Sequence[Var]) -> Array:
        """The frame's lanes, with a row for each set of threads that differ only in `axes`."""
        lanes = np.arange(frame.size).reshape(-1, *self._block[::-1])
        across = sorted({3 - THREAD_INDICES.index(axis) for axis in axes})
        members = math.prod([lanes.shape[axis] for axis in across])
        return np.moveaxis(lanes, across, range(-len(across), 0)).reshape(-1, members)


def batches(grid: Sequence[int], block: Sequence[int], bytes_per_block: int) -> Iterator[Batch]:
    blocks, era = math.prod(grid), 1
    step = max(1, min(_LANES_AT_ONCE // math.prod(block), _BYTES_AT_ONCE // max(1, bytes_per_block)))
    for first in range(0, blocks, step):
        batch = Batch(grid, block, range(first, min(first + step, blocks)), era)
        yield batch
        era = batch.next_era


_batch_of: Final[Callable[[Frame], Batch]] = itemgetter(BATCH)


def watch_threads(memory: Memory, block: Sequence[int]) -> Watch:
    return Watch(
        len(memory.data),
        lambda frame: _batch_of(frame).thread_stamp(frame),
        "threads, with no barrier in between",
        lambda number: f"thread {_coordinates(number, block)}",
    )


def watch_blocks(memory: Memory, grid: Sequence[int]) -> Watch:
    return Watch(
        len(memory.data),
        lambda frame: _batch_of(frame).block_stamp(frame),
        "blocks",
        lambda number: f"block {_coordinates(number, grid)}",
    )
