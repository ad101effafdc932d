"""Turns the statements of bulk copies into closures. Each acts once for every block that has reached it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loopwright_compiler.ir.bulk import AwaitPhase, BoxCopy, BulkLoad, InitializeBarriers, Release
from loopwright_compiler.ir.expr import Expr, Load
from loopwright_compiler.ir.stmt import Block, For, If, Let, Produce, Stmt, children, expressions
from loopwright_compiler.simulator.bulk import Place, Transfer
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.frame import THREAD, Evaluator, Execute, Frame
from loopwright_compiler.simulator.gpu import BATCH, BLOCK, WARP


class _Blocks:
    """The blocks that have reached a statement: either all the threads of each, or its producer."""

    def __init__(self, frame: Frame, meeting: str) -> None:
        self._frame, self._meeting, batch = frame, meeting, frame[BATCH]
        if not batch.transfers.is_apart:
            batch.require_whole_blocks(frame, meeting)
        self.threads = 1 if batch.transfers.is_apart else batch.threads
        self.leaders = frame.pick(np.arange(0, frame.size, self.threads))
        self.numbers: list[int] = self.leaders.spread(self.leaders[BLOCK]).tolist()

    def each_leader(self) -> list[Frame]:
        return [self.leaders.pick(np.array([lane])) for lane in range(self.leaders.size)]

    def agreed(self, evaluate: Callable[[Frame], list[object]]) -> list[list[int]]:
        """Each block's values."""
        values = np.array([self._frame.spread(value) for value in evaluate(self._frame)], np.int64)
        values = values.reshape(len(values), -1, self.threads)
        if np.any(values != values[:, :, :1]):
            raise SimulationError(f"the threads of a block disagree on {self._meeting}")
        rows: list[list[int]] = values[:, :, 0].T.tolist()
        return rows

    def places(self, element: Load, indices: Callable[[Frame], list[object]]) -> list[Place]:
        memory, columns = self._frame.memories[element.buffer], list(np.array(self.agreed(indices)).T)
        if memory.owner != BLOCK:
            raise SimulationError(f"{self._meeting} names {memory.name}, which is not in shared memory")
        return [Place(memory, position) for position in memory.locate(self.leaders, columns, "used").tolist()]


def _at_barrier(barrier: Load, meeting: str, evaluator: Evaluator) -> Callable[[Frame], tuple[_Blocks, list[Place]]]:
    indices, read = evaluator(barrier.children), evaluator([barrier])

    def arrive(frame: Frame) -> tuple[_Blocks, list[Place]]:
        blocks = _Blocks(frame, f"{meeting} {barrier.buffer.name}")
        read(frame)  # Its initialization counts as a write, which a barrier must follow.
        return blocks, blocks.places(barrier, indices)

    return arrive


def initialize(statement: InitializeBarriers, evaluator: Evaluator) -> Execute:
    barriers = [(barrier, evaluator(barrier.children)) for barrier in statement.barriers]

    def run(frame: Frame) -> None:
        blocks = _Blocks(frame, "the initialization of barriers")
        for (barrier, indices), arrivals in zip(barriers, statement.arrivals, strict=True):
            frame.memories[barrier.buffer].store(blocks.leaders, indices(blocks.leaders), 0)
            for place in blocks.places(barrier, indices):
                frame[BATCH].transfers.initialize(place, arrivals)

    return run


def _transfers(copy: BoxCopy, evaluator: Evaluator) -> Callable[[Frame, _Blocks], Iterator[Transfer]]:
    parts: Sequence[Sequence[Expr]] = (copy.target.children, copy.source.children, copy.map.extents)
    target, corner, extents = map(evaluator, parts)

    def transfers(frame: Frame, blocks: _Blocks) -> Iterator[Transfer]:
        source, places = frame.memories[copy.map.tensor], blocks.places(copy.target, target)
        for place, first, ends in zip(places, blocks.agreed(corner), blocks.agreed(extents), strict=True):
            yield Transfer(place, source, first, ends, copy.map)

    return transfers


