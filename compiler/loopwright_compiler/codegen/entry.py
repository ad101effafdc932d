"""The functions that an artifact exports. `loopwright_runtime.manifest` describes how they are called."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final

from loopwright_compiler.codegen.lanes import Storage
from loopwright_compiler.codegen.statements import Emitter, aligned_bytes
from loopwright_compiler.codegen.text import Module, Value, integer, memory_type
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FAULT_FLAG, ZERO, Expr, Load, Var
from loopwright_compiler.ir.stmt import Stmt, when
from loopwright_compiler.lower.program import Program, Routine
from loopwright_compiler.pipeline.stage import Requirement, Tensor
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.target import Target

EXPORTED: Final = "@exported_"
"""Stands for the symbol until that is known."""


@dataclass(frozen=True, slots=True)
class Source:
    """LLVM IR whose exported names start with `symbol`, which differs between any two kernels that do."""

    text: str
    symbol: str


def emit_module(program: Program, target: Target, name: str) -> Source:
    entries = Entries(program, target)
    entries.emit()
    return entries.source(name)


def identifier(name: str) -> str:
    """As much of an operator's name as every assembler and linker accepts."""
    return f"lw_{re.sub('[^A-Za-z0-9]+', '_', name).strip('_')[:40] or 'kernel'}"


class Entries:
    """Writes the exported functions. A GPU's launcher differs in how a routine's body is run."""

    def __init__(self, program: Program, target: Target) -> None:
        self.module, self._program, self._pipeline, self._target = Module(), program, program.pipeline, target
        self._prepared_offsets: list[Expr] = [ZERO]
        for tensor in program.prepared:
            self._prepared_offsets.append(self._prepared_offsets[-1] + aligned_bytes(tensor.buffer.dtype, tensor.shape))

    def emit(self) -> None:
        program = self._program
        self._shapes()
        self._size_function("prepared_bytes", build.select(program.prepare.has_work, self._prepared_offsets[-1], ZERO))
        needs = [self._routine("prepare", program.prepare), self._routine("run", program.run)]
        self._size_function("workspace_bytes", build.maximum(*needs))

    def source(self, name: str) -> Source:
        module, isa = self.module, self._target.isa
        # Without "no-builtins" LLVM may turn a loop into a call to the C library.
        attributes = f'attributes #0 = {{ nounwind "no-builtins" "prefer-vector-width"="{isa.vector_bytes * 8}" }}'
        text = "\n\n".join([f'target triple = "{isa.triple}"', *module.definitions, *module.declarations, attributes])
        digest = hashlib.sha256(f"{isa.name}\n{text}".encode()).hexdigest()
        symbol = f"{identifier(name)}_{digest[:12]}"
        return Source(text.replace(EXPORTED, f"@{symbol}_") + "\n", symbol)

    def _emitter(self) -> Emitter:
        return Emitter(self.module, self._target, self._pipeline.facts)

    def _start(self, variables: Sequence[Var]) -> tuple[Emitter, Value]:
        """A function whose first parameter points to the values of these variables."""
        emitter = self._emitter()
        function, slots = emitter.function, emitter.function.parameter("ptr")
        for slot, variable in enumerate(variables):
            value = function.load(memory_type(variable.dtype), 0, function.offset(slots, "i64", slot), 8)
            emitter.values.bind(variable, function.compare("icmp ne", value, 0) if variable.dtype is BOOL else value)
        return emitter, slots

    def _write_all(self, emitter: Emitter, numbers: Iterable[Expr], array: Value) -> None:
        for slot, number in enumerate(numbers):
            emitter.function.store(emitter.values.of(number), emitter.function.offset(array, "i64", slot), 8)

    def _check(self, emitter: Emitter, routine: Routine, details: Value | None = None) -> None:
        function = emitter.function
        for requirement in routine.requirements:
            met, broken = function.label(), function.label()
            function.branch(emitter.values.of(_as_called(requirement, routine)), met, broken)
            function.begin(broken)
            with emitter.values.scope(None):
                if details:
                    self._write_all(emitter, requirement.details, details)
            function.do(f"ret i32 {requirement.fault}")
            function.begin(met)

    def _shapes(self) -> None:
        emitter, _ = self._start(self._pipeline.sizes)
        dimensions, details = emitter.function.parameter("ptr"), emitter.function.parameter("ptr")
        self._check(emitter, self._program.run, details)
        tensors = (*self._pipeline.inputs, *self._pipeline.results)
        self._write_all(emitter, [extent for tensor in tensors for extent in tensor.shape], dimensions)
        emitter.function.do("ret i32 0")
        emitter.function.define(f"{EXPORTED}shapes", "i32", exported=True)

    def _size_function(self, name: str, size: Expr) -> None:
        emitter, _ = self._start(self._pipeline.sizes)
        emitter.function.do(f"ret {emitter.values.of(size)}")
        emitter.function.define(f"{EXPORTED}{name}", "i64", exported=True)

    def _passed(self) -> tuple[Tensor, ...]:
        """What the slots after the sizes and the scalars point to."""
        return (*self._pipeline.inputs, *self._pipeline.results)

    def _routine(self, name: str, routine: Routine) -> Expr:
        """Returns the bytes of workspace that it needs."""
        pipeline = self._pipeline
        variables = (*pipeline.sizes, *pipeline.scalars)
        emitter, slots = self._start(variables)
        function, values = emitter.function, emitter.values
        prepared, emitter.scratch, emitter.pool = [function.parameter("ptr") for _ in range(3)]
        self._check(emitter, routine)
        for slot, tensor in enumerate(self._passed(), len(variables)):
            pointer = function.load("ptr", 0, function.offset(slots, "i64", slot), 8)
            values.storage[tensor.buffer] = Storage(pointer, tensor.shape)
        for tensor, offset in zip(self._program.prepared, self._prepared_offsets, strict=False):
            values.storage[tensor.buffer] = Storage(function.offset(prepared, "i8", values.of(offset)), tensor.shape)
        values.storage[FAULT_FLAG] = Storage(function.stack("i32"), ())
        function.store(integer(0, "i32"), values.storage[FAULT_FLAG].pointer, 4)
        workspace = self._body(emitter, name, when(routine.has_work, routine.body))
        function.do(f"ret {values.of(Load(FAULT_FLAG, ()))}")
        function.define(f"{EXPORTED}{name}", "i32", exported=True)
        return build.select(routine.has_work, workspace, ZERO)

    def _body(self, emitter: Emitter, name: str, body: Stmt) -> Expr:
        inner, arguments = emitter.outline(body, with_pool=True)
        inner.splits_stages = True
        inner.emit(body)
        emitter.function.call(inner.finish(name), [emitter.scratch, *arguments])
        return inner.workspace


def _as_called(requirement: Requirement, routine: Routine) -> Expr:
    """A proof of bounds applies only to a call that has work."""
    return requirement.condition if requirement.buffer is None else ~routine.has_work | requirement.condition
