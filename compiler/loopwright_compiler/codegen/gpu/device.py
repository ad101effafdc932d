"""Emits the functions that run on a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from loopwright_compiler.codegen.gpu import copies, warp
from loopwright_compiler.codegen.gpu.alignment import Alignment
from loopwright_compiler.codegen.gpu.kernels import Kernel
from loopwright_compiler.codegen.gpu.shared import SHARED_ALIGNMENT
from loopwright_compiler.codegen.gpu.values import AMPERE, ThreadValues
from loopwright_compiler.codegen.gpu.widths import Widths
from loopwright_compiler.codegen.invariants import changed_buffers
from loopwright_compiler.codegen.lanes import Storage
from loopwright_compiler.codegen.statements import Emitter, Lease
from loopwright_compiler.codegen.text import Module, Value, memory_type
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import FAULT_FLAG, TRUE, ZERO, Buffer, Const, Expr, Var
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
    Wait,
)
from loopwright_compiler.lower.tidy import facts_inside
from loopwright_compiler.pipeline.stage import Pipeline
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK, Architecture
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.target import InstructionSet, Target

MOST_BLOCKS: Final = (2**31 - 1, 65535, 65535)
"""Along x, y and z. A larger grid is launched in pieces."""

_GLOBAL: Final = "ptr addrspace(1)"
_SHARED: Final = Value("ptr addrspace(3)", 0, "@shared_memory")


def instruction_set(architecture: Architecture) -> InstructionSet:
    """LLVM picks the oldest version of PTX that has the architecture, which the most drivers can load."""
    features = (AMPERE,) if architecture.capability >= 80 else ()
    return InstructionSet(architecture.name, "nvptx64-nvidia-cuda", f"sm_{architecture.capability}", features, 16, 0)


@dataclass(frozen=True, slots=True)
class Signature:
    """A kernel takes its threads' scratch space and the bytes that each has there, and then these.

    `origins` are the axes along which it may be launched in pieces. For each it takes the piece's first block.
    """

    shapes: Mapping[Buffer, tuple[Expr, ...]]
    variables: tuple[Var, ...]
    origins: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Version:
    """A kernel's function. It may run if `condition` holds, and each of `pointers` is a multiple of its number."""

    name: str
    condition: Expr
    pointers: Mapping[Buffer, int]
    scratch_per_thread: Expr


class DeviceCode:
    """A program's kernels.

    A kernel's first version counts on what is usual: tensors and rows aligned for wide accesses, and indices that fit
    in 32 bits. Where a call might break that, there is a general version too.
    """

    def __init__(self, pipeline: Pipeline, architecture: Architecture, prefix: str) -> None:
        self._pipeline, self._prefix, self.isa = pipeline, prefix, instruction_set(architecture)
        self._usual, self._general = Module(), Module()

    def add(self, kernel: Kernel, outer: Mapping[Buffer, Storage]) -> tuple[Signature, list[Version]]:
        buffers = sorted(stmt.free_buffers(kernel), key=lambda buffer: buffer.id)
        shapes = {buffer: outer[buffer].shape for buffer in buffers}
        variables = stmt.free_variables(kernel).union(*[e.variables for shape in shapes.values() for e in shape])
        origins = [axis for axis in range(3) if self._pipeline.facts.upper(kernel.grid[axis]) > MOST_BLOCKS[axis]]
        signature = Signature(shapes, tuple(sorted(variables, key=lambda variable: variable.id)), tuple(origins))
        usual = self._version(kernel, signature, f"{self._prefix}_{len(self._usual.definitions)}", may_assume=True)
        if usual.condition is TRUE and not usual.pointers:
            return signature, [usual]
        return signature, [usual, self._version(kernel, signature, f"{usual.name}_general", may_assume=False)]

    def _version(self, kernel: Kernel, signature: Signature, name: str, *, may_assume: bool) -> Version:
        pipeline = self._pipeline
        inner = [part for part in stmt.statements(kernel) if isinstance(part, Allocate)]
        shared = {part.buffer: part.shape for part in inner if part.scope == "shared"}
        shapes = {**signature.shapes, **{part.buffer: part.shape for part in inner}}
        widths = Widths(kernel, shapes, pipeline.sizes if may_assume else ())
        tensors = {tensor.buffer for tensor in (*pipeline.inputs, *pipeline.results)}
        alignment = Alignment(kernel, {**signature.shapes, **shared}, tensors, may_assume=may_assume)
        module = self._usual if may_assume else self._general
        emitter = _ThreadEmitter(module, self.isa, pipeline, kernel, widths, alignment)
        emitter.define(name, signature)
        multiples = [build.apply("eq", size % factor, 0) for size, factor in alignment.sizes.items()]
        return Version(name, build.all_of([widths.condition, *multiples]), alignment.pointers, emitter.workspace)

    @property
    def text(self) -> str:
        """LLVM IR, in which the general versions come last."""
        return "\n\n".join(
            [
                f'target triple = "{self.isa.triple}"',
                f"{_SHARED.name} = external addrspace(3) global [0 x i8], align {SHARED_ALIGNMENT}",
                *self._usual.definitions,
                *self._general.definitions,
                *(self._usual.declarations | self._general.declarations),
                'attributes #0 = { convergent nounwind "no-builtins" }\n',
            ]
        )


class _ThreadEmitter(Emitter):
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
        self._kernel = kernel
        self.values = ThreadValues(self.function, isa, self._fold, pipeline.facts, widths, alignment)

    def define(self, name: str, signature: Signature) -> None:
        function, kernel = self.function, self._kernel
        scratch, stride = function.parameter(_GLOBAL, "noalias"), function.parameter("i64")
        self._take(signature)
        thread: Expr = ZERO
        for index, extent in zip((*BLOCK_INDICES, *THREAD_INDICES), (*kernel.grid, *kernel.block), strict=True):
            thread = thread * extent + index
        self.scratch = function.offset(scratch, "i8", function.binary("mul", self.values.of(thread), stride))
        self._inside(kernel)
        function.do("ret void")
        # These bounds tell ptxas how many registers a thread may have.
        extents = [extent.value for extent in kernel.block if isinstance(extent, Const)]
        bounds = ",".join(map(str, extents if len(extents) == 3 else [MOST_THREADS_PER_BLOCK]))
        function.define_as(f"ptx_kernel void @{name}", f'#0 "nvvm.maxntid"="{bounds}"')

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
            values.bind(thread, self._special_register("tid", axis, kernel.block[axis]))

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
            case If(condition, then, otherwise):
                test = values.of(condition)
                self._either(test, lambda: self._given(condition, then), lambda: self._given(~condition, otherwise))
            case For(variable, start, stop, body):
                first, end = map(values.narrow if variable in values.widths.narrow else values.of, (start, stop))
                with values.knowing(facts_inside(statement, values.facts)):
                    self._loop(variable, first, end, body)
            case Let(variable, value):
                with values.scope(None):
                    values.bind(variable, values.of(value))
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
            case _:
                super().emit(statement)

    def _allocate(self, statement: Allocate, earlier: tuple[Lease, ...] = ()) -> None:
        if statement.scope != "shared":
            super()._allocate(statement, earlier)
            return
        offset = self.values.narrow(self._kernel.shared.offsets[statement.buffer])
        self.values.storage[statement.buffer] = Storage(self.function.offset(_SHARED, "i8", offset), statement.shape)
        self.values.forget(statement.buffer)
        self.emit(statement.body)
