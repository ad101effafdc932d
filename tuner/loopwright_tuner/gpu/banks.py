"""Ranks arrangements of a warp, and layouts in shared memory, by following one warp through the banks."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_runtime.cuda.target import WARP
from loopwright_tuner.gpu.device import LINE_BYTES, VECTOR_BYTES, bank_cycles, ranked
from loopwright_tuner.gpu.tile_model import MOST_PADDING, Operand, Tiling, Work

_CHUNKS_IN_A_LINE: Final = LINE_BYTES // VECTOR_BYTES


@dataclass(frozen=True, slots=True)
class Warp:
    """Along the last axis a warp is `across` threads wide, and a thread's points lie in `virtual` pieces."""

    across: int
    virtual: int = 1


@dataclass(frozen=True, slots=True)
class Layout:
    """Dimension `last` is stored innermost, in rows that are `pad` longer, or swizzled anew every `swizzle` rows."""

    last: int
    pad: int = 0
    swizzle: int = 0

    def position(self, indices: list[int], box: list[int], chunk: int) -> int:
        """Where an element lies, if a swizzle moves `chunk` of them together."""
        row, column = 0, indices[self.last]
        for n in moved_last(len(box), self.last)[:-1]:
            row = row * box[n] + indices[n]
        if self.swizzle:
            ways = gcd(box[self.last] // chunk, _CHUNKS_IN_A_LINE)
            key = row // max(self.swizzle, _CHUNKS_IN_A_LINE // ways) % ways
            column = (column // chunk ^ key) * chunk + column % chunk
        return row * (box[self.last] + self.pad) + column


def moved_last(rank: int, last: int) -> list[int]:
    return [*[n for n in range(rank) if n != last], last]


def thread_order(tiling: Tiling, warp: Warp) -> list[tuple[Var, int]]:
    """The digits of a thread's number, slowest first."""
    *others, (last, count) = tiling.threads
    tiled = dict(tiling.points)
    return [(last, count // warp.across), *sorted(others, key=lambda entry: entry[0] in tiled), (last, warp.across)]


@lru_cache(maxsize=1024)
def warps(work: Work, tiling: Tiling) -> list[Warp]:
    count, width = tiling.threads[-1][1], tiling.points[-1][1]
    widths = [n for n in range(count, 0, -1) if count % n == 0 and (n <= WARP or n == count)]
    pieces = [1, width // 4] if width % 8 == 0 and count > 1 else [1]
    staged = [operand for operand in work.operands if operand.is_staged]
    # Stores, and the loads that are not staged, take a cycle for each line that they touch.
    direct = tiling.point_count * (1 + tiling.steps(work) * tiling.chunk * (len(staged) < len(work.operands)) / 8)
    costs: dict[Warp, float] = {}
    for warp in [Warp(across, virtual) for virtual in pieces for across in widths]:
        banks = sum(min(_layout_cycles(work, tiling, warp, operand).values()) for operand in staged)
        piece = width // warp.virtual * work.result_bytes
        lines = max(piece / VECTOR_BYTES, 1) + LINE_BYTES / (warp.across * piece)
        costs[warp] = tiling.steps(work) * banks + direct * lines
    return ranked(costs, 5)


def layouts(work: Work, tiling: Tiling, warp: Warp, operand: Operand) -> list[Layout]:
    return ranked(_layout_cycles(work, tiling, warp, operand), 5)


def _layouts(operand: Operand, tiling: Tiling, box: list[int]) -> list[Layout]:
    """Rows run along an axis of the thread's tile, or as in the source."""
    footprint, points = operand.footprint, dict(tiling.points)
    chunk = VECTOR_BYTES // footprint.element_bytes
    tiled = [n for n, steps in enumerate(footprint.steps) if any(loop in points for loop, _ in steps)]
    options: list[Layout] = []
    for last in dict.fromkeys([*reversed(tiled), operand.source]):
        row, to_align = box[last], -box[last] % chunk
        pads = dict.fromkeys([0, to_align, to_align + chunk, max(chunk // 4, 1)])
        options += [Layout(last, pad) for pad in pads if row + pad <= MOST_PADDING * row]
        if row % (2 * chunk) == 0 and row < prod(box):
            options += [Layout(last, swizzle=rows) for rows in dict.fromkeys([1, *points.values()])]
    return options


@lru_cache(maxsize=4096)
def _layout_cycles(work: Work, tiling: Tiling, warp: Warp, operand: Operand) -> dict[Layout, float]:
    """The cycles of shared memory that one warp takes in a step, to fill its share and to read."""
    footprint, own, (axis, width) = operand.footprint, tiling.of_thread(work), tiling.points[-1]
    own[axis], pieces = width // warp.virtual, warp.virtual if footprint.moves_with(axis) else 1
    box, size = footprint.box(tiling.of_block(work)), footprint.element_bytes
    threads = range(min(tiling.thread_count, WARP))
    places = [_first_point(tiling, warp, thread) for thread in threads]
    reading = [[int(sum(s * place.get(loop, 0) for loop, s in steps)) for steps in footprint.steps] for place in places]
    vector, source = operand.fill_vector(box), moved_last(len(box), operand.source)
    filling = [_digits(thread * vector, box, source) for thread in threads]
    costs: dict[Layout, float] = {}
    for layout in _layouts(operand, tiling, box):
        last, row, chunk = layout.last, box[layout.last] + layout.pad, VECTOR_BYTES // size
        reads, fills = [[size * layout.position(at, box, chunk) for at in each] for each in (reading, filling)]
        read = _widest(min(chunk, footprint.box(own)[last]), row, reads, size)
        stored = _widest(vector if last == operand.source else 1, row, fills, size)
        loads = pieces * footprint.distinct(own) / read
        cycles = loads * (0.5 + bank_cycles(reads, read * size) / max(read * size / 8, 1))
        # Values that are read ahead of their term wait in registers.
        cycles *= 1 if read == 1 or any(loop in dict(tiling.points) for loop, _ in footprint.steps[last]) else 1.25
        cycles += prod(box) / (tiling.thread_count * stored) * (0.5 + bank_cycles(fills, stored * size))
        # Under a swizzle, a term's address is no longer a constant away from the last one's.
        costs[layout] = cycles * (1 + 0.02 * layout.pad / box[last]) + bool(layout.swizzle) * 0.6 * loads
    return costs


def _widest(most: int, row: int, addresses: list[int], size: int) -> int:
    """The elements that one aligned instruction can move."""
    lengths = [n for n in (1, 2, 4, 8, 16) if n <= most and row % n == 0]
    return max(n for n in lengths if all(address % (n * size) == 0 for address in addresses))


def _first_point(tiling: Tiling, warp: Warp, thread: int) -> dict[Var, int]:
    place, scale = dict[Var, int](), dict(tiling.points)
    scale[tiling.points[-1][0]] //= warp.virtual
    for axis, count in reversed(thread_order(tiling, warp)):
        thread, digit = divmod(thread, count)
        place[axis] = place.get(axis, 0) + digit * scale.get(axis, 1)
        scale[axis] = scale.get(axis, 1) * count
    return place


def _digits(position: int, extents: list[int], order: list[int]) -> list[int]:
    digits = [0] * len(extents)
    for n in reversed(order):
        position, digits[n] = divmod(position, extents[n])
    return digits
