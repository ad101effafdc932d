"""Statements: the loop nests that lowering produces, and that code generation and the simulator run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from operator import is_
from typing import Final, Literal, TypeAlias, assert_never

from loopwright_compiler.ir.expr import TRUE, Buffer, Const, Expr, Reducer, Var
from loopwright_compiler.ir.intrinsic import Intrinsic

LoopKind: TypeAlias = Literal["serial", "parallel", "unrolled"]

Scope: TypeAlias = Literal["global", "shared", "local", "register"]
"""`register` is for accumulators: whole vectors at constant indices, whose idle lanes may hold anything."""


@dataclass(frozen=True, slots=True)
class Write:
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, slots=True)
class Store:
    """Evaluates every value, then writes them all.

    One that `is_speculative` may read elements that hold no value, and then what it writes holds none either.
    """

    writes: tuple[Write, ...]
    is_speculative: bool = False


@dataclass(frozen=True, slots=True)
class Prefetch:
    """Starts an element on its way into the cache, and has no other effect. The indices may lie anywhere."""

    buffer: Buffer
    indices: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Block:
    statements: tuple[Stmt, ...]


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    then: Stmt
    otherwise: Stmt = Block(())


@dataclass(frozen=True, slots=True)
class For:
    """An unrolled loop takes `most_steps` at most."""

    variable: Var
    start: Expr
    stop: Expr
    body: Stmt
    kind: LoopKind = "serial"
    reduces: bool = False
    most_steps: float = inf


@dataclass(frozen=True, slots=True)
class Lanes:
    """Runs the body for `variable` in `range(count)`, all at once, in a vector of `width` lanes."""

    variable: Var
    width: int
    count: Expr
    body: Stmt


@dataclass(frozen=True, slots=True)
class Let:
    """Names a value that lies in `range(stop)`."""

    variable: Var
    value: Expr
    stop: Expr
    body: Stmt


@dataclass(frozen=True, slots=True)
class Allocate:
    """Row-major storage that lives as long as the body. The shape uses only the operator's sizes.

    A shared buffer has bytes of its own for the whole launch, however many statements allocate it.
    """

    buffer: Buffer
    shape: tuple[Expr, ...]
    scope: Scope
    body: Stmt


@dataclass(frozen=True, slots=True)
class Produce:
    """Marks the statements that compute a stage.

    A pipeline computes it `ahead`, between barriers of its own, and waits for it too if it is `asynchronous`. What is
    `apart` is run by a producer: further threads, which the launch does not count, while the others go on.
    """

    stage: str
    body: Stmt
    timing: Literal["now", "ahead", "asynchronous", "apart"] = "now"


@dataclass(frozen=True, slots=True)
class Launch:
    """Runs the body in every thread of every block of a GPU's grid. Both shapes are x, y, z, and at least 1."""

    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    body: Stmt


@dataclass(frozen=True, slots=True)
class Barrier:
    """Every thread of the block waits here for the others, and then sees what they wrote."""


@dataclass(frozen=True, slots=True)
class AllReduce:
    """Combines an element of the accumulators across threads that differ only in `axes`, and gives all the result.

    Every thread of the block must arrive. With a `width`, the one axis is `threadIdx.x`, each run of so many neighbours
    combines by itself, and only the whole warp must arrive.
    """

    buffers: tuple[Buffer, ...]
    indices: tuple[Expr, ...]
    reducer: Reducer
    axes: tuple[Var, ...]
    width: int | None = None


