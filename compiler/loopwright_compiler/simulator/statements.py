"""Turns statements into closures that run in a frame."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import assert_never

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Expr, Load
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.stmt import (
    Allocate,
    AllReduce,
    Barrier,
    Block,
    Commit,
    Copy,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Prefetch,
    Produce,
    Stmt,
    Store,
    Wait,
    statements,
)
from loopwright_compiler.simulator import gpu, intrinsics, signals
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.expressions import evaluator
from loopwright_compiler.simulator.footprint import (
    MatrixBuffers,
    allocation_chains,
    contested_buffers,
    matrix_buffers,
    written_buffers,
)
from loopwright_compiler.simulator.frame import THREAD, Execute, Frame, Stray, Value
from loopwright_compiler.simulator.gpu import BATCH, BLOCK, Batch
from loopwright_compiler.simulator.memory import Memory, watching
from loopwright_compiler.simulator.provenance import carrying
from loopwright_compiler.simulator.races import ERA, Watch


@dataclass(frozen=True, slots=True)
class Interpreter:
    in_launch: bool = False
    matrices: MatrixBuffers = field(default_factory=MatrixBuffers)

    def evaluator(self, roots: Sequence[Expr]) -> Callable[[Frame], list[Value]]:
        return evaluator(roots, self.executor)

    def executor(self, statement: Stmt) -> Execute:
        match statement:
            case Store(writes) if any(write.buffer in self.matrices.carriers for write in writes):
                return carrying(statement, self._store(statement), self.evaluator)
            case Store():
                return self._store(statement)
            case Prefetch():
                return self._prefetch(statement)
            case Block():
                return self._block(statement)
            case If():
                return self._branch(statement)
            case For():
                return self._loop(statement)
            case Lanes():
                return self._lanes(statement)
            case Let():
                return self._let(statement)
            case Allocate():
                return self._allocate(statement)
            case Produce(_, body, "apart"):
                return signals.apart(body, self.evaluator, self.executor)
            case Produce():
                return self._produce(statement)
            case Launch():
                return self._launch(statement)
            case Barrier():
                return lambda frame: frame[BATCH].synchronize(frame)
            case AllReduce():
                return self._all_reduce(statement)
            case Copy():
                return self._copy(statement)
            case Commit():
                return lambda frame: frame[BATCH].copies.commit(frame)
            case Wait(pending):
                return lambda frame: frame[BATCH].copies.wait(frame, pending)
            case Intrinsic():
                return intrinsics.executor(statement, self.evaluator)
            case _:
                assert_never(statement)

    def _store(self, store: Store) -> Execute:
        roots: list[Expr] = []
        writes: list[tuple[Buffer, int, int]] = []
        for write in store.writes:
            writes.append((write.buffer, len(roots), len(roots) + len(write.indices)))
            roots += [*write.indices, write.value]
        evaluate, spoil = self.evaluator(roots), self._spoiler(store)

        def run(frame: Frame) -> None:
            values = evaluate(frame)
            if frame.spare is not None:
                spoil(frame)
            for buffer, first, last in writes:
                frame.memories[buffer].store(frame, values[first:last], values[last])

        if not store.is_speculative:
            return run
        places = [(write.buffer, self.evaluator(write.indices)) for write in store.writes]

        def speculate(frame: Frame) -> None:
            inner, tainted = frame.speculating()
            run(inner)
            if tainted.any():
                spoilt = frame.pick(tainted.nonzero()[0])
                for buffer, place in places:
                    frame.memories[buffer].spoil(spoilt, place(spoilt))

        return speculate

    def _prefetch(self, prefetch: Prefetch) -> Execute:
        """Only the reads in its indices can go wrong."""
        evaluate = self.evaluator([index for index in prefetch.indices if index.buffers])

        def run(frame: Frame) -> None:
            evaluate(frame)

        return run

    def _spoiler(self, store: Store) -> Execute:
        """Native code writes whole vectors of registers, whatever the count of lanes."""
        targets: dict[int, Callable[[Frame], list[Value]]] = {}

        def spoil(frame: Frame) -> None:
            for number, write in enumerate(store.writes):
                memory, spare = frame.memories[write.buffer], frame.spare
                if memory.in_registers and spare is not None:
                    if self.in_launch:
                        spare = spare.pick(np.isin(spare[THREAD], frame[THREAD]).nonzero()[0])
                    if number not in targets:
                        targets[number] = self.evaluator(write.indices)
                    memory.spoil(spare, targets[number](spare))

        return spoil

    def _copy(self, copy: Copy) -> Execute:
        target, source = copy.target, copy.source
        zero = build.constant(0, source.buffer.dtype)
        loads = [Load(source.buffer, source.element(step)) for step in range(source.length)]
        elements = [
            self.evaluator([*target.element(step), build.select(copy.condition, load, zero)])
            for step, load in zip(range(target.length), loads, strict=True)
        ]

        def run(frame: Frame) -> None:
            memory = frame.memories[target.buffer]
            if memory.owner != BLOCK or frame.memories[source.buffer].owner is not None:
                raise SimulationError(f"{source.buffer.name} to {memory.name} is no copy from global to shared memory")
            for element in elements:
                *indices, value = element(frame)
                frame[BATCH].copies.start(frame, memory, indices, value)

        return run

    def _block(self, block: Block) -> Execute:
        parts = list(map(self.executor, block.statements))

        def run(frame: Frame) -> None:
            for part in parts:
                part(frame)

        return run

    def _branch(self, branch: If) -> Execute:
        evaluate = self.evaluator([branch.condition])
        then, otherwise = self.executor(branch.then), self.executor(branch.otherwise)

        def run(frame: Frame) -> None:
            (holds,) = evaluate(frame)
            count = np.count_nonzero(holds) if type(holds) is ndarray else frame.size if holds else 0
            if count == frame.size:
                then(frame)
            elif count == 0:
                otherwise(frame)
            else:
                then(frame.pick(holds.nonzero()[0]))
                otherwise(frame.pick((~holds).nonzero()[0]))

        return run

    def _loop(self, loop: For) -> Execute:
        variable, bounds, body = loop.variable, self.evaluator([loop.start, loop.stop]), self.executor(loop.body)

        def run(frame: Frame) -> None:
            start, stop = bounds(frame)
            if type(start) is not ndarray and type(stop) is not ndarray:
                for frame[variable] in range(start, stop):
                    body(frame)
                return
            # Each lane has its own bounds, and drops out when it has taken all its steps.
            counts, taken = stop - start, 0
            for count in np.unique(counts[counts > 0]).tolist():
                lanes = (counts >= count).nonzero()[0]
                inner, first = frame.pick(lanes), start[lanes] if type(start) is ndarray else start
                for step in range(taken, count):
                    inner[variable] = first + step
                    body(inner)
                taken = count

        if loop.kind != "parallel":
            return run
        written = written_buffers(loop.body)

        def run_watched(frame: Frame) -> None:
            start, _ = bounds(frame)
            with watching(_watches(frame, written, loop, int(np.min(start)), "the steps of a parallel loop")):
                run(frame)

        return run_watched

    def _lanes(self, lanes: Lanes) -> Execute:
        variable, width, contested = lanes.variable, lanes.width, contested_buffers(lanes)
        evaluate, body, numbers = self.evaluator([lanes.count]), self.executor(lanes.body), np.arange(lanes.width)

        def vector(frame: Frame, is_chosen: Value) -> Frame:
            chosen, lane = np.broadcast_to(is_chosen, (frame.size, width)).nonzero()
            inner = frame.pick(chosen)
            inner[variable] = lane
            return inner

        def run(frame: Frame) -> None:
            (count,) = evaluate(frame)
            most = count if type(count) is int else int(count.max())
            if most > width:
                raise SimulationError(f"the vector loop {variable.label} has {most} steps, but only {width} lanes")
            if most <= 0:
                return
            if self.in_launch or frame.size > 1:
                is_active = numbers < frame.spread(count)[:, None]
                inner = vector(frame, is_active)
                inner.spare = vector(frame, ~is_active) if inner.size < is_active.size else None
            else:
                inner = Frame(frame.memories, most, frame)
                inner[variable] = numbers[:most]
                if most < width:
                    inner.spare = Frame(frame.memories, width - most, frame)
                    inner.spare[variable] = numbers[most:]
            if contested:
                with watching(_watches(frame, contested, lanes, 0, "vector lanes")):
                    body(inner)
            else:
                body(inner)

        return run

    def _let(self, let: Let) -> Execute:
        variable, evaluate, body = let.variable, self.evaluator([let.value, let.stop]), self.executor(let.body)
        stray = Stray(variable.label)

        def run(frame: Frame) -> None:
            value, stop = evaluate(frame)
            frame[variable], outside = value, (value < 0) | (value >= stop)
            if np.count_nonzero(outside) if type(outside) is ndarray else outside:
                frame = Frame(frame.memories, frame.size, frame)
                frame[stray], frame[stray, "stop"], frame.strays = value, stop, (*frame.strays, stray)
            body(frame)

        return run

    def _allocate(self, allocate: Allocate) -> Execute:
        buffer, scope = allocate.buffer, allocate.scope
        evaluate, body = self.evaluator(allocate.shape), self.executor(allocate.body)
        is_carrier, is_guarded = buffer in self.matrices.carriers, buffer in self.matrices.asynchronous

        def run(frame: Frame) -> None:
            shape = tuple(evaluate(frame))
            if not self.in_launch:
                memory = Memory.fresh(buffer, shape)
            elif scope == "shared":
                memory = frame[BATCH].shared(frame, buffer, shape)
            elif scope == "global":
                raise SimulationError(f"{buffer.name} is allocated in global memory inside a launch")
            else:
                memory = Memory.fresh(buffer, shape, frame[BATCH].lanes, THREAD)
            memory.in_registers = scope == "register"
            if is_carrier and scope != "shared":
                memory.marks = np.zeros(len(memory.data), np.uint64)
            if is_guarded:
                frame[BATCH].guard(memory)
            frame.memories[buffer] = memory
            body(frame)
            if is_guarded:
                frame[BATCH].products.release(memory)
            frame.memories.pop(buffer).require_landed(frame)

        return run

    def _produce(self, produce: Produce) -> Execute:
        body = self.executor(produce.body)

        def run(frame: Frame) -> None:
            try:
                body(frame)
            except SimulationError as error:
                error.stage = error.stage or produce.stage
                raise

        return run

    def _launch(self, launch: Launch) -> Execute:
        shapes, written = self.evaluator([*launch.grid, *launch.block]), written_buffers(launch.body)
        body = replace(self, in_launch=True, matrices=matrix_buffers(launch.body)).executor(launch.body)
        allocations = [statement for statement in statements(launch.body) if isinstance(statement, Allocate)]
        extents = {allocate.shape: self.evaluator(allocate.shape) for allocate in allocations}
        chains = allocation_chains(launch.body, lambda allocate: allocate.scope != "shared")

        def run(frame: Frame) -> None:
            def size(allocate: Allocate) -> int:
                return int(math.prod(extents[allocate.shape](frame))) * allocate.buffer.dtype.bytes

            dimensions = shapes(frame)
            grid, block = dimensions[:3], dimensions[3:]
            shared = {allocate.buffer.name: size(allocate) for allocate in allocations if allocate.scope == "shared"}
            local = max([sum(map(size, chain)) for chain in chains], default=0)
            gpu.require_within_limits(grid, block, shared, local)
            memories = [frame.memories[buffer] for buffer in written]
            watches = [(memory, gpu.watch_blocks(memory, grid)) for memory in memories]
            with watching(watches + [(memory, gpu.watch_threads(memory, block)) for memory in memories]):
                for batch in gpu.batches(grid, block, sum(shared.values()) + local * math.prod(block)):
                    body(batch.frame(frame))
                    batch.transfers.require_finished()

        return run

    def _all_reduce(self, statement: AllReduce) -> Execute:
        reducer, place = statement.reducer, self.evaluator(statement.indices)
        combine = self.evaluator(reducer.combine)

        def run(frame: Frame) -> None:
            batch: Batch = frame[BATCH]
            meeting = f"the reduction of {statement.buffers[0].name} across threads"
            if statement.width:
                batch.count_teams(frame, gpu.WARP, meeting)
                teams = np.arange(frame.size).reshape(-1, statement.width)
            else:
                batch.require_whole_blocks(frame, meeting)
                teams = batch.teams(frame, statement.axes)
            memories, indices = [frame.memories[buffer] for buffer in statement.buffers], place(frame)
            # The rows of a partial tile that lie past the edge hold no value.
            reader, tainted = frame.speculating() if statement.width else (frame, None)
            states = [frame.spread(memory.load(reader, indices)) for memory in memories]
            width = teams.shape[1]
            while width > 1:
                moved, width = width // 2, (width + 1) // 2
                low, high = teams[:, :moved].ravel(), teams[:, width : width + moved].ravel()
                pairs = frame.pick(low)
                for left, right, state in zip(reducer.left, reducer.right, states, strict=True):
                    pairs[left], pairs[right] = state[low], state[high]
                for state, combined in zip(states, combine(pairs), strict=True):
                    state[low] = combined
            for memory, state in zip(memories, states, strict=True):
                state[teams] = state[teams[:, :1]]
                memory.store(frame, indices, state)
            if tainted is not None and tainted.any():
                spoilt = frame.pick(teams[tainted[teams].any(axis=1)].ravel())
                for memory in memories:
                    memory.spoil(spoilt, place(spoilt))

        return run


def _watches(
    frame: Frame, buffers: Sequence[Buffer], loop: For | Lanes, start: int, actors: str
) -> list[tuple[Memory, Watch]]:
    def stamp(inner: Frame) -> Value:
        return inner[loop.variable] + (ERA - start)

    def name(number: int) -> str:
        return f"{loop.variable.label}={start + number}"

    memories = [frame.memories[buffer] for buffer in buffers]
    return [(memory, Watch(len(memory.data), stamp, actors, name)) for memory in memories]
