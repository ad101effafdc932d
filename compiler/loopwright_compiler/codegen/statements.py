"""Emits statements for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Final, NamedTuple, assert_never

from loopwright_compiler.codegen import sharing
from loopwright_compiler.codegen.invariants import changed_buffers, invariants
from loopwright_compiler.codegen.lanes import Storage, Vector
from loopwright_compiler.codegen.memory import Mask, dense_start, has_masked_access
from loopwright_compiler.codegen.prefetch import emit_prefetch
from loopwright_compiler.codegen.text import Function, Module, Value, element_type, integer, like, memory_type
from loopwright_compiler.codegen.transpose import Neighbours
from loopwright_compiler.codegen.values import Values
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import FAULT_FLAG, ONE, ZERO, Buffer, Const, Expr, Fold, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.folds import as_statement
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.stmt import Allocate, Block, For, If, Lanes, Let, Produce, Stmt, Store
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.lower.program import CompilerBug
from loopwright_runtime.dtypes import DType
from loopwright_runtime.target import Target

ALIGNMENT: Final = 64
_LARGEST_ON_STACK: Final = 8 << 10
_LARGEST_FRAME: Final = 48 << 10


def aligned_bytes(dtype: DType, shape: tuple[Expr, ...]) -> Expr:
    return build.ceil_divide(build.product(shape) * dtype.bytes, ALIGNMENT) * ALIGNMENT


class Lease(NamedTuple):
    """A buffer's bytes in the workspace."""

    buffer: Buffer
    offset: Expr
    size: Expr


