"""Bulk copies, barriers in shared memory, and producers, each at the pace that shows the most faults.

A copy starts as early as it may and lands as late: when someone awaits its phase. A producer runs on until it has to
wait, and again as soon as it can. So a slot that is released too early is read while its next copy is in flight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from loopwright_compiler.ir.bulk import LONGEST_SIDE, MOST_DIMENSIONS, ROW_ALIGNMENT, TensorMap
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.frame import THREAD, Frame
from loopwright_compiler.simulator.hazards import Products
from loopwright_compiler.simulator.memory import Memory
from loopwright_compiler.simulator.races import Watch


class Place(NamedTuple):
    memory: Memory
    position: int

    def error(self, cause: str) -> SimulationError:
        return self.memory.error(self.position, cause)


class Transfer(NamedTuple):
    """One block's copy of a box, whose first element is at `corner` in the `source`."""

    target: Place
    source: Memory
    corner: Sequence[int]
    extents: Sequence[int]
    map: TensorMap


@dataclass(slots=True)
class _Barrier:
    """The present phase still lacks `missing` arrivals and the bytes of its `flights`."""

    arrivals: int
    missing: int
    phase: int = 0
    announced: int = 0
    flights: list[tuple[Memory, Array]] = field(default_factory=list)


class Transfers:
    """Those of some blocks. A producer is a generator, which gives the barrier that holds it whenever it must wait."""

    def __init__(self, products: Products) -> None:
        self._products = products
        self._barriers: dict[Place, _Barrier] = {}
        self._producers: dict[int, Iterator[Place]] = {}
        self._held: dict[int, Place | None] = {}
        self._targets: list[Memory] = []
        self.is_apart = False
        """Whether it is a producer that is running."""

    def initialize(self, place: Place, arrivals: int) -> None:
        self._barriers[place] = _Barrier(arrivals, arrivals)

    def fence(self, frame: Frame) -> None:
        """Only now are these threads' reads over for a copy, so a barrier must still come between."""
        for memory in self._targets:
            if not memory.unfenced:
                continue
            threads, positions = map(np.concatenate, zip(*memory.unfenced, strict=True))
            ends = np.isin(threads, frame[THREAD])
            memory.note_use(frame.pick(np.searchsorted(frame[THREAD], threads[ends])), positions[ends])
            memory.unfenced = [] if ends.all() else [(threads[~ends], positions[~ends])]

    def _require_fenced(self, memory: Memory, positions: Array) -> None:
        if memory.unfenced is None:
            memory.unfenced = []
            self._targets.append(memory)
        for _, read in memory.unfenced:
            for position in read[(read >= positions.min()) & (read <= positions.max())][:1]:
                raise memory.error(position, "is overwritten by a bulk copy with no fence since a thread read it")

    def start_producer(self, block: int, producer: Iterator[Place]) -> None:
        self._producers[block] = producer
        self._resume(block)

    def wait(self, block: int, place: Place, parity: int) -> None:
        if not self.is_past(place, parity):
            held = self._held.get(block)
            raise self._deadlock(place, "the block", f", and the producer waits for {held.memory.name}" if held else "")

    def release(self, block: int, place: Place, warps: int) -> None:
        self._arrive(place, warps)
        self._resume(block)

    def require_finished(self) -> None:
        for held in filter(None, self._held.values()):
            raise self._deadlock(held, "the producer", ", and the other threads have ended")

    def _deadlock(self, place: Place, waiter: str, also: str) -> SimulationError:
        barrier = self._barriers[place]
        lacks = f"{barrier.missing} of its {barrier.arrivals} arrivals"
        return place.error(f"holds {waiter} for ever: a deadlock, since its phase {barrier.phase} lacks {lacks}{also}")

    def _resume(self, block: int) -> None:
        self.is_apart = True
        self._held[block] = next(self._producers.get(block, iter(())), None)
        self.is_apart = False

    def _arrive(self, place: Place, count: int) -> _Barrier:
        barrier = self._barriers[place]
        if count > barrier.missing:
            raise place.error(f"gets more than {barrier.arrivals} arrivals before phase {barrier.phase} is awaited")
        barrier.missing -= count
        return barrier

    def is_past(self, place: Place, parity: int) -> bool:
        barrier = self._barriers[place]
        if parity not in (0, 1):
            raise place.error(f"is awaited with the parity {parity}")
        if barrier.phase % 2 == parity and not barrier.missing:
            self._end_phase(place, barrier)
        elif not barrier.missing:
            raise place.error(f"is awaited with the wrong parity: its phase {barrier.phase} may have ended, or not")
        return self._barriers[place].phase % 2 != parity

    def _end_phase(self, place: Place, barrier: _Barrier) -> None:
        brought = sum(len(positions) * memory.data.itemsize for memory, positions in barrier.flights)
        if brought != barrier.announced:
            outcome = "a deadlock" if brought < barrier.announced else "it may end too early"
            raise place.error(f"expects {barrier.announced} bytes in a phase whose copies bring {brought}: {outcome}")
        for memory, positions in barrier.flights:
            assert memory.in_flight is not None
            memory.in_flight[positions] = False
            self._products.make_visible(memory, positions)
        self._barriers[place] = _Barrier(barrier.arrivals, barrier.arrivals, barrier.phase + 1)

    def load(self, frame: Frame, place: Place, size: int, transfers: Sequence[Transfer]) -> None:
        """The frame is the first thread of a block."""
        barrier = self._arrive(place, 1)
        barrier.announced += size
        for transfer in transfers:
            _require_possible(transfer)
            memory, positions = transfer.target.memory, _targets(transfer)
            if self.is_apart:  # The block's barriers say nothing of a producer.
                memory.watches = tuple([guard for guard in memory.watches if not isinstance(guard, Watch)])
            memory.note_write(frame.pick(np.zeros(len(positions), np.int64)), positions)
            self._require_fenced(memory, positions)
            memory.put(positions, *_values(transfer))
            if memory.in_flight is None:
                memory.in_flight = np.zeros(len(memory.data), bool)
            memory.in_flight[positions] = True
            barrier.flights.append((memory, positions))


