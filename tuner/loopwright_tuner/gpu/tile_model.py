"""Ranks the ways to cut a stage into a tile for each block and a tile for each thread, with operands in shared memory.

The work is described by plain values, so that the many schedules of one search share each ranking.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import ceil, prod
from typing import Final, TypeAlias

from loopwright_compiler.ir.expr import Var
from loopwright_runtime.cuda.target import MOST_REGISTERS_PER_THREAD, REGISTERS_PER_MULTIPROCESSOR, WARP, GpuTarget
from loopwright_tuner.gpu import device
from loopwright_tuner.gpu.device import L2_BYTES_PER_CYCLE, VECTOR_BYTES, WARPS_ISSUED, ranked
from loopwright_tuner.gpu.reads import Footprint

Lengths: TypeAlias = tuple[tuple[Var, int], ...]

MOST_PADDING: Final = 1.5
"""How much larger than its box a layout may make an operand."""

_MOST_ACCUMULATORS: Final = 128
_MOST_PLAIN_POINTS: Final = 16
_THREADS_TO_KEEP_BUSY: Final = 512
_MOST_TURNS: Final = 12
_OTHER_REGISTERS: Final = 36
_CYCLES_PER_BARRIER: Final = 60
_CYCLES_TO_START: Final = 1500
_CHUNKS: Final = (16, 8, 32, 4, 2, 1)


@dataclass(frozen=True, slots=True)
class Operand:
    """If it is staged, `fill` is the instructions for an element, and its source runs along dimension `source`."""

    footprint: Footprint
    is_staged: bool
    fill: float = 0
    source: int = -1

    def fill_vector(self, box: list[int]) -> int:
        """The elements that a thread fetches at once. A window's box starts anywhere, and a vector must not."""
        short_steps = [step for _, step in self.footprint.steps[self.source] if step % 8]
        is_aligned = len(short_steps) <= 1 and not self.footprint.spreads[self.source]
        longest = VECTOR_BYTES // self.footprint.element_bytes if is_aligned else 1
        return max(n for n in (1, 2, 4, 8) if n <= longest and box[self.source] % n == 0)


@dataclass(frozen=True, slots=True)
class Work:
    """`axes` are in the result's order. The reduction has `windows`, which a step takes whole, and a `chunked` loop.

    `others` is the steps of its remaining loops, `words` the registers of one point's state, and `operations` the size
    of the code for one point: of its term, and of its epilogue.
    """

    axes: Lengths
    open_axes: frozenset[Var]
    windows: Lengths
    chunked: tuple[Var, int] | None
    others: int
    operands: tuple[Operand, ...]
    instructions: float
    operations: tuple[int, int]
    words: int
    result_bytes: int
    target: GpuTarget


@dataclass(frozen=True, slots=True)
class Tiling:
    """Each thread has a box of `points`, and each block a box of `threads`. One step takes `chunk` terms."""

    points: Lengths
    threads: Lengths
    chunk: int

    @property
    def thread_count(self) -> int:
        return prod(count for _, count in self.threads)

    @property
    def point_count(self) -> int:
        return prod(length for _, length in self.points)

    def of_thread(self, work: Work) -> dict[Var, int]:
        """The lengths of all loops in one step of one thread."""
        return dict(self.points) | dict(work.windows) | ({work.chunked[0]: self.chunk} if work.chunked else {})

    def of_block(self, work: Work) -> dict[Var, int]:
        lengths = self.of_thread(work)
        return lengths | {axis: lengths.get(axis, 1) * count for axis, count in self.threads}

    def shared_bytes(self, work: Work) -> int:
        lengths = self.of_block(work)
        staged = [operand.footprint for operand in work.operands if operand.is_staged]
        return sum(prod(footprint.box(lengths)) * footprint.element_bytes for footprint in staged)

    def steps(self, work: Work) -> int:
        return work.others * (ceil(work.chunked[1] / self.chunk) if work.chunked else 1)


def fits(work: Work, tiling: Tiling, stages: int = 1) -> bool:
    return MOST_PADDING * stages * tiling.shared_bytes(work) + 1024 <= device.shared_budget(work.target)


def leaves_room(work: Work, tiling: Tiling, stages: int) -> bool:
    """Whether shared memory holds enough such blocks to keep a multiprocessor busy."""
    share = work.target.isa.shared_bytes_per_block * max(tiling.thread_count, 2 * WARP) / _THREADS_TO_KEEP_BUSY
    return 1.1 * stages * tiling.shared_bytes(work) <= share