def load(statement: BulkLoad, evaluator: Evaluator) -> Execute:
    arrive = _at_barrier(statement.barrier, "a bulk load for", evaluator)
    copies = [_transfers(copy, evaluator) for copy in statement.copies]

    def run(frame: Frame) -> None:
        blocks, places = arrive(frame)
        each = [copy(frame, blocks) for copy in copies]
        for leader, place, *transfers in zip(blocks.each_leader(), places, *each, strict=True):
            frame[BATCH].transfers.load(leader, place, statement.size, transfers)

    return run


def _awaited(statement: AwaitPhase, evaluator: Evaluator) -> Callable[[Frame], list[tuple[int, Place, int]]]:
    arrive, parity = _at_barrier(statement.barrier, "the wait for", evaluator), evaluator([statement.parity])

    def phases(frame: Frame) -> list[tuple[int, Place, int]]:
        blocks, places = arrive(frame)
        return list(zip(blocks.numbers, places, [awaited for (awaited,) in blocks.agreed(parity)], strict=True))

    return phases


def await_phase(statement: AwaitPhase, evaluator: Evaluator) -> Execute:
    phases = _awaited(statement, evaluator)

    def run(frame: Frame) -> None:
        for block, place, parity in phases(frame):
            frame[BATCH].transfers.wait(block, place, parity)

    return run


def release(statement: Release, evaluator: Evaluator) -> Execute:
    arrive = _at_barrier(statement.barrier, "the release of", evaluator)

    def run(frame: Frame) -> None:
        blocks, places = arrive(frame)
        warps = frame[BATCH].count_teams(frame, WARP, "a release") // len(places)
        for memory in [frame.memories[buffer] for buffer in statement.buffers]:
            for threads, positions in memory.unfenced or ():
                for position in positions[np.isin(threads, frame[THREAD])][:1]:
                    raise memory.error(position, "is released with no fence since a thread read it")
        for block, place in zip(blocks.numbers, places, strict=True):
            frame[BATCH].transfers.release(block, place, warps)

    return run


def apart(body: Stmt, evaluator: Evaluator, executor: Callable[[Stmt], Execute]) -> Execute:
    """Each block's producer is one lane, which borrows the number of its first thread."""
    steps = _pausing(body, evaluator, executor)

    def run(frame: Frame) -> None:
        blocks = _Blocks(frame, "the start of the producer")
        for block, leader in zip(blocks.numbers, blocks.each_leader(), strict=True):
            frame[BATCH].transfers.start_producer(block, steps(leader))

    return run


def _pausing(
    statement: Stmt, evaluator: Evaluator, executor: Callable[[Stmt], Execute]
) -> Callable[[Frame], Iterator[Place]]:
    """Runs a statement in one lane, and gives the barrier that holds it each time that it must wait."""
    if isinstance(statement, AwaitPhase):
        phases = _awaited(statement, evaluator)

        def wait(frame: Frame) -> Iterator[Place]:
            ((_, place, parity),) = phases(frame)
            while not frame[BATCH].transfers.is_past(place, parity):
                yield place

        return wait
    is_way = isinstance(statement, Block | For | If | Let | Produce)
    evaluate = evaluator(expressions(statement) if is_way else ())
    parts = [_pausing(child, evaluator, executor) for child in children(statement) if is_way]
    execute = None if is_way else executor(statement)

    def run(frame: Frame) -> Iterator[Place]:
        values, chosen = [np.ravel(value)[0].item() for value in evaluate(frame)], parts
        match statement:
            case For(variable):
                for frame[variable] in range(*values):
                    yield from parts[0](frame)
                return
            case If():
                chosen = [parts[not values[0]]]
            case Let(variable):
                frame[variable] = values[0]
        for part in chosen:
            yield from part(frame)
        if execute:
            execute(frame)

    return run
