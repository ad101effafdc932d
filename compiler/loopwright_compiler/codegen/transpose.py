"""Turns the strided loads of neighbouring statements into loads of rows, and shuffles.

A vector that runs down a column costs a load and an insertion for each lane. Four columns side by side cost one load
for each lane, and two shuffles for each column.
"""

from collections.abc import Iterator, Sequence
from typing import Final

from loopwright_compiler.codegen.lanes import Storage, Vector
from loopwright_compiler.codegen.memory import Address
from loopwright_compiler.codegen.text import Function, Value
from loopwright_compiler.ir.expr import ZERO, Buffer, Const, Expr, Load
from loopwright_compiler.ir.stmt import Lanes, Stmt, stored_values
from loopwright_compiler.ir.walk import sure_nodes

_SHUFFLE_BYTES: Final = 16
"""Shuffles are cheap within pieces of a register that are this long."""

_FEWEST_COLUMNS: Final = 4


class Neighbours:
    """The statements of one block, and the loads that they are sure to make in every lane."""

    def __init__(self, parts: Sequence[Stmt]) -> None:
        self._parts = parts
        self._columns: dict[tuple[Buffer, Vector], set[tuple[Expr, tuple[int, ...]]]] = {}

    def run_around(self, load: Load, storage: Storage, lanes: Vector) -> range | None:
        """The distances from this load to the columns that can be loaded along with it."""
        size, width = load.buffer.dtype.bytes, lanes.width
        same, known, rest = lanes.separate(storage.position(load.children))
        length = min(_SHUFFLE_BYTES // size, width)
        is_strided = len(set(known)) == width and max(known) - min(known) >= length * (width - 1)
        if (
            rest is not ZERO
            or not is_strided
            or width & width - 1
            or length < min(_FEWEST_COLUMNS, _SHUFFLE_BYTES // size)
        ):
            return None
        if (load.buffer, lanes) not in self._columns:
            self._columns[load.buffer, lanes] = set(self._loaded(load.buffer, storage, lanes))
        columns = self._columns[load.buffer, lanes]

        def has(distance: int) -> bool:
            return (same, tuple([offset + distance for offset in known])) in columns

        first = 0
        while has(first - 1):
            first -= 1
        # Runs are counted from the first column, and the last steps back if it has to.
        start = first + -first // length * length
        while start > max(first, -length + 1) and not has(start + length - 1):
            start -= 1
        run = range(start, start + length)
        return run if all(map(has, run)) else None

    def _loaded(self, buffer: Buffer, storage: Storage, lanes: Vector) -> Iterator[tuple[Expr, tuple[int, ...]]]:
        active = max([lane + 1 for lane, is_on in enumerate(lanes.mask.possible) if is_on])
        for part in self._parts:
            match part:
                case Lanes(lanes.variable, lanes.width, Const(count), body) if count >= active:
                    for load in _certain_loads(body, buffer):
                        same, known, rest = lanes.separate(storage.position(load.children))
                        if rest is ZERO and not same.from_data:
                            yield same, known


def _certain_loads(body: Stmt, buffer: Buffer) -> Iterator[Expr]:
    return sure_nodes(
        stored_values(body),
        lambda expr: buffer in expr.buffers,
        lambda expr: isinstance(expr, Load) and expr.buffer is buffer,
    )


def load_columns(function: Function, address: Address, possible: tuple[bool, ...], run: range) -> list[Value]:
    """The vector at each distance in `run` from the address. An idle lane repeats an active one."""
    length, spare = len(run), address.offsets[possible.index(True)]
    starts = [(offset if is_on else spare) + run.start for offset, is_on in zip(address.offsets, possible, strict=True)]
    rows = [
        function.load(address.element, length, function.offset(address.base, address.element, start), address.size)
        for start in starts
    ]
    vectors = [_joined(function, rows[first::length]) for first in range(length)]
    width, half = len(starts), length // 2
    for _ in range(length.bit_length() - 1):
        vectors = [
            function.shuffle(
                vectors[pair],
                [lane - lane % length + side + lane % length // 2 + lane % 2 * width for lane in range(width)],
                vectors[pair + half],
            )
            for pair in range(half)
            for side in (0, half)
        ]
    return vectors


def _joined(function: Function, pieces: list[Value]) -> Value:
    while len(pieces) > 1:
        pieces = [function.shuffle(a, range(2 * a.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]
