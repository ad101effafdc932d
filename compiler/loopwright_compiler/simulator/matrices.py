"""Products and `ldmatrix`. Each runs in a frame with a lane for every slot of every thread, slot by slot."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir.expr import Expr, Load, Var
from loopwright_compiler.ir.matrix import COLUMN, ROW, TERM, Descriptor, LoadMatrices, Product
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.fragments import Role, described_bytes, layout, loaded_elements
from loopwright_compiler.simulator.frame import THREAD, Evaluator, Execute, Frame
from loopwright_compiler.simulator.gpu import BATCH, BLOCK, WARP
from loopwright_compiler.simulator.memory import Memory
from loopwright_compiler.simulator.provenance import Sample, sample
from loopwright_runtime.dtypes import F32

_AXES: Final[dict[Role, tuple[Var, Var]]] = {"total": (ROW, COLUMN), "left": (ROW, TERM), "right": (TERM, COLUMN)}


def _slots(frame: Frame, count: int) -> Frame:
    return frame.pick(np.arange(count * frame.size) % frame.size)


def _peek(memory: Memory, positions: Array) -> Sample:
    return Sample(memory.data[positions], memory.marks_at(positions), ~memory.holds(positions))


def _shared(frame: Frame, load: Load, reader: str) -> Memory:
    memory = frame.memories[load.buffer]
    if memory.owner != BLOCK or load.dtype.bytes != 2:
        raise SimulationError(f"{reader} reads {memory.name}, which is not shared memory of 16-bit elements")
    return memory


def _require_inside(memory: Memory, offsets: Array, reader: str) -> None:
    if offsets.max() >= memory.size:
        raise SimulationError(f"{reader} reads {memory.name} out of bounds: the shape is {list(memory.shape)}")


class _Fragment:
    """Some of each thread's own elements, in parts that lie in one buffer each."""

    def __init__(self, loads: Sequence[Load], evaluator: Evaluator) -> None:
        buffers = dict.fromkeys([load.buffer for load in loads])
        slots = {buffer: [n for n, load in enumerate(loads) if load.buffer is buffer] for buffer in buffers}
        self._parts = [
            (buffer, np.array(mine), evaluator([index for n in mine for index in loads[n].children]))
            for buffer, mine in slots.items()
        ]

    def locate(self, frame: Frame, verb: str) -> list[tuple[Frame, Array, Memory, Array]]:
        """Each part's frame, the lanes that it has in the whole fragment's, its memory and its positions."""
        found = []
        for buffer, slots, place in self._parts:
            memory, inner, indices = frame.memories[buffer], _slots(frame, len(slots)), place(frame)
            if memory.owner != THREAD:
                raise SimulationError(f"{memory.name} is used as a fragment, but is not a thread's own")
            if any(type(index) is ndarray for index in indices):
                table = np.array([frame.spread(index) for index in indices])
            else:
                table = np.repeat(np.array(indices, np.int64), frame.size)
            table = table.reshape(len(slots), len(indices) // len(slots), frame.size)
            positions = memory.locate(inner, [axis.ravel() for axis in table.transpose(1, 0, 2)], verb)
            found.append((inner, (slots[:, None] * frame.size + np.arange(frame.size)).ravel(), memory, positions))
        return found


def load_matrices(statement: LoadMatrices, evaluator: Evaluator) -> Execute:
    count, place = len(statement.targets), evaluator(statement.row.children)
    targets = _Fragment(statement.targets, evaluator)
    giver, column = loaded_elements(count // 2, statement.is_transposed)

    def run(frame: Frame) -> None:
        warps, memory = frame[BATCH].count_teams(frame, WARP, "ldmatrix"), _shared(frame, statement.row, "ldmatrix")
        if count not in (2, 4, 8) or any(target.dtype is not statement.row.dtype for target in statement.targets):
            raise SimulationError(f"ldmatrix cannot fill these {count} targets from {memory.name}")
        givers = frame.pick(np.flatnonzero(np.arange(frame.size) % WARP < 4 * count))
        rows = givers.spread(memory.locate(givers, place(givers), "read"))
        for row in rows[rows % memory.size % 8 > 0][:1]:
            raise memory.error(row, "starts a row of ldmatrix, but is not aligned to 16 bytes")
        _require_inside(memory, rows % memory.size + 7, "ldmatrix")
        sources = (rows.reshape(warps, -1)[:, giver] + column).transpose(1, 0, 2).ravel()
        memory.note_read(_slots(frame, count), sources)
        loaded = _peek(memory, sources)
        for inner, lanes, target, positions in targets.locate(frame, "written"):
            target.note_write(inner, positions)
            target.put(positions, loaded.values[lanes], loaded.is_missing[lanes])
            if target.marks is not None:
                target.marks[positions] = loaded.marks[lanes]

    return run


class _Matrix:
    """One of a product's three, as it is meant and as it is fed."""

    def __init__(self, product: Product, role: Role, evaluator: Evaluator) -> None:
        self._instruction, self._role, self._layout = product.instruction, role, layout(product.instruction, role)
        meaning: Expr = getattr(product, role)
        self._meaning, self._place = evaluator([meaning]), evaluator(product.total.children)
        self._total, self._dtype = product.total.buffer, meaning.dtype
        self._feed: tuple[Load, ...] | Descriptor | None = getattr(product.feeds, role) if product.feeds else None
        self._deliver: Callable[[Frame, Frame], Sample]
        if isinstance(self._feed, Descriptor):
            self._start, self._deliver = evaluator(self._feed.start.children), self._described
        elif self._feed is not None:
            self._fragment, self._deliver = _Fragment(self._feed, evaluator), self._held

    def elements(self, frame: Frame) -> Frame:
        down, across, _ = self._layout
        inner, teams = _slots(frame, len(down)), frame.size // self._instruction.threads
        for axis, table in zip(_AXES[self._role], (down, across), strict=True):
            inner[axis] = np.tile(table, teams).ravel()
        return inner

    def operand(self, frame: Frame) -> Sample:
        inner = self.elements(frame)
        meant = sample(inner, self._meaning, is_seen=self._feed is None)
        if self._feed is None:
            return meant
        self._require_suitable()
        given = self._deliver(frame, inner)
        ours, theirs = given.values.astype(np.float32), meant.values.astype(np.float32)
        is_equal = ~given.is_missing & ((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        self._require(inner, (given.marks == meant.marks) & (is_equal | meant.is_missing))
        return given

    def totals(self, frame: Frame) -> tuple[Memory, Array]:
        memory, inner = frame.memories[self._total], self.elements(frame)
        positions = inner.spread(memory.locate(inner, self._place(inner), "written"))
        if self._feed is not None:
            self._require_suitable()
            for _, lanes, fed, places in self._fragment.locate(frame, "written"):
                self._require(inner.pick(lanes), (places == positions[lanes]) & (fed is memory))
        ordered = np.sort(positions.reshape(-1, frame.size), axis=0)
        for position in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
            raise memory.error(position, "stands for two totals of one product")
        if self._feed is not None and self._instruction.is_asynchronous:
            frame[BATCH].products.use_registers(inner, memory, positions, self._instruction.columns)
        else:
            memory.note_write(inner, positions, is_kept=True)
        return memory, positions

    def gathered(self, dealt: Array) -> Array:
        """A matrix for each team."""
        down, across, shape = self._layout
        parts = dealt.reshape(len(down), -1, self._instruction.threads).transpose(1, 0, 2)
        matrices = np.empty((len(parts), *shape), dealt.dtype)
        matrices[:, down, across] = parts
        return matrices

    def dealt(self, matrices: Array) -> Array:
        return matrices[:, self._layout.down, self._layout.across].transpose(1, 0, 2).ravel()

    def _held(self, frame: Frame, elements: Frame) -> Sample:
        given = Sample(*[np.empty(elements.size, kind) for kind in (self._dtype.numpy, np.uint64, bool)])
        for inner, lanes, memory, positions in self._fragment.locate(frame, "read"):
            if self._instruction.is_asynchronous:
                frame[BATCH].products.use_registers(inner, memory, positions, 0)
            else:
                memory.note_read(inner, positions)
            for whole, part in zip(given, _peek(memory, positions), strict=True):
                whole[lanes] = part
        return given

    def _described(self, frame: Frame, elements: Frame) -> Sample:
        assert isinstance(self._feed, Descriptor)
        name = self._instruction.name
        memory = _shared(frame, self._feed.start, name)
        starts = frame.spread(memory.locate(frame, self._start(frame), "read"))
        if np.any(np.diff(starts.reshape(-1, self._instruction.threads))):
            raise SimulationError(f"the threads of a team give {name} different descriptors of {memory.name}")
        block, start = np.divmod(starts[elements.chosen], memory.size)
        line = elements[ROW if self._role == "left" else COLUMN]
        offsets = described_bytes(self._feed, 2 * start, line, elements[TERM]) // 2
        _require_inside(memory, offsets, name)
        positions = block * memory.size + offsets
        memory.note_use(elements, positions)
        frame[BATCH].products.use_shared(elements, memory, positions)
        return _peek(memory, positions)

    def _require_suitable(self) -> None:
        feed, is_asynchronous = self._feed, self._instruction.is_asynchronous
        if isinstance(feed, Descriptor):
            suits = is_asynchronous and self._role != "total" and feed.start.dtype is self._dtype
        else:
            assert feed is not None
            suits = len(feed) == len(self._layout.down) and all(load.dtype is self._dtype for load in feed)
            suits &= not (is_asynchronous and self._role == "right")
        if not suits:
            raise SimulationError(f"{self._instruction.name} cannot take its {self._role} matrix in the form given")

    def _require(self, elements: Frame, is_right: Array) -> None:
        if not is_right.all():
            place = ", ".join([f"{axis.label} {elements[axis][np.argmin(is_right)]}" for axis in _AXES[self._role]])
            raise SimulationError(f"{self._instruction.name} is fed the wrong element of its {self._role} at {place}")


def product(statement: Product, evaluator: Evaluator) -> Execute:
    instruction = statement.instruction
    total, left, right = [_Matrix(statement, role, evaluator) for role in _AXES]
    kind = statement.left.dtype
    is_typed = statement.total.dtype is F32 and kind is statement.right.dtype and kind.is_float and kind.bytes == 2

    def run(frame: Frame) -> None:
        frame[BATCH].count_teams(frame, instruction.threads, instruction.name)
        if not is_typed:
            raise SimulationError(f"{instruction.name} takes two operands of one 16-bit float type, and f32 totals")
        rows, columns = left.operand(frame), right.operand(frame)
        memory, positions = total.totals(frame)
        sums = left.gathered(rows.values.astype(np.float64)) @ right.gathered(columns.values.astype(np.float64))
        is_missing = ~memory.holds(positions)
        if rows.is_missing.any() or columns.is_missing.any():
            lost_rows, lost_columns = left.gathered(rows.is_missing), right.gathered(columns.is_missing)
            is_missing |= total.dealt(
                np.logical_or(lost_rows.any(2, keepdims=True), lost_columns.any(1, keepdims=True))
            )
        memory.put(positions, memory.data[positions] + total.dealt(sums), is_missing)

    return run
