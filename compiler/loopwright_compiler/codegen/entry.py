"""The functions that an artifact exports. `loopwright_runtime.manifest` describes how they are called."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Final

from loopwright_compiler.bundle import Bundle, Member
from loopwright_compiler.codegen.lanes import Storage
from loopwright_compiler.codegen.statements import Emitter
from loopwright_compiler.codegen.text import Function, Module, Value, integer, memory_type
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FAULT_FLAG, ZERO, Expr, Load, Var
from loopwright_compiler.ir.stmt import Stmt, is_nothing, when
from loopwright_compiler.lower.program import Program, Routine
from loopwright_compiler.pipeline.stage import Pipeline, Requirement, Tensor
from loopwright_compiler.variants import condition_of
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.target import Target

EXPORTED: Final = "@exported_"
"""Stands for the symbol until that is known."""


@dataclass(frozen=True, slots=True)
class Source:
    """LLVM IR whose exported names start with `symbol`, which differs between any two kernels that do."""

    text: str
    symbol: str


def emit_module(bundle: Bundle, target: Target, name: str) -> Source:
    entries = Entries(bundle, target)
    entries.emit()
    return entries.source(name)


def identifier(name: str) -> str:
    """As much of an operator's name as every assembler and linker accepts."""
    return f"lw_{re.sub('[^A-Za-z0-9]+', '_', name).strip('_')[:40] or 'kernel'}"