@lru_cache(maxsize=256)
def thread_tiles(work: Work) -> list[Lengths]:
    """Best first. Empty if no tile fits the device."""
    costs = {points: _cycles(work, best[0]) for points in _thread_tiles(work) if (best := tilings(work, points))}
    return ranked(costs) if costs else []


def _thread_tiles(work: Work) -> list[Lengths]:
    """Only the most promising are worth a search over blocks."""
    (last, width), *others = reversed(work.axes)
    tiles: list[Lengths] = [((last, length),) for length in _pieces(width if work.words else min(width, 4))]
    tiles += [((axis, height), *tile) for tile in tiles for axis, n in others for height in _pieces(n)[1:]]
    term, epilogue = work.operations
    most = _MOST_ACCUMULATORS // work.words if work.words else _MOST_PLAIN_POINTS
    by_size: dict[int, list[tuple[float, Lengths]]] = {}
    for tile in tiles:
        points = prod(length for _, length in tile)
        if points == 1 or (points <= most and points * (term + epilogue) <= device.MOST_UNROLLED):
            by_size.setdefault((points - 1).bit_length(), []).append((_loads(work, tile) / points, tile))
    # Small tiles are for work that cannot fill the device with larger ones.
    spare = prod(extent for _, extent in work.axes) // (work.target.multiprocessors * device.MOST_THREADS)
    least = min(spare.bit_length(), max(by_size)) - 3
    kept = [sorted(group, key=lambda entry: entry[0])[:3] for size, group in by_size.items() if not 0 < size < least]
    return [tile for group in kept for _, tile in group]


def _pieces(extent: int) -> list[int]:
    return [n for n in (1, 2, 4, 8, 16, 3, 6, 7) if n <= extent and (n.bit_count() == 1 or extent % n == 0)]


def _loads(work: Work, points: Lengths) -> float:
    """The cycles of shared memory or cache for a warp's step of the chunked loop."""
    lengths, cycles = dict(points) | dict(work.windows), 0.0
    for operand in work.operands:
        footprint = operand.footprint
        moves = [length for axis, length in points if footprint.moves_with(axis)]
        # A load of four words takes two cycles.
        each = 0.5 if any(length % 4 == 0 for length in moves) else 0.75 if any(n % 2 == 0 for n in moves) else 1
        cycles += footprint.distinct(lengths) * (each if operand.is_staged else 2) * max(footprint.element_bytes / 4, 1)
    return cycles


@lru_cache(maxsize=4096)
def tilings(work: Work, points: Lengths) -> list[Tiling]:
    """The boxes of threads for this thread tile, best first, each with a chunk that suits it."""
    costs, lengths = dict[Tiling, float](), _chunks(work)
    for threads in _thread_boxes(work, dict(points)):
        options = [Tiling(points, threads, chunk) for chunk in lengths]
        tiling = next((option for option in options if _is_light(work, option)), options[-1])
        if _is_allowed(work, tiling):
            costs[tiling] = _cycles(work, tiling)
    return ranked(costs, 6) if costs else []


def _is_light(work: Work, tiling: Tiling) -> bool:
    """Whether its fills suit a pipeline. Each of a thread's turns keeps an address in registers."""
    lengths = tiling.of_block(work)
    boxes = [(operand, operand.footprint.box(lengths)) for operand in work.operands if operand.is_staged]
    fetches = sum(prod(box) / operand.fill_vector(box) for operand, box in boxes)
    return fetches <= _MOST_TURNS * tiling.thread_count and leaves_room(work, tiling, stages=2)


def chunks(work: Work, tiling: Tiling) -> list[Tiling]:
    """The tiling with other chunks. A longer one saves barriers, but leaves less room for a pipeline."""
    options = [Tiling(tiling.points, tiling.threads, chunk) for chunk in _chunks(work, longer=True)]
    costs = {option: _cycles(work, option) for option in options if _is_allowed(work, option)}
    return [tiling, *ranked(costs | {tiling: _cycles(work, tiling)}, 4)]


def _chunks(work: Work, *, longer: bool = False) -> list[int]:
    if work.chunked is None:
        return [1]
    window, extent = prod(length for _, length in work.windows), work.chunked[1]
    lengths = [n for n in _CHUNKS if n == 1 or (n * window <= 80 and (longer or n <= 16))]
    return list(dict.fromkeys([min(length, extent) for length in lengths]))


