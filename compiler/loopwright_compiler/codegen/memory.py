"""Vector loads and stores: the cheapest way to touch exactly the active lanes' elements."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from loopwright_compiler.codegen.text import Function, Value, integer, vector
from loopwright_runtime.target import InstructionSet

_MOST_SPANNED_VECTORS: Final = 4


class Mask(NamedTuple):
    """The active lanes: those that are `possible`, and for which `test` holds if there is one."""

    possible: tuple[bool, ...]
    test: Value | None = None

    @property
    def is_full(self) -> bool:
        return self.test is None and all(self.possible)

    def value(self, function: Function) -> Value:
        known = vector("i1", [str(lane).lower() for lane in self.possible])
        return (
            known
            if self.test is None
            else self.test
            if all(self.possible)
            else function.binary("and", self.test, known)
        )


@dataclass(frozen=True, slots=True)
class Address:
    """Lane `n` is at `base`, plus `offsets[n]` elements, plus lane `n` of `scattered` if there is that."""

    base: Value
    element: str
    size: int
    offsets: tuple[int, ...]
    scattered: Value | None = None


def has_masked_access(isa: InstructionSet, size: int) -> bool:
    return "avx512bw" in isa.features or ("avx2" in isa.features and size >= 4)


def dense_start(offsets: tuple[int, ...], possible: tuple[bool, ...]) -> int | None:
    """Where lane 0 would be, if the possible lanes lie side by side."""
    starts = {offset - lane for lane, offset in enumerate(offsets) if possible[lane]}
    return starts.pop() if len(starts) == 1 else None


def _pointers(function: Function, address: Address) -> Value:
    steps = vector("i64", address.offsets)
    steps = steps if address.scattered is None else function.binary("add", address.scattered, steps)
    return function.offset(address.base, address.element, steps)


def load(function: Function, address: Address, mask: Mask, isa: InstructionSet) -> Value:
    """Idle lanes get some value, never poison."""
    element, lanes = address.element, len(address.offsets)
    zeros = Value(element, lanes, "zeroinitializer")
    start = None if address.scattered else dense_start(address.offsets, mask.possible)
    if start is not None and mask.is_full:
        return function.load(element, lanes, function.offset(address.base, element, start), address.size)
    if start is not None and (mask.test or has_masked_access(isa, address.size)):
        pointer = function.offset(address.base, element, start)
        return function.intrinsic(f"masked.load.{zeros.suffix}.p0", zeros, pointer, mask.value(function), zeros)
    if mask.test or address.scattered:
        # Idle lanes read a slot on the stack. That needs no branch where the machine has no gather.
        pointers = _pointers(function, address)
        if not mask.is_full:
            spare = function.stack(element)
            function.store(Value(element, 0, "zeroinitializer"), spare, address.size)
            pointers = function.select(mask.value(function), pointers, function.splat(spare, lanes))
        everywhere = Mask((True,) * lanes).value(function)
        return function.intrinsic(f"masked.gather.{zeros.suffix}.{pointers.suffix}", zeros, pointers, everywhere, zeros)
    wanted = {lane: offset for lane, offset in enumerate(address.offsets) if mask.possible[lane]}
    span = max(wanted.values()) - min(wanted.values()) + 1
    if span <= _MOST_SPANNED_VECTORS * lanes:
        return _load_and_shuffle(function, address, wanted, min(1 << span.bit_length() - 1, lanes))
    result = zeros
    for lane, offset in wanted.items():
        item = function.load(element, 0, function.offset(address.base, element, offset), address.size)
        result = function.let(element, lanes, f"insertelement {result}, {item}, i32 {lane}")
    return result


def _load_and_shuffle(function: Function, address: Address, wanted: dict[int, int], width: int) -> Value:
    """All that lies between two elements of a buffer may be read. The last load steps back to stay in between."""
    lanes, end = len(address.offsets), max(wanted.values()) + 1
    result: Value | None = None
    while wanted:
        start = min(min(wanted.values()), end - width)
        here = {lane: offset - start for lane, offset in wanted.items() if offset < start + width}
        wanted = {lane: offset for lane, offset in wanted.items() if lane not in here}
        chunk = function.load(
            address.element, width, function.offset(address.base, address.element, start), address.size
        )
        placed = function.shuffle(chunk, [here.get(lane, 0) for lane in range(lanes)])
        result = (
            placed
            if result is None
            else function.shuffle(result, [lane + lanes * (lane in here) for lane in range(lanes)], placed)
        )
    assert result is not None
    return result


def store(function: Function, value: Value, address: Address, mask: Mask) -> None:
    element, lanes = address.element, len(address.offsets)
    start = None if address.scattered else dense_start(address.offsets, mask.possible)
    if start is not None and mask.test:
        pointer = function.offset(address.base, element, start)
        function.intrinsic(f"masked.store.{value.suffix}.p0", None, value, pointer, mask.value(function))
    elif mask.test or address.scattered:
        pointers = _pointers(function, address)
        function.intrinsic(
            f"masked.scatter.{value.suffix}.{pointers.suffix}", None, value, pointers, mask.value(function)
        )
    else:
        # Runs of neighbours go out in pieces whose lengths are powers of two. Masked stores are slow on AMD.
        lane = 0
        while lane < lanes:
            run = 0
            while (
                lane + run < lanes
                and mask.possible[lane + run]
                and address.offsets[lane + run] == address.offsets[lane] + run
            ):
                run += 1
            run = run if run in (0, lanes) else 1 << run.bit_length() - 1
            if run:
                piece = value if run == lanes else function.shuffle(value, range(lane, lane + run))
                piece = function.let(element, 0, f"extractelement {piece}, {integer(0)}") if run == 1 else piece
                function.store(piece, function.offset(address.base, element, address.offsets[lane]), address.size)
            lane += max(run, 1)
