"""Emits the statements of a kernel, as one of its threads runs them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from loopwright_compiler.codegen.gpu import bulk, copies, matrices, warp
from loopwright_compiler.codegen.gpu.accesses import accesses, all_nodes, steady_parts
from loopwright_compiler.codegen.gpu.alignment import Alignment
from loopwright_compiler.codegen.gpu.kernels import Kernel
from loopwright_compiler.codegen.gpu.roles import moves_registers
from loopwright_compiler.codegen.gpu.values import SHARED_POINTER, ThreadValues
from loopwright_compiler.codegen.gpu.widths import Widths
from loopwright_compiler.codegen.invariants import changed_buffers
from loopwright_compiler.codegen.lanes import Storage
from loopwright_compiler.codegen.statements import Emitter, Lease
from loopwright_compiler.codegen.text import Module, Value, integer, memory_type
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.bulk import TensorMap
from loopwright_compiler.ir.expr import FAULT_FLAG, ONE, ZERO, Buffer, Const, Expr, Var
from loopwright_compiler.ir.matrix import MatrixStatement
from loopwright_compiler.ir.positions import position_in
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    THREAD_INDICES,
    Allocate,
    Barrier,
    Commit,
    Copy,
    For,
    If,
    Let,
    Stmt,
    Store,
    Wait,
)
from loopwright_compiler.lower.tidy import facts_inside
from loopwright_compiler.pipeline.stage import Pipeline
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.target import InstructionSet, Target

MOST_BLOCKS: Final = (2**31 - 1, 65535, 65535)
"""Along x, y and z. A larger grid is launched in pieces."""

_MOST_HOISTED: Final = 32
"""Each holds a register throughout its loop."""

_GLOBAL: Final = "ptr addrspace(1)"
SHARED_MEMORY: Final = Value(SHARED_POINTER, 0, "@shared_memory")


@dataclass(frozen=True, slots=True)
class Signature:
    """A kernel takes its threads' scratch space and the bytes that each has there, and then these.

    `origins` are the axes along which it may be launched in pieces. For each it takes the piece's first block. A
    version with bulk copies takes their maps last.
    """

    shapes: Mapping[Buffer, tuple[Expr, ...]]
    variables: tuple[Var, ...]
    origins: tuple[int, ...]


class ThreadEmitter(Emitter):
    values: ThreadValues

    def __init__(
        self,
        module: Module,
        isa: InstructionSet,
        pipeline: Pipeline,
        kernel: Kernel,
        widths: Widths,
        alignment: Alignment,
    ) -> None:
        super().__init__(module, Target(isa, 1), pipeline.facts)
        self._kernel, self._depth = kernel, 0
        self._shapes: dict[Buffer, tuple[Expr, ...]] = {}
        """Those of the buffers in global and shared memory."""
        self.maps: dict[TensorMap, Value] = {}
        self.values = ThreadValues(self.function, isa, self._fold, pipeline, widths, alignment)

    def define(self, name: str, signature: Signature) -> None:
        function, kernel = self.function, self._kernel
        scratch, stride = function.parameter(_GLOBAL, "noalias"), function.parameter("i64")
        self._take(signature)
        self.maps = {tensor_map: bulk.map_parameter(function) for tensor_map in bulk.tensor_maps(kernel)}
        for buffer, offset in kernel.shared.offsets.items():
            start = function.offset(SHARED_MEMORY, "i8", self.values.narrow(offset))
            self.values.storage[buffer] = Storage(start, kernel.shared.shapes[buffer])
        self._shapes = {buffer: storage.shape for buffer, storage in self.values.storage.items()}
        thread: Expr = ZERO
        for index, extent in zip((*BLOCK_INDICES, *THREAD_INDICES), (*kernel.grid, *kernel.block), strict=True):
            thread = thread * extent + index
        self.scratch = function.offset(scratch, "i8", function.binary("mul", self.values.of(thread), stride))
        if FAULT_FLAG in signature.shapes and any(build.is_op(node, "fault") for node in all_nodes(kernel)):
            self._watching_for_faults(kernel)
        else:
            self._inside(kernel)
        function.do("ret void")
        # These bounds tell ptxas how many registers a thread may have.
        extents = [extent.value for extent in kernel.block if isinstance(extent, Const)]
        bounds = ",".join(map(str, extents if len(extents) == 3 else [MOST_THREADS_PER_BLOCK]))
        # Registers can move between warps only if it is known that a block starts with all of them.
        alone = ' "nvvm.minctasm"="1"' * moves_registers(kernel)
        function.define_as(f"ptx_kernel void @{name}", f'#0 "nvvm.maxntid"="{bounds}"{alone}')

    def _take(self, signature: Signature) -> None:
        function, values, kernel = self.function, self.values, self._kernel
        changed = changed_buffers(kernel) | {FAULT_FLAG}
        for buffer, shape in signature.shapes.items():
            # LLVM reads what is `noalias readonly` through the non-coherent cache.
            pointer = function.parameter(_GLOBAL, "noalias" if buffer in changed else "noalias readonly")
            values.storage[buffer] = Storage(pointer, shape)
        for variable in signature.variables:
            value = function.parameter(memory_type(variable.dtype))
            values.bind(variable, function.compare("icmp ne", value, 0) if variable.dtype is BOOL else value)
        for axis, (block, thread) in enumerate(zip(BLOCK_INDICES, THREAD_INDICES, strict=True)):
            number = self._special_register("ctaid", axis, kernel.grid[axis])
            if axis in signature.origins:
                number = function.binary("add", function.convert("zext", number, "i64"), function.parameter("i64"))
            values.bind(block, number)
            number = self._special_register("tid", axis, kernel.block[axis])
            # A warp has registers in common, for descriptors and slots. A shuffle shows ptxas that its lanes agree.
            is_common = axis and matrices.has_products(kernel) and kernel.block[axis] is not ONE
            values.bind(thread, warp.of_first_lane(function, number) if is_common else number)

    def _watching_for_faults(self, kernel: Kernel) -> None:
        """The thread keeps its own flag in a register until it ends, so that a checked read needs no real branch."""
        function, storage = self.function, self.values.storage
        flag, storage[FAULT_FLAG] = storage[FAULT_FLAG].pointer, Storage(own := function.stack("i32"), ())
        function.store(integer(0, "i32"), own, 4)
        self._inside(kernel)
        seen = function.load("i32", 0, own, 4)
        self._either(function.compare("icmp ne", seen, 0), lambda: function.store(seen, flag, 4))

    def _special_register(self, name: str, axis: int, extent: Expr) -> Value:
        limit = min(self._facts.upper(extent), MOST_BLOCKS[axis] if name == "ctaid" else MOST_THREADS_PER_BLOCK)
        callee = f"@llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[axis]}()"
        self.function.module.declarations[f"declare i32 {callee}"] = None
        return self.function.let("i32", 0, f"call range(i32 0, {max(limit, 1)}) i32 {callee}")

    def _inside(self, statement: Kernel | Let) -> None:
        with self.values.knowing(facts_inside(statement, self.values.facts)):
            self.emit(statement.body)

    def _given(self, condition: Expr, body: Stmt) -> None:
        if not stmt.is_nothing(body):
            with self.values.knowing(self.values.facts.assume(condition)):
                self.emit(body)

    def emit(self, statement: Stmt) -> None:
        values = self.values
        match statement:
            case Store(writes) if len(writes) > 1:
                values.branch_together([write.value for write in writes])
                super().emit(statement)
            case If(condition, then, otherwise):
                test = values.of(condition)
                if condition.from_data and matrices.has_products(statement):
                    word = warp.of_first_lane(self.function, self.function.convert("zext", test, "i32"))
                    test = self.function.compare("icmp ne", word, 0)
                self._either(test, lambda: self._given(condition, then), lambda: self._given(~condition, otherwise))
            case For():
                with values.scope(None):
                    self._for(statement)
            case Let(variable, value):
                with values.scope(None):
                    self._name(variable, value)
                    self._inside(statement)
            case Barrier():
                warp.barrier(self.function)
                values.forget(*self._kernel.shared.offsets)
            case Copy():
                if not copies.start(values, statement):
                    self.emit(copies.as_store(statement))
            case Commit():
                copies.commit(self.function)
            case Wait(pending):
                copies.wait(self.function, pending)
                values.forget(*self._kernel.shared.offsets)
            case _ if isinstance(statement, MatrixStatement):
                matrices.emit(values, statement)
            case _ if isinstance(statement, bulk.BulkStatement):
                bulk.emit(values, statement, self.maps)
                values.forget(*self._kernel.shared.offsets)
            case _:
                super().emit(statement)

    def _allocate(self, statement: Allocate, earlier: tuple[Lease, ...] = ()) -> None:
        if statement.scope == "shared":
            self.values.forget(statement.buffer)
            self.emit(statement.body)
        else:
            super()._allocate(statement, earlier)

    def _name(self, variable: Var, value: Expr) -> None:
        self.values.depths[variable] = self.values.depth(value)
        self.values.bind(variable, self.values.of(value))

    def _for(self, loop: For) -> None:
        values = self.values
        start, stop = map(
            values.narrow if loop.variable in values.widths.narrow else values.of, (loop.start, loop.stop)
        )
        self._hoist_indices(loop.body)
        values.depths[loop.variable] = self._depth = self._depth + 1
        with values.knowing(facts_inside(loop, values.facts)):
            self._loop(loop.variable, start, stop, loop.body)
        self._depth -= 1

    def _hoist_indices(self, body: Stmt) -> None:
        """Neither LLVM's code generator nor ptxas moves cheap arithmetic out of a loop, however much there is."""
        values, meanings = self.values, defaultdict[Var, set[Expr]](set)
        for part in stmt.statements(body):
            if isinstance(part, Let | For):
                meanings[part.variable].add(part.value if isinstance(part, Let) else part.variable)
        for variable, (value, *others) in meanings.items():
            if not others and values.is_ready(value):
                self._name(variable, value)
        outside = [(b, self._shapes[b], i) for b, i in accesses(body) if b in self._shapes and b in values.widths.small]
        positions = dict.fromkeys([(buffer, position_in(indices, shape)) for buffer, shape, indices in outside])
        tested = [node.children[0] for node in all_nodes(body) if build.is_op(node, "nonneg")]
        indices = [position for _, position in positions] + [index for index in tested if index in values.widths.narrow]
        parts = dict.fromkeys([part for index in indices for part in steady_parts(index, values.is_ready)])
        if len(parts) <= _MOST_HOISTED:
            for index in parts:
                values.narrow(index)
            for buffer, position in [place for place in positions if place[0] in self._kernel.shared.offsets]:
                steady = [term for term in build.linear_parts(position)[0] if values.is_ready(term[0])]
                values.pointer_at(buffer, build.from_parts(tuple(steady)))
