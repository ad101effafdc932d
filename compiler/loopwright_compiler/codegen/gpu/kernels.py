"""Turns a program into kernels that are ready to emit, and holds them to the architecture's limits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Final

from loopwright_compiler.codegen.gpu.reductions import Reductions
from loopwright_compiler.codegen.gpu.scalars import as_scalars
from loopwright_compiler.codegen.gpu.shared import SharedMemory, lay_out
from loopwright_compiler.codegen.gpu.unrolling import unroll_further
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import FALSE, FAULT_FLAG, ONE, TRUE, ZERO, Const, Expr
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    THREAD_INDICES,
    Allocate,
    AllReduce,
    Block,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Produce,
    Stmt,
    Store,
    Write,
    block,
    when,
)
from loopwright_compiler.lower.limits import MOST_THREADS_ALONG_Z
from loopwright_compiler.lower.program import CompilerBug, Program, Routine
from loopwright_compiler.lower.tidy import facts_inside, map_inside
from loopwright_compiler.lower.verify import violations
from loopwright_compiler.pipeline.stage import Numbering, Requirement
from loopwright_compiler.schedule.state import refusal
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK, Architecture
from loopwright_runtime.manifest import Fault

_AUDIT_THREADS: Final = 128
_FIRST_ID: Final = 1 << 40
_SINGLE: Final = (ONE, ONE, ONE)


@dataclass(frozen=True, slots=True)
class Kernel(Launch):
    """A launch with neither lanes nor reductions across threads left in it."""

    shared: SharedMemory


def is_audit(statement: Stmt) -> bool:
    return isinstance(statement, If) and statement.condition.buffers == {FAULT_FLAG}


def as_kernels(program: Program, architecture: Architecture) -> Program:
    """Outside its kernels the result only allocates, and asks whether to run the audit."""
    pipeline = program.pipeline
    planner = _Planner(pipeline.facts, architecture, list(pipeline.faults))
    prepare, run = planner.routine(program.prepare), planner.routine(program.run)
    tensors = frozenset([FAULT_FLAG, *[t.buffer for t in (*pipeline.inputs, *pipeline.results, *program.prepared)]])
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
        if isinstance(statement, Block | Allocate) or is_audit(statement):
            return stmt.map_children(statement, lambda part: self._on_host(part, audits=audits or is_audit(statement)))
        if isinstance(statement, Launch):
            return self._kernel(statement)
        return self._kernel(_spread(statement) if audits else Launch(_SINGLE, _SINGLE, statement))

    def _kernel(self, launch: Launch) -> Kernel:
        facts = facts_inside(launch, self._facts)
        reductions = Reductions(launch.block, self._numbering, facts)
        body = _spelled_out(unroll_further(launch.body, facts), facts, reductions, repeats=False)
        return Kernel(launch.grid, launch.block, *lay_out(body, self._facts))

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


def _spread(statement: Stmt) -> Launch:
    """A thread for each step of an unscheduled stage's outer loops, or the audit of a large call would take minutes."""
    loops, body = list[For](), statement.body if isinstance(statement, Produce) else statement
    while isinstance(body, For) and not body.reduces and body.start is ZERO:
        if any(loop.variable in body.stop.variables for loop in loops):
            break
        loops, body = [*loops, body], body.body
    if not loops:
        return Launch(_SINGLE, _SINGLE, statement)
    count = build.product([build.maximum(loop.stop, 0) for loop in loops])
    rest = point = BLOCK_INDICES[0] * _AUDIT_THREADS + THREAD_INDICES[0]
    for loop in reversed(loops):
        body, rest = Let(loop.variable, rest % loop.stop, loop.stop, body), rest // loop.stop
    grid = (build.maximum(build.ceil_divide(count, _AUDIT_THREADS), 1), ONE, ONE)
    return Launch(grid, (Const(_AUDIT_THREADS), ONE, ONE), when(point < count, body))
