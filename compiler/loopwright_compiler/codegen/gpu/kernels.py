"""Turns a program into kernels that are ready to emit, and holds them to the architecture's limits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Final

from loopwright_compiler.codegen.gpu.audit import FAULT_RECORD, SINGLE, audit_launch, is_audit
from loopwright_compiler.codegen.gpu.reductions import Reductions
from loopwright_compiler.codegen.gpu.roles import launched
from loopwright_compiler.codegen.gpu.scalars import as_scalars
from loopwright_compiler.codegen.gpu.shared import SharedMemory, lay_out
from loopwright_compiler.codegen.gpu.unrolling import unroll_further
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import FALSE, FAULT_FLAG, TRUE, Const, Expr
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import Product
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    Allocate,
    AllReduce,
    Block,
    For,
    If,
    Lanes,
    Launch,
    Produce,
    Stmt,
    Store,
    Write,
    block,
)
from loopwright_compiler.lower.gpu.limits import MOST_THREADS_ALONG_Z
from loopwright_compiler.lower.program import CompilerBug, Program, Routine
from loopwright_compiler.lower.tidy import facts_inside, map_inside
from loopwright_compiler.lower.verify import violations
from loopwright_compiler.pipeline.stage import Numbering, Requirement
from loopwright_compiler.schedule.state import refusal
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK, Architecture
from loopwright_runtime.manifest import Fault

_FIRST_ID: Final = 1 << 40


@dataclass(frozen=True, slots=True)
class Kernel(Launch):
    """A launch with neither lanes nor reductions across threads left in it."""

    shared: SharedMemory
    consumers: tuple[Expr, ...]
    """The shape of a block without its producer."""

    @property
    def has_descriptors(self) -> bool:
        return any(isinstance(part, Product) and part.described for part in stmt.statements(self))


def as_kernels(program: Program, architecture: Architecture) -> Program:
    """Outside its kernels the result only allocates."""
    pipeline = program.pipeline
    planner = _Planner(pipeline.facts, architecture, list(pipeline.faults))
    prepare, run = planner.routine(program.prepare), planner.routine(program.run)
    outer = (*pipeline.inputs, *pipeline.results, *program.prepared)
    tensors = frozenset([FAULT_FLAG, FAULT_RECORD, *[tensor.buffer for tensor in outer]])
    both = block([prepare.body, run.body])
    for violation in violations(both, frozenset(pipeline.sizes), frozenset(pipeline.scalars), tensors):
        raise CompilerBug(f"after as_kernels: {violation}")
    # `shapes` checks what `run` requires, and should tell of any refusal before a caller prepares.
    early = tuple([need for need in prepare.requirements if need not in program.prepare.requirements])
    run = replace(run, requirements=(*run.requirements, *early))
    return replace(program, pipeline=replace(pipeline, faults=tuple(planner.faults)), prepare=prepare, run=run)


class _Planner:
    def __init__(self, facts: Facts, architecture: Architecture, faults: list[Fault]) -> None:
        self._facts, self._architecture, self.faults = facts, architecture, faults
        self._numbering = Numbering(_FIRST_ID)

    def routine(self, routine: Routine) -> Routine:
        body = routine.body
        if FAULT_FLAG in stmt.free_buffers(body):
            body = block([Store((Write(FAULT_FLAG, (), Const(0, FAULT_FLAG.dtype)),)), body])
        body = self._on_host(body)
        kernels = [part for part in stmt.statements(body) if isinstance(part, Kernel)]
        limits = [need for kernel in kernels for need in self._limits(kernel, routine.has_work)]
        return replace(routine, body=body, requirements=(*routine.requirements, *limits))

    def _on_host(self, statement: Stmt, *, audits: bool = False) -> Stmt:
        if isinstance(statement, If) and is_audit(statement):
            return self._on_host(statement.then, audits=True)
        if isinstance(statement, Block | Allocate):
            return stmt.map_children(statement, lambda part: self._on_host(part, audits=audits))
        if audits:  # It seldom runs, so it is not worth unrolling.
            return self._kernel(audit_launch(statement, self._numbering))
        launch = statement if isinstance(statement, Launch) else Launch(SINGLE, SINGLE, statement)
        return self._kernel(replace(launch, body=unroll_further(launch.body, facts_inside(launch, self._facts))))

    def _kernel(self, launch: Launch) -> Kernel:
        facts = facts_inside(launch, self._facts)
        reductions = Reductions(launch.block, self._numbering, facts, self._architecture.capability)
        body = _spelled_out(launch.body, facts, reductions, repeats=False)
        return Kernel(launch.grid, launched(body, launch.block), *lay_out(body, self._facts), launch.block)

    def _limits(self, kernel: Kernel, has_work: Expr) -> Iterator[Requirement]:
        stage = next((part.stage for part in stmt.statements(kernel) if isinstance(part, Produce)), "")
        names = ", ".join(dict.fromkeys([buffer.name for buffer in kernel.shared.offsets]))
        gpu, fewer = self._architecture, "split the loops that are bound to threads, and bind the inner ones"
        for needed, limit, what, advice in (
            (build.product(kernel.block), MOST_THREADS_PER_BLOCK, "threads", fewer),
            (kernel.block[2], MOST_THREADS_ALONG_Z, "threads along threadIdx.z", fewer),
            (
                kernel.shared.size,
                gpu.shared_bytes_per_block,
                f"bytes of shared memory (for {names})",
                "use smaller tiles, or compute the shared stages further in",
            ),
        ):
            fits = simplify(needed <= limit, self._facts)
            amount = f"{needed.value:,}" if isinstance(needed, Const) else "more" if fits is FALSE else "$0"
            cause = f"a block of {stage} needs {amount} {what}, and the limit on {gpu.name} is {limit:,}; {advice}"
            if fits is FALSE:
                raise refusal(cause)
            if fits is not TRUE:
                self.faults.append(Fault("sizes", f"with these sizes, {cause}", 1, 1))
                yield Requirement(~has_work | fits, len(self.faults), (needed,))


def _spelled_out(statement: Stmt, facts: Facts, reductions: Reductions, *, repeats: bool) -> Stmt:
    """The statement without lanes and without reductions across threads."""
    match statement:
        case Lanes():
            return as_scalars(statement, facts)
        case AllReduce():
            return reductions.spell_out([statement], repeats=repeats)
        case Block(parts):
            done: list[Stmt] = []
            for buffers, run in groupby(parts, lambda part: part.buffers if isinstance(part, AllReduce) else None):
                if buffers:
                    done.append(reductions.spell_out([p for p in run if isinstance(p, AllReduce)], repeats=repeats))
                else:
                    done += [_spelled_out(part, facts, reductions, repeats=repeats) for part in run]
            return block(done)
    repeats = repeats or isinstance(statement, For)
    return map_inside(statement, facts, lambda child, inner: _spelled_out(child, inner, reductions, repeats=repeats))
