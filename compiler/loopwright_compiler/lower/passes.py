"""From a schedule to a program, pass by pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, FAULT_FLAG, Buffer, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import NOTHING, Stmt, block, free_variables, is_nothing, when
from loopwright_compiler.lower.checks import share_checks
from loopwright_compiler.lower.cores.awaiting import await_products
from loopwright_compiler.lower.cores.feeding import feed_products
from loopwright_compiler.lower.gpu.barriers import place_barriers
from loopwright_compiler.lower.gpu.copies import make_copies
from loopwright_compiler.lower.gpu.fences import place_fences
from loopwright_compiler.lower.partition import partition, split_ranges, weight
from loopwright_compiler.lower.program import CompilerBug, Machine, Program, Routine
from loopwright_compiler.lower.realize import Realizer
from loopwright_compiler.lower.tidy import fuse_multiply_adds, tidy, unroll
from loopwright_compiler.lower.verify import violations
from loopwright_compiler.pipeline.audit import audit_pipeline
from loopwright_compiler.pipeline.stage import Pipeline, Tensor
from loopwright_compiler.schedule.state import Schedule, refusal

Pass = Callable[[Stmt, Facts], Stmt]

OUTLINE: Final[tuple[Pass, ...]] = (tidy,)
"""Enough to read the nest by: each loop of the schedule still appears once."""

PASSES: Final[tuple[Pass, ...]] = (
    tidy,
    fuse_multiply_adds,  # Before the bodies are copied, so that all copies round alike.
    partition,
    unroll,  # After partitioning, which makes the extents constant.
    share_checks,
    split_ranges,  # After the last simplification, which learns more from a branch than from a loop's bounds.
    place_barriers,
    make_copies,  # When the guards that are left show which lanes go together.
    feed_products,  # When the runs of products are whole, and the barriers between them stand.
    await_products,
    place_fences,  # When it is known which operands the threads read for themselves.
)

MOST_UNROLLED_OPERATIONS: Final = 100_000


def lower(schedule: Schedule, machine: Machine, passes: Sequence[Pass] = PASSES) -> Program:
    pipeline = schedule.pipeline
    if pipeline.has_fixed_numerics:  # The text has settled what is fused.
        passes = [run_pass for run_pass in passes if run_pass is not fuse_multiply_adds]
    nests = Realizer(schedule, machine)
    tensors = frozenset([tensor.buffer for tensor in (*pipeline.inputs, *pipeline.results, *nests.prepared)])
    run, prepare = nests.run, nests.prepare
    _require_small_enough(schedule, block([prepare, run]))
    if audit := audit_pipeline(pipeline):
        run = block(
            [run, when(build.apply("ne", Load(FAULT_FLAG, ()), 0), Realizer(Schedule.plain(audit), machine).run)]
        )
    if pipeline.has_work is FALSE:
        run = prepare = NOTHING
    run, prepare = [_through(passes, body, pipeline, tensors | {FAULT_FLAG}) for body in (run, prepare)]
    whole = Routine(run, pipeline.has_work, pipeline.requirements)
    sizes = _sizes_to_prepare(pipeline, prepare, nests.prepared)
    early = Routine(
        prepare,
        build.all_of([part for part in build.conjuncts(pipeline.has_work) if part.variables <= sizes]),
        tuple([requirement for requirement in pipeline.requirements if requirement.condition.variables <= sizes]),
    )
    ordered = tuple([size for size in pipeline.sizes if size in sizes])
    return Program(
        pipeline, nests.prepared, ordered, replace(early, requirements=()) if is_nothing(prepare) else early, whole
    )


def _through(passes: Sequence[Pass], body: Stmt, pipeline: Pipeline, tensors: frozenset[Buffer]) -> Stmt:
    def verify(maker: str) -> None:
        for violation in violations(body, frozenset(pipeline.sizes), frozenset(pipeline.scalars), tensors):
            raise CompilerBug(f"after {maker}: {violation}")

    verify("realizing")
    for run_pass in passes:
        before, body = body, run_pass(body, pipeline.facts)
        if body is not before:
            verify(run_pass.__name__)
    return body


def _require_small_enough(schedule: Schedule, body: Stmt) -> None:
    marks = [mark for plan in schedule.plans.values() for mark in plan.marks.values()]
    marks = [mark for mark in marks if mark.is_virtual or not mark.is_concurrent]
    if marks and (operations := weight(body, schedule.pipeline.facts)) > MOST_UNROLLED_OPERATIONS:
        raise refusal(
            f"unrolled, the kernel would have about {operations:,} operations, and the limit is"
            f" {MOST_UNROLLED_OPERATIONS:,}; unroll fewer or shorter loops",
            max([mark.at for mark in marks], key=lambda at: at.line),
        )


def _sizes_to_prepare(pipeline: Pipeline, prepare: Stmt, prepared: Sequence[Tensor]) -> frozenset[Var]:
    """The sizes that preparing uses, and those of every condition that its proof of bounds may rest on."""
    if not prepared:
        return frozenset()
    tensors = [*prepared, *[tensor for tensor in pipeline.inputs if tensor.buffer in pipeline.constants]]
    sizes = free_variables(prepare).union(
        *[extent.variables for tensor in tensors for extent in tensor.shape],
        *[need.condition.variables for need in pipeline.requirements if need.buffer in pipeline.constants],
    )
    premises = [
        need.condition for need in pipeline.requirements if need.buffer is None and not need.condition.from_data
    ]
    premises += [part for result in pipeline.results for part in result.shape]
    while linked := [
        premise.variables for premise in premises if premise.variables & sizes and premise.variables - sizes
    ]:
        sizes = sizes.union(*linked)
    return sizes