@dataclass(frozen=True, slots=True)
class Region:
    """`length` elements along a buffer's last axis, of which the first is at `indices`."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    length: int

    def element(self, step: int) -> tuple[Expr, ...]:
        return (*self.indices[:-1], self.indices[-1] + step) if step else self.indices


@dataclass(frozen=True, slots=True)
class Copy:
    """One thread starts to copy 4, 8 or 16 bytes from global to shared memory. They are aligned only to their element.

    Unless `condition` holds it writes zeros and reads nothing, and `source` may lie anywhere. The copy may finish at
    any time up to the `Wait` for its group, and nothing may touch `target` until then. Other threads need a barrier
    after that. So a load and a store will always do in its place.
    """

    target: Region
    source: Region
    condition: Expr = TRUE


@dataclass(frozen=True, slots=True)
class Commit:
    """Makes a group, which may be empty, of the copies that the thread has started since its last group."""


@dataclass(frozen=True, slots=True)
class Wait:
    """The thread waits until all its groups have finished, but for the latest `pending`."""

    pending: int


Leaf: TypeAlias = Store | Prefetch | Barrier | AllReduce | Copy | Commit | Wait | Intrinsic
Stmt: TypeAlias = Leaf | Block | If | For | Lanes | Let | Allocate | Produce | Launch

BLOCK_INDICES: Final = tuple([Var((1 << 15) + n, f"blockIdx.{axis}") for n, axis in enumerate("xyz")])
THREAD_INDICES: Final = tuple([Var((1 << 15) + 3 + n, f"threadIdx.{axis}") for n, axis in enumerate("xyz")])

NOTHING: Final = Block(())


def is_nothing(statement: Stmt) -> bool:
    return isinstance(statement, Block) and not statement.statements


def block(statements: Iterable[Stmt]) -> Stmt:
    flat = [part for whole in statements for part in (whole.statements if isinstance(whole, Block) else (whole,))]
    return flat[0] if len(flat) == 1 else Block(tuple(flat))


def when(condition: Expr, then: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return NOTHING if is_nothing(then) and is_nothing(otherwise) else If(condition, then, otherwise)


def children(statement: Stmt) -> tuple[Stmt, ...]:
    match statement:
        case Store() | Prefetch() | Barrier() | AllReduce() | Copy() | Commit() | Wait() | Intrinsic():
            return ()
        case Block(statements):
            return statements
        case If(_, then, otherwise):
            return (then, otherwise)
    return (statement.body,)


def map_children(statement: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """Gives the statement itself if nothing changes, which spares a copy and a second verification."""
    match statement:
        case Store() | Prefetch() | Barrier() | AllReduce() | Copy() | Commit() | Wait() | Intrinsic():
            return statement
        case Block(statements):
            return _unless_same(block([change(part) for part in statements]), statement)
        case If(condition, then, otherwise):
            return _unless_same(when(condition, change(then), change(otherwise)), statement)
    body = change(statement.body)
    return body if is_nothing(body) else statement if body is statement.body else replace(statement, body=body)


def _unless_same(new: Stmt, old: Block | If) -> Stmt:
    if type(new) is not type(old) or len(parts := children(new)) != len(children(old)):
        return new
    return old if all(map(is_, parts, children(old))) else new


def statements(root: Stmt) -> Iterator[Stmt]:
    """`root` and all statements inside it, in the order written."""
    pending = [root]
    while pending:
        statement = pending.pop()
        yield statement
        pending.extend(children(statement)[::-1])


def expressions(statement: Stmt) -> tuple[Expr, ...]:
    """The expressions of this statement itself, without those of its children."""
    match statement:
        case Store(writes):
            return tuple([expr for write in writes for expr in (*write.indices, write.value)])
        case If(condition):
            return (condition,)
        case For(_, start, stop):
            return (start, stop)
        case Lanes(_, _, count):
            return (count,)
        case Let(_, value, stop):
            return (value, stop)
        case Allocate(_, shape):
            return shape
        case Launch(grid, threads):
            return (*grid, *threads)
        case AllReduce(_, indices) | Prefetch(_, indices):
            return indices
        case Copy(target, source, condition):
            return (*target.indices, *source.indices, condition)
        case Intrinsic():
            return statement.expressions
        case Block() | Produce() | Barrier() | Commit() | Wait():
            return ()
        case _:
            assert_never(statement)


def map_expressions(statement: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """The statement with its own expressions changed, and its children as they are."""
    match statement:
        case Store(writes):
            changed = [Write(w.buffer, tuple(map(change, w.indices)), change(w.value)) for w in writes]
            return Store(tuple(changed), statement.is_speculative)
        case If(condition):
            return replace(statement, condition=change(condition))
        case For(_, start, stop):
            first, last = change(start), change(stop)
            return statement if first is start and last is stop else replace(statement, start=first, stop=last)
        case Lanes(variable, width, count, body):
            return Lanes(variable, width, change(count), body)
        case Let(_, value, stop):
            return replace(statement, value=change(value), stop=change(stop))
        case AllReduce(_, indices) | Prefetch(_, indices):
            return replace(statement, indices=tuple(map(change, indices)))
        case Copy(target, source, condition):
            target, source = [replace(part, indices=tuple(map(change, part.indices))) for part in (target, source)]
            return Copy(target, source, change(condition))
        case Intrinsic():
            return statement.mapped(change)
        case Allocate() | Launch() | Block() | Produce() | Barrier() | Commit() | Wait():
            return statement
        case _:
            assert_never(statement)


def stored_values(body: Stmt) -> list[Expr]:
    """What it writes under no loop or branch of its own."""
    parts = body.statements if isinstance(body, Block) else (body,)
    return [write.value for part in parts if isinstance(part, Store) for write in part.writes]


def buffers_read(statement: Stmt) -> frozenset[Buffer]:
    """Those that this statement itself may read, without its children."""
    match statement:
        case Copy(_, source):
            own: tuple[Buffer, ...] = (source.buffer,)
        case AllReduce(buffers):
            own = buffers
        case Prefetch(buffer):
            own = (buffer,)
        case _:
            own = ()
    return frozenset(own).union(*[expr.buffers for expr in expressions(statement)])


def buffers_written(statement: Stmt) -> tuple[Buffer, ...]:
    """Those that this statement itself writes, without its children."""
    match statement:
        case Store(writes):
            return tuple([write.buffer for write in writes])
        case Copy(target):
            return (target.buffer,)
        case AllReduce(buffers):
            return buffers
        case Intrinsic():
            return statement.written
    return ()


def free_variables(root: Stmt) -> frozenset[Var]:
    used: set[Var] = set()
    bound: set[Var] = set()
    for statement in statements(root):
        used.update(*[expr.variables for expr in expressions(statement)])
        if isinstance(statement, For | Lanes | Let):
            bound.add(statement.variable)
        elif isinstance(statement, Launch):
            bound.update(BLOCK_INDICES, THREAD_INDICES)
        elif isinstance(statement, Intrinsic):
            bound.update(statement.own_variables)
    return frozenset(used - bound)


def free_buffers(root: Stmt) -> frozenset[Buffer]:
    """The buffers that `root` reads or writes, but does not allocate."""
    used: set[Buffer] = set()
    allocated: set[Buffer] = set()
    for statement in statements(root):
        used.update(buffers_read(statement), buffers_written(statement))
        if isinstance(statement, Allocate):
            allocated.add(statement.buffer)
    return frozenset(used - allocated)
