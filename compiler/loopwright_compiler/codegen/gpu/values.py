"""Emits expressions for a GPU's thread: indices in 32 bits where they fit, and accesses with their alignment."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from loopwright_compiler.codegen import arithmetic
from loopwright_compiler.codegen.gpu import functions
from loopwright_compiler.codegen.gpu.alignment import Alignment
from loopwright_compiler.codegen.gpu.warp import shuffle
from loopwright_compiler.codegen.gpu.widths import LARGEST, Widths
from loopwright_compiler.codegen.lanes import Vector
from loopwright_compiler.codegen.text import Function, Value, element_type, integer, literal, memory_type
from loopwright_compiler.codegen.values import Values
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Const, Expr, Fold, Op, Sum, Terms, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.walk import nodes, sure_nodes
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.pipeline.stage import Pipeline
from loopwright_runtime.dtypes import BF16, F16, F32, I32, DType
from loopwright_runtime.target import InstructionSet

AMPERE: Final = "sm_80"
"""The feature of the architectures from that one on."""

SHARED_POINTER: Final = "ptr addrspace(3)"


class ThreadValues(Values):
    """`of` still gives an index in 64 bits. That extension costs nothing where only `narrow` is used."""

    def __init__(
        self,
        function: Function,
        isa: InstructionSet,
        fold: Callable[[Fold], tuple[Value, ...]],
        pipeline: Pipeline,
        widths: Widths,
        alignment: Alignment,
    ) -> None:
        super().__init__(function, isa, fold)
        self.facts, self.widths, self._alignment = pipeline.facts, widths, alignment
        self._may_approximate = not pipeline.has_fixed_numerics
        self.depths: dict[Var, int] = {}
        """For each variable, the number of loops down to the one that changes it."""

    def is_ready(self, index: Expr) -> bool:
        """Whether it can be computed here, and neither reads nor loops."""
        if index.buffers or not all(variable in self._known for variable in index.variables):
            return False
        return not index.from_data or not any(isinstance(node, Fold) for node in nodes([index]))

    def depth(self, expr: Expr) -> int:
        return max([self.depths.get(variable, 0) for variable in expr.variables], default=0)

    @contextmanager
    def knowing(self, facts: Facts) -> Iterator[None]:
        outer, self.facts = self.facts, facts
        yield
        self.facts = outer

    def bind(self, variable: Var, value: Value) -> None:
        is_narrow = variable.dtype is INDEX and value.element == "i32"
        super().bind(variable, self.function.convert("sext", value, "i64") if is_narrow else value)

    # Conditions

    def branch_together(self, exprs: Sequence[Expr]) -> None:
        """Emits the selects that read memory under one condition with one branch, so that their loads can be joined."""
        groups = defaultdict[Expr, list[Expr]](list)
        for node in self._certain_selects(exprs):
            if not all(self._is_harmless(branch, set()) for branch in node.children[1:]):
                groups[node.children[0]].append(node)
        for condition, selects in groups.items():
            if len(selects) > 1:
                self._branch(condition, selects)

    def _certain_selects(self, exprs: Sequence[Expr]) -> Iterator[Expr]:
        """Those that read memory, and that evaluating the expressions is sure to come to."""
        return sure_nodes(
            exprs, lambda node: node.buffers and not self._emitted(node), lambda node: build.is_op(node, "select")
        )

    def _branch(self, condition: Expr, selects: list[Expr]) -> None:
        function = self.function
        labels, join = [function.label(), function.label()], function.label()
        function.branch(self.of(condition), *labels)
        ways: list[tuple[list[Value], str]] = []
        for side, label in enumerate(labels, 1):
            function.begin(label)
            with self.scope(None):
                self.branch_together(operands := [select.children[side] for select in selects])
                ways.append((list(map(self.of, operands)), function.jump(join)))
        function.begin(join)
        for number, select in enumerate(selects):
            element, incoming = element_type(select.dtype), [f"[{way[number].name}, %{end}]" for way, end in ways]
            self._known[self.key(select, None)] = function.let(element, 0, f"phi {element} {', '.join(incoming)}")

    # Indices

    def narrow(self, index: Expr) -> Value:
        """The low 32 bits of an index."""
        if isinstance(index, Const):
            return Value("i32", 0, literal(index.value, I32))
        return self.remembered((self.key(index, None), I32), lambda: self._new_narrow(index))

    def _new_narrow(self, index: Expr) -> Value:
        function = self.function
        match index:
            case Sum(((atom, coefficient),), 0):
                return function.binary("mul", self.narrow(atom), self.narrow(Const(coefficient)))
            case Sum(terms, offset):
                # What changes most often is added last, so each partial sum is shared, and can leave the inner loops.
                deepest = max(reversed(terms), key=lambda term: self.depth(term[0]))
                last = Const(offset) if offset else build.from_parts((deepest,))
                return function.binary("add", self.narrow(index - last), self.narrow(last))
            case Op("mul" | "and" | "or" | "xor" as name, operands):
                return arithmetic.operate(function, name, list(map(self.narrow, operands)), I32)
            case Op("min" | "max" | "floordiv" | "mod") if self._has_narrow_operands(index):
                return self._on_indices(index, list(map(self.narrow, index.children)), I32)
        return function.convert("trunc", self.of(index), "i32")

    def _has_narrow_operands(self, expr: Expr) -> bool:
        return self.widths.narrow.issuperset(expr.children)

    def _on_indices(self, expr: Op, operands: list[Value], dtype: DType) -> Value:
        if expr.name in ("floordiv", "mod"):
            dividend, divisor = expr.children
            if not expr.from_data and self.facts.lower(dividend) >= 0 and self.facts.lower(divisor) >= 1:
                return self.function.binary("udiv" if expr.name == "floordiv" else "urem", *operands)
            if isinstance(divisor, Const) and divisor.value > 0:
                return arithmetic.divide_by_constant(self.function, expr.name, operands[0], divisor.value, dtype)
        return arithmetic.operate(self.function, expr.name, operands, dtype)

    def _emit(self, expr: Expr, lanes: Vector | None) -> Value:
        function = self.function
        match expr:
            case Sum() | Op("mul") if expr in self.widths.narrow:
                return function.convert("sext", self.narrow(expr), "i64")
            case Op("min" | "max" | "floordiv" | "mod") if self._has_narrow_operands(expr):
                return function.convert("sext", self.narrow(expr), "i64")
            case Op("floordiv" | "mod", operands) if expr.dtype is INDEX:
                return self._on_indices(expr, list(map(self.of, operands)), INDEX)
            case Op("nonneg" | "eq", operands) if self._has_narrow_operands(expr):
                return self._on_indices(expr, list(map(self.narrow, operands)), I32)
            case Op("cast", (Op("div", (dividend, divisor)),)) if expr.dtype is F16 and divisor.dtype is F32:
                if self._may_approximate and not isinstance(divisor, Const):
                    return self.of(build.cast(functions.quotient(dividend, divisor), expr.dtype))
            case Op("shuffle_xor" | "shuffle_from" as name, (value, which, count)):
                return shuffle(function, name, self.of(value), value.dtype, self.narrow(which), self.narrow(count))
        return super()._emit(expr, lanes)

    def _operation(self, expr: Op, values: list[Value]) -> Value:
        function, first = self.function, values[0]
        if expr.name in functions.INTRINSICS:
            return function.intrinsic(functions.INTRINSICS[expr.name], first, first)
        if self._may_approximate and expr.name in functions.DEFINITIONS and expr.dtype is F32:
            return self._instance(functions.DEFINITIONS[expr.name], {functions.ARGUMENT: first})
        # Each of these is one instruction from sm_80 on.
        if AMPERE in self.isa.features and expr.children[0].dtype is F32:
            if expr.name in ("min", "max"):
                return function.intrinsic(f"{expr.name}imum.f32", first, *values)
            if expr.name == "cast" and expr.dtype is BF16:
                return function.convert("bitcast", function.convert("fptrunc", first, "bfloat"), "i16")
        return super()._operation(expr, values)

    # Memory

    def pointer_at(self, buffer: Buffer, position: Expr) -> Value:
        """A position that is used lies in its buffer, so in a small one the low bits are all of it."""
        terms, offset = build.linear_parts(position)
        if buffer not in self.widths.small or abs(offset) >= LARGEST or not terms:
            return super().pointer_at(buffer, position)
        start, element = self.storage[buffer].pointer, memory_type(buffer.dtype)
        slot = self._slot(terms) if start.element == SHARED_POINTER else ()
        steps = self.narrow(build.from_parts(tuple([term for term in terms if term not in slot])))
        pointer = self._moved(start, element, steps)
        if slot:
            distance = self.narrow(build.from_parts(slot) * buffer.dtype.bytes)
            pointer = self._moved(pointer, "i8", self.remembered(distance, lambda: self.function.opaque(distance)))
        return self.function.offset(pointer, element, integer(offset, "i32")) if offset else pointer

    def _moved(self, start: Value, element: str, steps: Value) -> Value:
        return self.remembered((start, element, steps), lambda: self.function.offset(start, element, steps))

    def _slot(self, terms: Terms) -> Terms:
        """The terms that go round with a loop, such as a pipeline's slot. The hardware adds those for the whole warp.

        They must be hidden from LLVM, which would write `k % 3` as `k - 3 * (k // 3)`, and count for each address.
        """
        return tuple([(atom, scale) for atom, scale in terms if self._goes_round(atom)])

    def _goes_round(self, atom: Expr) -> bool:
        return build.is_op(atom, "mod") and self.depth(atom) > 0

    def pointer_to(self, buffer: Buffer, indices: tuple[Expr, ...]) -> Value:
        return self.pointer_at(buffer, self.storage[buffer].position(indices))

    def alignment_of(self, buffer: Buffer, indices: tuple[Expr, ...]) -> int:
        return self._aligned_to(buffer, self.storage[buffer].position(indices))

    def _aligned_to(self, buffer: Buffer, position: Expr) -> int:
        return self._alignment.claims.get((buffer, position), buffer.dtype.bytes)