def _require_possible(transfer: Transfer) -> None:
    (memory, position), source, sides = transfer.target, transfer.source, transfer.map.sides
    size, swizzle = source.data.itemsize, transfer.map.swizzle_bytes
    first, row = position % memory.size, sides[-1] * size
    for is_right, fault in (
        (memory.owner is not None and source.owner is None, "does not go from global to shared memory"),
        (memory.data.dtype == source.data.dtype, "changes the type"),
        (len(sides) == len(source.shape) <= MOST_DIMENSIONS, f"has {len(sides)} dimensions"),
        (min(sides) >= 1 and max(sides) <= LONGEST_SIDE and row % ROW_ALIGNMENT == 0, f"has a box of {list(sides)}"),
        (swizzle == 0 or swizzle == row in (32, 64, 128), f"swizzles rows of {row} bytes by {swizzle}"),
        (transfer.corner[-1] * size % ROW_ALIGNMENT == 0, f"starts at element {transfer.corner[-1]} of a row"),
        (first * size % 128 == 0, "is not aligned to 128 bytes"),
        (first + prod(sides) <= memory.size, f"ends out of bounds: the shape is {list(memory.shape)}"),
        (all(np.less_equal(transfer.extents, source.shape)), f"may read outside its shape, {list(source.shape)}"),
    ):
        if not is_right:
            raise transfer.target.error(f"starts a bulk copy from {source.name} that {fault}")


def _targets(transfer: Transfer) -> Array:
    """A swizzle changes bits 4 to 6 of an address by bits 7 to 9, as many of them as a row has chunks for."""
    (memory, position), size, swizzle = transfer.target, transfer.source.data.itemsize, transfer.map.swizzle_bytes
    block, first = divmod(position, memory.size)
    addresses = (first + np.arange(prod(transfer.map.sides))) * size
    if swizzle:
        addresses ^= (addresses >> 7 & swizzle // 16 - 1) << 4
    return block * memory.size + addresses // size


def _values(transfer: Transfer) -> tuple[Array, Array]:
    """The box's elements, and which of them hold no value."""
    source, sides = transfer.source, transfer.map.sides
    indices = np.indices(sides).reshape(len(sides), -1) + np.array(transfer.corner)[:, None]
    is_inside = ((indices >= 0) & (indices < np.array(transfer.extents)[:, None])).all(axis=0)
    values, is_missing = np.zeros(len(is_inside), source.data.dtype), np.zeros(len(is_inside), bool)
    if is_inside.any():
        positions = np.ravel_multi_index(tuple(indices[:, is_inside]), source.shape)
        values[is_inside], is_missing[is_inside] = source.data[positions], ~source.holds(positions)
    return values, is_missing