class Entries:
    """Writes the exported functions. A GPU's launcher differs in how a routine's body is run."""

    def __init__(self, bundle: Bundle, target: Target) -> None:
        self.module, self._bundle, self._pipeline, self._target = Module(), bundle, bundle.pipeline, target

    def emit(self) -> None:
        bundle, first = self._bundle, self._bundle.members[0]
        self._shapes()
        self._size_function("prepared_bytes", bundle.prepared_bytes)
        if bundle.is_plain:
            prepare = replace(first.prepare, requirements=bundle.prepare_requirements)
            needs = [self._routine("prepare", first, prepare)[1], self._routine("run", first, first.program.run)[1]]
        else:
            needs = [self._prepare_all(), self._run_one()]
        self._size_function("workspace_bytes", build.maximum(*needs))

    def source(self, name: str) -> Source:
        module, isa = self.module, self._target.isa
        # Without "no-builtins" LLVM may turn a loop into a call to the C library.
        attributes = f'attributes #0 = {{ nounwind "no-builtins" "prefer-vector-width"="{isa.vector_bytes * 8}" }}'
        text = "\n\n".join([f'target triple = "{isa.triple}"', *module.definitions, *module.declarations, attributes])
        digest = hashlib.sha256(f"{isa.name}\n{text}".encode()).hexdigest()
        symbol = f"{identifier(name)}_{digest[:12]}"
        return Source(text.replace(EXPORTED, f"@{symbol}_") + "\n", symbol)

    def _emitter(self, pipeline: Pipeline) -> Emitter:
        return Emitter(self.module, self._target, pipeline.facts)

    def _start(self, variables: Sequence[Var], pipeline: Pipeline | None = None) -> tuple[Emitter, Value]:
        """A function whose first parameter points to the values of these variables."""
        emitter = self._emitter(pipeline or self._pipeline)
        function, slots = emitter.function, emitter.function.parameter("ptr")
        for slot, variable in enumerate(variables):
            value = function.load(memory_type(variable.dtype), 0, function.offset(slots, "i64", slot), 8)
            emitter.values.bind(variable, function.compare("icmp ne", value, 0) if variable.dtype is BOOL else value)
        return emitter, slots

    def _write_all(self, emitter: Emitter, numbers: Iterable[Expr], array: Value) -> None:
        for slot, number in enumerate(numbers):
            emitter.function.store(emitter.values.of(number), emitter.function.offset(array, "i64", slot), 8)

    def _check(
        self, emitter: Emitter, needs: Iterable[Requirement], has_work: Expr, details: Value | None = None
    ) -> None:
        function = emitter.function
        for requirement in needs:
            met, broken = function.label(), function.label()
            function.branch(emitter.values.of(_as_called(requirement, has_work)), met, broken)
            function.begin(broken)
            with emitter.values.scope(None):
                if details:
                    self._write_all(emitter, requirement.details, details)
            function.do(f"ret i32 {requirement.fault}")
            function.begin(met)

    def _shapes(self) -> None:
        emitter, _ = self._start(self._pipeline.sizes)
        dimensions, details = emitter.function.parameter("ptr"), emitter.function.parameter("ptr")
        self._check(emitter, self._bundle.requirements, self._pipeline.has_work, details)
        tensors = (*self._pipeline.inputs, *self._pipeline.results)
        self._write_all(emitter, [extent for tensor in tensors for extent in tensor.shape], dimensions)
        emitter.function.do("ret i32 0")
        emitter.function.define(f"{EXPORTED}shapes", "i32", exported=True)

    def _size_function(self, name: str, size: Expr) -> None:
        emitter, _ = self._start(self._pipeline.sizes)
        emitter.function.do(f"ret {emitter.values.of(size)}")
        emitter.function.define(f"{EXPORTED}{name}", "i64", exported=True)

    def _passed(self, program: Program) -> tuple[Tensor, ...]:
        """What the slots after the sizes and the scalars point to."""
        return (*program.pipeline.inputs, *program.pipeline.results)

    def _routine(self, role: str, member: Member, routine: Routine) -> tuple[str, Expr]:
        """Returns the function's name, and the bytes of workspace that it needs."""
        variables, program = (*self._pipeline.sizes, *self._pipeline.scalars), member.program
        emitter, slots = self._start(variables, program.pipeline)
        function, values = emitter.function, emitter.values
        prepared, emitter.scratch, emitter.pool = [function.parameter("ptr") for _ in range(3)]
        self._check(emitter, routine.requirements, routine.has_work)
        for slot, tensor in enumerate(self._passed(program), len(variables)):
            pointer = function.load("ptr", 0, function.offset(slots, "i64", slot), 8)
            values.storage[tensor.buffer] = Storage(pointer, tensor.shape)
        for tensor in program.prepared:
            pointer = function.offset(prepared, "i8", values.of(member.offsets[tensor.buffer]))
            values.storage[tensor.buffer] = Storage(pointer, tensor.shape)
        values.storage[FAULT_FLAG] = Storage(function.stack("i32"), ())
        function.store(integer(0, "i32"), values.storage[FAULT_FLAG].pointer, 4)
        workspace = self._body(emitter, role, when(routine.has_work, routine.body))
        function.do(f"ret {values.of(Load(FAULT_FLAG, ()))}")
        name = f"{EXPORTED}{role}" if self._bundle.is_plain else self.module.fresh_name(f"variant.{role}")
        function.define(name, "i32", exported=self._bundle.is_plain)
        return name, build.select(routine.has_work, workspace, ZERO)

    def _dispatcher(self, needs: Iterable[Requirement]) -> tuple[Emitter, Callable[[str], Value]]:
        """Starts `prepare` or `run`, and gives a way to pass its arguments on to a variant's, for a status."""
        emitter, slots = self._start(self._pipeline.sizes)
        arguments = ", ".join(map(str, [slots, *[emitter.function.parameter("ptr") for _ in range(3)]]))
        self._check(emitter, needs, self._pipeline.has_work)
        return emitter, lambda name: emitter.function.let("i32", 0, f"call i32 {name}({arguments})")

    def _prepare_all(self) -> Expr:
        emitter, call = self._dispatcher(self._bundle.prepare_requirements)
        function, needs = emitter.function, list[Expr]()
        for member in [member for member in self._bundle.members if not is_nothing(member.prepare.body)]:
            name, need = self._routine("prepare", member, member.prepare)
            needs.append(need)
            status = call(name)
            with _leaving_if(function, function.compare("icmp ne", status, 0)):
                function.do(f"ret {status}")
        function.do("ret i32 0")
        function.define(f"{EXPORTED}prepare", "i32", exported=True)
        return build.maximum(ZERO, *needs)

    def _run_one(self) -> Expr:
        """The checks leave only sizes that some variant serves, so the last needs no test."""
        *others, last = self._bundle.members
        emitter, call = self._dispatcher(self._bundle.requirements)
        function, needs = emitter.function, list[tuple[Expr, Expr]]()
        for member in others:
            name, need = self._routine("run", member, replace(member.program.run, requirements=()))
            needs.append((condition := condition_of(member.bounds, self._pipeline), need))
            with _leaving_if(function, emitter.values.of(condition)):
                function.do(f"ret {call(name)}")
        name, workspace = self._routine("run", last, replace(last.program.run, requirements=()))
        function.do(f"ret {call(name)}")
        function.define(f"{EXPORTED}run", "i32", exported=True)
        for condition, need in reversed(needs):
            workspace = build.select(condition, need, workspace)
        return workspace

    def _body(self, emitter: Emitter, name: str, body: Stmt) -> Expr:
        inner, arguments = emitter.outline(body, with_pool=True)
        inner.splits_stages = True
        inner.emit(body)
        emitter.function.call(inner.finish(name), [emitter.scratch, *arguments])
        return inner.workspace


@contextmanager
def _leaving_if(function: Function, test: Value) -> Iterator[None]:
    """The block must return."""
    leaves, stays = function.label(), function.label()
    function.branch(test, leaves, stays)
    function.begin(leaves)
    yield
    function.begin(stays)


def _as_called(requirement: Requirement, has_work: Expr) -> Expr:
    """A proof of bounds applies only to a call that has work."""
    return requirement.condition if requirement.buffer is None else ~has_work | requirement.condition
