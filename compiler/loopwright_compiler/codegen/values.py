"""Emits expressions, as scalars or across vector lanes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from loopwright_compiler.codegen import arithmetic, math, memory
from loopwright_compiler.codegen.dot import emit_dot
from loopwright_compiler.codegen.lanes import Storage, Vector
from loopwright_compiler.codegen.memory import Address, Mask
from loopwright_compiler.codegen.text import Function, Value, element_type, integer, like, literal, memory_type, vector
from loopwright_compiler.codegen.transpose import Neighbours, load_columns
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FAULT_FLAG, ZERO, Buffer, Const, Expr, Fold, Load, Op, Sum, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import BOOL, DType
from loopwright_runtime.target import InstructionSet


@lru_cache(maxsize=256)
def _definition(name: str, operands: tuple[Expr, ...], dtype: DType) -> Expr | None:
    return math.convert(operands[0], dtype) if name == "cast" else math.expand(name, operands)


class Values:
    """Remembers what has been emitted for as long as it dominates the code to come and memory has not changed.

    An expression without the lane variable is a scalar. One that reads memory is emitted only where a lane is active.
    """

    def __init__(self, function: Function, isa: InstructionSet, fold: Callable[[Fold], tuple[Value, ...]]) -> None:
        self.function, self.isa, self._fold = function, isa, fold
        self.storage: dict[Buffer, Storage] = {}
        self.vector: Vector | None = None
        self._known: dict[Hashable, Value] = {}
        self._clock = 0
        self.neighbours = Neighbours(())
        """The statements beside the vectorized one that is being emitted."""
        self._changed: dict[Buffer, int] = {}

    # What is known

    @contextmanager
    def scope(self, vector: Vector | None) -> Iterator[None]:
        """For code that not every path runs."""
        size = len(self._known)
        with self.lanes(vector):
            yield
        while len(self._known) > size:
            self._known.popitem()

    @contextmanager
    def lanes(self, vector: Vector | None) -> Iterator[None]:
        outer, self.vector = self.vector, vector
        yield
        self.vector = outer

    def bind(self, variable: Var, value: Value) -> None:
        self._known[variable] = value

    def forget(self, *changed: Buffer) -> None:
        self._clock += 1
        self._changed.update(dict.fromkeys(changed, self._clock))

    def varies(self, expr: Expr) -> bool:
        return self.vector is not None and self.vector.variable in expr.variables

    def _emitted(self, expr: Expr) -> Value | None:
        lanes = self.vector if self.varies(expr) else None
        value = self._known.get(self.key(expr, lanes))
        while value is None and lanes and (lanes := lanes.wider):
            value = self._known.get(self.key(expr, lanes))
        return value

    def key(self, expr: Expr, lanes: Vector | None) -> Hashable:
        if not expr.buffers and not (lanes and expr.from_data):
            return (expr, lanes.variable, lanes.width) if lanes else expr
        version = max([self._changed.get(buffer, 0) for buffer in expr.buffers], default=0)
        return expr, version, lanes and (lanes.variable, lanes.mask)

    def remembered(self, key: Hashable, emit: Callable[[], Value]) -> Value:
        if key not in self._known:
            value = emit()
            self._known[key] = value
        return self._known[key]

    # Expressions

    def of(self, expr: Expr) -> Value:
        if isinstance(expr, Const):
            return Value(element_type(expr.dtype), 0, literal(expr.value, expr.dtype))
        value = self._emitted(expr)
        if value is None:
            lanes = self.vector if self.varies(expr) else None
            value = self._emit(expr, lanes)
            self._known[self.key(expr, lanes)] = value
        return value

    def widened(self, value: Value, lanes: int) -> Value:
        return (
            value
            if value.lanes == lanes
            else self.remembered((value, lanes), lambda: self.function.splat(value, lanes))
        )

    def _emit(self, expr: Expr, lanes: Vector | None) -> Value:
        if lanes and (constants := lanes.constants(expr)) is not None:
            return vector(element_type(expr.dtype), [literal(constant, expr.dtype) for constant in constants])
        match expr:
            case Sum():
                return self._sum(expr, lanes)
            case Load(buffer, indices):
                return self._load(buffer, indices, lanes)
            case Fold(reduction, item):
                with self.lanes(lanes):
                    values = self._fold(expr)
                self._known.update({self.key(Fold(reduction, n), lanes): value for n, value in enumerate(values)})
                return values[item]
            case Op("select", (condition, then, otherwise)):
                return self._select(condition, then, otherwise, lanes)
            case Op("dot", operands):
                return emit_dot(self, operands, lanes)
            case Op("after", (value, *first)):
                for operand in first:
                    self.of(operand)
                return self.widened(self.of(value), lanes.width if lanes else 0)
            case Op("fault"):
                self.function.store(integer(1, "i32"), self.storage[FAULT_FLAG].pointer, 4)
                return self.of(build.constant(0, expr.dtype))
            case Op("nonneg", (index,)) if lanes and (test := self._narrow_test(index, lanes)):
                return test
            case Op():
                return self._operation(expr, [self.of(child) for child in expr.children])
        raise KeyError(f"{expr} has no value here")

    def _sum(self, expr: Sum, lanes: Vector | None) -> Value:
        function = self.function
        if lanes:
            same, known, rest = lanes.separate(expr)
            total = function.binary(
                "add", self.widened(self.of(same), lanes.width), vector("i64", [literal(n, INDEX) for n in known])
            )
            for atom, coefficient in build.linear_parts(rest)[0]:
                total = function.binary("add", total, self._scaled(atom, coefficient))
            return total
        # Outer variables come first, so each partial sum is shared, and can leave the inner loops.
        if expr.constant:
            return function.binary("add", self.of(build.from_parts(expr.terms)), self.of(Const(expr.constant)))
        last = self._scaled(*expr.terms[-1])
        return function.binary("add", self.of(build.from_parts(expr.terms[:-1])), last) if expr.terms[:-1] else last

    def _scaled(self, atom: Expr, coefficient: int) -> Value:
        value = self.of(atom)
        return (
            value if coefficient == 1 else self.function.binary("mul", value, like(value, literal(coefficient, INDEX)))
        )

    def _narrow_test(self, index: Expr, lanes: Vector) -> Value | None:
        """`index >= 0` in 32-bit lanes, of which a register holds twice as many."""
        same, known, rest = lanes.separate(index)
        if rest is not ZERO or max(map(abs, known)) >= 2**30:
            return None
        clamped = self.of(build.maximum(build.minimum(same, 2**30), -(2**30)))
        base = self.widened(
            self.remembered((clamped, "i32"), lambda: self.function.convert("trunc", clamped, "i32")), lanes.width
        )
        return self.function.compare("icmp sge", base, vector("i32", [-offset for offset in known]))

    def _operation(self, expr: Op, values: list[Value]) -> Value:
        function, source = self.function, expr.children[0].dtype
        placeholders = [c if isinstance(c, Const) else Var(n, "operand", c.dtype) for n, c in enumerate(expr.children)]
        if (
            expr.name not in ("select", "bitcast")
            and (body := _definition(expr.name, tuple(placeholders), expr.dtype)) is not None
        ):
            return self._instance(body, dict(zip(placeholders, values, strict=True)))
        lanes = max(value.lanes for value in values)
        operands = [self.widened(value, lanes) for value in values]
        match expr:
            case Op("select"):
                return (
                    function.select(values[0], *operands[1:])
                    if values[0].lanes or not lanes
                    else function.select(*operands)
                )
            case Op("bitcast"):
                return function.convert("bitcast", operands[0], element_type(expr.dtype))
            case Op("cast"):
                return arithmetic.convert(function, operands[0], source, expr.dtype)
            case Op("floordiv" | "mod" as name, (_, Const(divisor))) if source.kind == "signed" and divisor > 0:
                return arithmetic.divide_by_constant(function, name, operands[0], divisor, source)
        return arithmetic.operate(function, expr.name, operands, source)

    def _instance(self, body: Expr, arguments: Mapping[Expr, Value]) -> Value:
        """A math function's definition, which reads nothing and so needs no masks."""
        done = dict(arguments)

        def visit(node: Expr) -> Value:
            if node not in done:
                done[node] = (
                    self._operation(node, list(map(visit, node.children))) if isinstance(node, Op) else self.of(node)
                )
            return done[node]

        return visit(body)

    # Conditions

    def _is_harmless(self, expr: Expr, seen: set[Expr]) -> bool:
        """Whether emitting it here touches no memory that is not known to be there."""
        if not expr.buffers or expr in seen or self._emitted(expr):
            return True
        seen.add(expr)
        if isinstance(expr, Load):
            return self.storage[expr.buffer].in_registers
        if isinstance(expr, Fold) or build.is_op(expr, "fault"):
            return False
        return all(self._is_harmless(child, seen) for child in expr.children)

    def _select(self, condition: Expr, then: Expr, otherwise: Expr, lanes: Vector | None) -> Value:
        width = lanes.width if lanes else 0
        test = self.of(condition)
        if self._is_harmless(then, set()) and self._is_harmless(otherwise, set()):
            return self.function.select(test, *[self.widened(self.of(branch), width) for branch in (then, otherwise)])
        if not test.lanes:
            return self._either(
                test, *[lambda b=branch: self.widened(self.of(b), width) for branch in (then, otherwise)]
            )
        return self.function.select(test, self._where(condition, then), self._where(~condition, otherwise))

    def _either(self, test: Value, *branches: Callable[[], Value]) -> Value:
        function = self.function
        labels, join = [function.label(), function.label()], function.label()
        function.branch(test, labels[0], labels[1])
        incoming: list[str] = []
        for label, emit in zip(labels, branches, strict=True):
            function.begin(label)
            with self.scope(self.vector):
                value = emit()
            incoming.append(f"[{value.name}, %{function.jump(join)}]")
        function.begin(join)
        return function.let(value.element, value.lanes, f"phi {value.type} {', '.join(incoming)}")

    def _where(self, condition: Expr, expr: Expr) -> Value:
        """`expr` in the lanes where the condition holds."""
        assert self.vector is not None
        width = self.vector.width
        if self._is_harmless(expr, set()):
            return self.widened(self.of(expr), width)
        narrowed, idle = self.narrowed(condition), Value(element_type(expr.dtype), width, "zeroinitializer")
        if narrowed is None:
            return idle
        with self.lanes(narrowed):
            if narrowed.mask.test and any(
                n.buffers and (isinstance(n, Fold) or not self.varies(n)) for n in nodes([expr])
            ):
                return self._either(self.any_lane(), lambda: self.widened(self.of(expr), width), lambda: idle)
            return self.widened(self.of(expr), width)

    def narrowed(self, condition: Expr) -> Vector | None:
        """The active lanes in which the condition holds, or None if there can be none."""
        lanes = self.vector
        assert lanes is not None
        possible, test = lanes.mask
        parts = build.conjuncts(condition) if not condition.from_data else (condition,)
        for part in parts:
            if (constants := lanes.constants(part)) is not None:
                possible = tuple([old and bool(new) for old, new in zip(possible, constants, strict=True)])
            else:
                holds = self.widened(self.of(part), lanes.width)
                test = holds if test is None else self.function.select(test, holds, like(holds, "false"))
        return replace(lanes, mask=Mask(possible, test), is_counted=False, wider=lanes) if any(possible) else None

    def any_lane(self) -> Value:
        assert self.vector is not None
        mask = self.vector.mask.value(self.function)
        return self.function.intrinsic(f"vector.reduce.or.{mask.suffix}", Value("i1", 0, ""), mask)

    # Memory

    def pointer_at(self, buffer: Buffer, position: Expr) -> Value:
        """Elements that differ by a constant share one computed pointer."""
        terms, offset = build.linear_parts(position)
        pointer, element = self.storage[buffer].pointer, memory_type(buffer.dtype)
        if terms:
            steps = self.of(build.from_parts(terms))
            pointer = self.remembered(
                (pointer, steps), lambda: self.function.offset(self.storage[buffer].pointer, element, steps)
            )
        return self.function.offset(pointer, element, offset)

    def _aligned_to(self, buffer: Buffer, position: Expr) -> int:
        return buffer.dtype.bytes

    def address(self, buffer: Buffer, indices: tuple[Expr, ...], lanes: Vector) -> Address:
        same, known, rest = lanes.separate(self.storage[buffer].position(indices))
        scattered = None if rest is ZERO else self.of(rest)
        return Address(self.pointer_at(buffer, same), memory_type(buffer.dtype), buffer.dtype.bytes, known, scattered)

    def _load(self, buffer: Buffer, indices: tuple[Expr, ...], lanes: Vector | None) -> Value:
        storage = self.storage[buffer]
        if lanes:
            mask = Mask((True,) * lanes.width) if storage.in_registers else lanes.mask
            address = self.address(buffer, indices, lanes)
            is_strided = abs(address.offsets[-1] - address.offsets[0]) > lanes.width and not storage.in_registers
            column = self._column(Load(buffer, indices), address, lanes) if is_strided and not mask.test else None
            value = column or memory.load(self.function, address, mask, self.isa)
        else:
            position = storage.position(indices)
            pointer = self.pointer_at(buffer, position)
            value = self.function.load(memory_type(buffer.dtype), 0, pointer, self._aligned_to(buffer, position))
        return self.function.compare("icmp ne", value, 0) if buffer.dtype is BOOL else value

    def _column(self, load: Load, address: Address, lanes: Vector) -> Value | None:
        """A strided load, out of a transposition that also serves its neighbours."""

        def place(distance: int) -> Hashable:
            offsets = tuple([offset + distance for offset in address.offsets])
            return replace(address, offsets=offsets), lanes.mask, self._changed.get(load.buffer, 0)

        if place(0) not in self._known and (run := self.neighbours.run_around(load, self.storage[load.buffer], lanes)):
            self._known.update(
                zip(map(place, run), load_columns(self.function, address, lanes.mask.possible, run), strict=True)
            )
        return self._known.get(place(0))

    def _crowds_registers(self, buffer: Buffer, value: Value) -> bool:
        """LLVM reorders the unrolled steps of a large tile until it has to spill. The order as written never does."""
        count = build.product(self.storage[buffer].shape)
        is_whole_register = value.lanes * buffer.dtype.bytes == self.isa.vector_bytes and buffer.dtype.bytes >= 4
        is_large = isinstance(count, Const) and count.value >= value.lanes * self.isa.vector_registers / 2
        return is_whole_register and is_large and value.name.startswith("%")

    def _release_operands(self, tile: Storage, indices: tuple[Expr, ...], lanes: Vector) -> None:
        """After a step of a tile that leaves few registers, loading an operand again costs less than keeping it."""
        count, position = build.product(tile.shape), tile.position(indices) - lanes.variable
        is_crowded = isinstance(count, Const) and count.value > lanes.width * self.isa.vector_registers * 0.6
        if is_crowded and position + lanes.width is count:
            self.forget(*[buffer for buffer, storage in self.storage.items() if not storage.in_registers])

    def store(self, buffer: Buffer, indices: tuple[Expr, ...], value: Value) -> None:
        function, storage, lanes = self.function, self.storage[buffer], self.vector
        value = self.widened(value, lanes.width if lanes else 0)
        mask = lanes.mask if lanes else Mask(())
        if lanes and storage.in_registers and any(map(self.varies, indices)):
            if not lanes.is_counted:
                value = function.select(mask.value(function), value, self.of(Load(buffer, indices)))
            mask = Mask((True,) * lanes.width)
            if self._crowds_registers(buffer, value):
                value = function.pinned(value, self.isa)
                self._release_operands(storage, indices, lanes)
        if buffer.dtype is BOOL:
            value = function.convert("zext", value, "i8")
        if lanes:
            memory.store(function, value, self.address(buffer, indices, lanes), mask)
        else:
            position = storage.position(indices)
            function.store(value, self.pointer_at(buffer, position), self._aligned_to(buffer, position))
        self.forget(buffer)