def _thread_boxes(work: Work, points: dict[Var, int]) -> Iterator[Lengths]:
    """Threads spread over the axes of their own tile, and over the innermost others."""
    extents = dict(work.axes)
    others = [axis for axis in reversed(extents) if axis not in points]
    spread = [axis for axis in extents if axis in [*points, *others][:3]]
    counts: list[list[int]] = []
    for axis in spread:
        whole = ceil(extents[axis] / points.get(axis, 1))
        even = [n for n in range(2, min(whole, WARP) + 1) if whole % n == 0 and axis not in work.open_axes]
        counts.append(sorted({min(1 << power, whole) for power in range(8)}.union(even[-3:])))
    fewest = min(2 * WARP, prod(options[-1] for options in counts))
    for box in product(*counts):
        threads = prod(box)
        fills_warps = threads <= 2 * WARP or -threads % WARP <= threads // 7
        if threads == 1 or (fewest <= threads <= device.MOST_THREADS and fills_warps):
            yield tuple(zip(spread, box, strict=True))


def _registers(work: Work, tiling: Tiling) -> float:
    lengths = dict(tiling.points)
    fragments = sum(o.footprint.distinct(lengths) * max(o.footprint.element_bytes / 4, 1) for o in work.operands)
    if work.chunked is None:
        return _OTHER_REGISTERS + fragments
    return _OTHER_REGISTERS + tiling.point_count * work.words + 1.5 * fragments


def _is_allowed(work: Work, tiling: Tiling) -> bool:
    threads = ceil(tiling.thread_count / (4 * WARP)) * 4 * WARP
    most = min(MOST_REGISTERS_PER_THREAD, REGISTERS_PER_MULTIPROCESSOR / threads)
    in_flight = tiling.shared_bytes(work) / (4 * tiling.thread_count)
    # Nothing takes fewer registers than one point with all that a thread can have.
    is_least = tiling.point_count == 1 and most == MOST_REGISTERS_PER_THREAD
    return (is_least or _registers(work, tiling) + min(in_flight, 32) + 16 <= most) and fits(work, tiling)


def _cycles(work: Work, tiling: Tiling) -> float:
    block, target = tiling.of_block(work), work.target
    points, warps, steps = tiling.point_count, ceil(tiling.thread_count / WARP), tiling.steps(work)
    loads = _loads(work, tiling.points) * tiling.chunk * warps
    terms = points * prod(length for _, length in work.windows) * tiling.chunk
    issue, traffic = terms * work.instructions * warps + loads / 2, 0.0
    for operand in work.operands:
        box, size = operand.footprint.box(block), operand.footprint.element_bytes
        issue += prod(box) * operand.fill / WARP
        traffic += _traffic(prod(box) * size, box[operand.source] * size if box else VECTOR_BYTES)
    parts = sorted([issue / WARPS_ISSUED, loads, traffic / L2_BYTES_PER_CYCLE])
    written = prod(block.get(axis, 1) for axis, _ in work.axes) * work.result_bytes
    stores = _traffic(written, block[work.axes[-1][0]] * work.result_bytes) / L2_BYTES_PER_CYCLE
    stores *= 1 if tiling.points[-1][1].bit_count() == 1 else 3
    blocks = prod(ceil(extent / block.get(axis, 1)) for axis, extent in work.axes)
    rounds = ceil(blocks / target.multiprocessors)
    shared = tiling.shared_bytes(work) * min(steps, 2)
    resident = max(
        min(device.resident_blocks(target, tiling.thread_count, _registers(work, tiling), shared), rounds), 1
    )
    # Other warps fill the time that one waits, and other blocks the time that one spends at barriers.
    busy = (
        (parts[2] + 0.25 * (parts[0] + parts[1]))
        * (1 + 2 / (resident * warps))
        * max(WARPS_ISSUED / (resident * warps), 1)
    )
    waiting = (steps * _CYCLES_PER_BARRIER + _CYCLES_TO_START) / resident
    ends = [*work.axes, *([work.chunked] if work.chunked else [])]
    tails = sum(extent % block.get(axis, 1) != 0 for axis, extent in ends if axis not in work.open_axes)
    return rounds * (steps * busy + stores + waiting) * (1 + 0.08 * tails)


def _traffic(size: float, run: float) -> float:
    """Short runs of bytes use little of each line that they touch."""
    return size * (1 + 32 / run)