class Emitter:
    """Emits one function. `workspace` is the number of bytes that it needs at the pointer `scratch`.

    Without a `pool`, as inside a parallel loop, parallel loops run on the thread that reaches them. The emitters in
    `gpu` extend this one.
    """

    def __init__(self, module: Module, target: Target, facts: Facts) -> None:
        self.function, self._target, self._facts = Function(module), target, facts
        self.values = Values(self.function, target.isa, self._fold)
        self.scratch = Value("ptr", 0, "null")
        self.pool: Value | None = None
        self.splits_stages = False
        """Gives each stage a function, since LLVM's time grows faster than a function's length."""
        self.workspace: Expr = ZERO
        self._taken: Expr = ZERO
        self._frame = 0

    def outline(self, statement: Stmt, *, with_pool: bool) -> tuple[Emitter, list[Value]]:
        """A new function that can see what the statement uses, and the arguments that give it that.

        As parameters, buffers can be declared to be distinct. The first parameter is the function's scratch space.
        """
        inner = Emitter(self.function.module, self._target, self._facts)
        inner.scratch = inner.function.parameter("ptr", "noalias")
        arguments: list[Value] = []
        if with_pool and self.pool:
            inner.pool = inner.function.parameter("ptr")
            arguments.append(self.pool)
        variables = set(stmt.free_variables(statement))
        for buffer in sorted(stmt.free_buffers(statement), key=lambda buffer: buffer.id):
            storage = self.values.storage[buffer]
            variables.update(*[extent.variables for extent in storage.shape])
            inner.values.storage[buffer] = replace(storage, pointer=inner.function.parameter("ptr", "noalias"))
            arguments.append(storage.pointer)
        for variable in sorted(variables, key=lambda variable: variable.id):
            inner.values.bind(variable, inner.function.parameter(element_type(variable.dtype)))
            arguments.append(self.values.of(variable))
        return inner, arguments

    def emit(self, statement: Stmt) -> None:
        values = self.values
        match statement:
            case Store(writes):
                for write, value in zip(writes, [values.of(write.value) for write in writes], strict=True):
                    values.store(write.buffer, write.indices, value)
            case stmt.Prefetch():
                emit_prefetch(values, statement)
            case Block(parts):
                beside, outer = Neighbours(parts), values.neighbours
                for part in parts:
                    values.neighbours = (
                        beside if isinstance(part, Lanes) else outer if values.vector else Neighbours(())
                    )
                    self.emit(part)
                values.neighbours = outer
            case If():
                self._branch(statement)
            case For(kind="parallel") if self.pool and self._target.threads > 1:
                self._parallel(statement, self.pool)
            case For(variable, start, stop, body):
                if values.varies(stop):
                    self._ragged_loop(statement)
                else:
                    self._loop(variable, values.of(start), values.of(stop), body)
            case Lanes():
                self._lanes(statement)
            case Let(variable, value, _, body):
                with values.scope(None):
                    values.bind(variable, values.of(value))
                    self.emit(body)
            case Allocate():
                self._allocate(statement)
            case Produce(_, body):
                self._call_apart(body) if self.splits_stages else self.emit(body)
            case (
                stmt.Launch()
                | stmt.Barrier()
                | stmt.AllReduce()
                | stmt.Copy()
                | stmt.Commit()
                | stmt.Wait()
                | Intrinsic()
            ):
                raise CompilerBug(f"a {type(statement).__name__} reached the code generator for CPUs")
            case _:
                assert_never(statement)

    def _either(self, test: Value, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
        function = self.function
        labels, join = [function.label(), function.label()], function.label()
        function.branch(test, labels[0], labels[1])
        for label, emit in zip(labels, (then, otherwise), strict=True):
            function.begin(label)
            with self.values.scope(self.values.vector):
                emit()
            function.jump(join)
        function.begin(join)

    def _branch(self, statement: If) -> None:
        values, condition = self.values, statement.condition
        if not values.varies(condition):
            self._either(
                values.of(condition), lambda: self.emit(statement.then), lambda: self.emit(statement.otherwise)
            )
            return
        ways = [(condition, statement.then), (~condition, statement.otherwise)]
        for lanes, body in [(values.narrowed(taken), body) for taken, body in ways if not stmt.is_nothing(body)]:
            if lanes:
                self._masked(lanes, body)

    def _masked(self, lanes: Vector, body: Stmt) -> None:
        with self.values.lanes(lanes):
            if lanes.mask.test:
                self._either(self.values.any_lane(), lambda: self.emit(body))
            else:
                self.emit(body)

    def _loop(self, variable: Var, start: Value, stop: Value, body: Stmt) -> None:
        values, changed = self.values, changed_buffers(body)

        def prologue() -> None:
            for expr in invariants(body, frozenset([variable]), changed):
                values.of(expr)
            values.forget(*changed)

        with values.scope(values.vector), self.function.loop(start, stop, prologue) as counter:
            values.bind(variable, counter)
            self.emit(body)

    def _ragged_loop(self, loop: For) -> None:
        """Each lane has its own stop: the loop runs to the greatest, and lanes drop out on the way."""
        function, lanes = self.function, self.values.vector
        assert lanes is not None
        stops = self.values.of(loop.stop)
        stops = function.select(lanes.mask.value(function), stops, like(stops, 0))
        stop = function.intrinsic(f"vector.reduce.smax.{stops.suffix}", integer(0), stops)
        self._loop(loop.variable, self.values.of(loop.start), stop, If(loop.variable < loop.stop, loop.body))

    def _lanes(self, statement: Lanes) -> None:
        values, variable, count, body = self.values, statement.variable, statement.count, statement.body
        if count is ONE and statement.variable not in stmt.free_variables(body):
            self.emit(body)
            return
        if self._is_better_as_loop(statement):
            self._loop(variable, integer(0), values.of(count), body)
            return
        with values.lanes(Vector(variable, Mask((True,) * statement.width))):
            is_whole = isinstance(count, Const) and count.value == statement.width
            lanes = values.vector if is_whole else values.narrowed(variable < count)
        if lanes is not None:
            with values.lanes(replace(lanes, is_counted=True)):
                if lanes.mask.test:
                    self._either(values.of(count > 0), lambda: self.emit(body))
                else:
                    self.emit(body)

    def _is_better_as_loop(self, statement: Lanes) -> bool:
        """LLVM would take masked or scattered accesses to many small elements apart, into a great deal of code."""
        inner = list(stmt.statements(statement.body))
        if statement.variable not in stmt.free_variables(statement.body):
            return True
        if statement.width <= 8:
            return False
        exprs = list(nodes([expr for part in inner for expr in stmt.expressions(part)]))
        accesses = [(node.buffer, node.children) for node in exprs if isinstance(node, Load)]
        accesses += [(w.buffer, w.indices) for part in inner if isinstance(part, Store) for w in part.writes]
        if any(self.values.storage[buffer].in_registers for buffer, _ in accesses):
            return False
        lanes = Vector(statement.variable, Mask((True,) * statement.width))
        is_masked = not isinstance(statement.count, Const)
        for buffer, indices in accesses:
            if buffer.dtype.bytes < 4:
                _, known, rest = lanes.separate(self.values.storage[buffer].position(indices))
                is_dense = dense_start(known, lanes.mask.possible) is not None
                if rest is not ZERO or (
                    is_masked and len(set(known)) > 1 and not (is_dense and has_masked_access(self._target.isa, 1))
                ):
                    return True
        return False

    def _fold(self, fold: Fold) -> tuple[Value, ...]:
        lanes = self.values.vector
        indices, shape = ((lanes.variable,), (Const(lanes.width),)) if lanes else ((), ())
        statement, buffers = as_statement(fold.reduction, indices)
        for buffer in buffers:
            self._on_stack(buffer, shape, in_registers=True)
        # The lanes that are idle here must start from the identity too, since the first blend reads them.
        start, loops = stmt.children(statement)[0], stmt.block(stmt.children(statement)[1:])
        with self.values.lanes(lanes and replace(lanes, is_counted=True)):
            self.emit(start)
        self.emit(loops)
        return tuple([self.values.of(Load(buffer, indices)) for buffer in buffers])

    def _on_stack(self, buffer: Buffer, shape: tuple[Expr, ...], *, in_registers: bool) -> None:
        count = build.product(shape)
        assert isinstance(count, Const)
        pointer = self.function.stack(memory_type(buffer.dtype), count.value, ALIGNMENT)
        self.values.storage[buffer] = Storage(pointer, shape, in_registers)

    def _belongs_on_stack(self, statement: Allocate, size: Expr) -> bool:
        is_small = isinstance(size, Const) and size.value <= min(_LARGEST_ON_STACK, _LARGEST_FRAME - self._frame)
        return is_small or statement.scope == "register"

    def _allocate(self, statement: Allocate, earlier: tuple[Lease, ...] = ()) -> None:
        """`earlier` are the allocations whose bodies end with this one. Those that it does not use are free again."""
        buffer, shape, values = statement.buffer, statement.shape, self.values
        size = aligned_bytes(buffer.dtype, shape)
        values.forget(buffer)
        growth: Expr = ZERO
        if self._belongs_on_stack(statement, size):
            self._on_stack(buffer, shape, in_registers=statement.scope == "register")
            self._frame += size.value if isinstance(size, Const) and statement.scope != "register" else 0
        else:
            used = stmt.free_buffers(statement) if earlier else frozenset()
            spare = [lease for lease in earlier if lease.buffer not in used and self._facts.at_most(size, lease.size)]
            lease = spare[-1] if spare else Lease(buffer, self._taken, growth := size)
            earlier = (*[other for other in earlier if other is not lease], lease._replace(buffer=buffer))
            values.storage[buffer] = Storage(self.function.offset(self.scratch, "i8", values.of(lease.offset)), shape)
        elsewhere, self.workspace, self._taken = self.workspace, ZERO, self._taken + growth
        *parts, last = statement.body.statements if isinstance(statement.body, Block) else (statement.body,)
        self.emit(Block(tuple(parts)))
        self._allocate(last, earlier) if isinstance(last, Allocate) else self.emit(last)
        self.workspace, self._taken = build.maximum(elsewhere, growth + self.workspace), self._taken - growth

    def _call_apart(self, statement: Stmt) -> None:
        inner, arguments = self.outline(statement, with_pool=True)
        inner.emit(statement)
        self.function.call(inner.finish("stage"), [self._free_scratch(), *arguments])
        self.workspace = build.maximum(self.workspace, inner.workspace)
        self.values.forget(FAULT_FLAG, *changed_buffers(statement))

    def finish(self, role: str) -> str:
        """Ends a function that returns nothing, and gives its name."""
        self.function.do("ret void")
        self.function.define(name := self.function.module.fresh_name(role))
        return name

    def _free_scratch(self) -> Value:
        return self.function.offset(self.scratch, "i8", self.values.of(self._taken))

    def _parallel(self, loop: For, pool: Value) -> None:
        inner, captured = self.outline(replace(loop, start=ZERO, stop=ZERO), with_pool=False)
        inner._loop(loop.variable, inner.function.parameter("i64"), inner.function.parameter("i64"), loop.body)
        body = inner.finish("steps")
        values, threads = self.values, self._target.threads
        scratch = self._free_scratch()
        self.workspace = build.maximum(self.workspace, inner.workspace * threads)
        span = values.of(loop.start), values.of(loop.stop)
        sharing.run_shared(self.function, pool, threads, span, body, (scratch, values.of(inner.workspace)), captured)
        values.forget(*changed_buffers(loop))
