"""The compiler's stages in a row: schedule, lower, generate code."""

from loopwright_compiler.codegen import backend
from loopwright_compiler.codegen.entry import emit_module
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.printer import show_nest
from loopwright_compiler.ir.stmt import is_nothing
from loopwright_compiler.lower.passes import OUTLINE, PASSES, lower
from loopwright_compiler.lower.program import Machine, Program
from loopwright_compiler.manifest import describe
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.steps import apply_schedule
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.target import Target


def machine_of(target: Target | Machine) -> Machine:
    return target if isinstance(target, Machine) else Machine(target.isa.name, target.isa.vector_bytes)


def _program(problem: Problem, schedule: str, target: Target) -> Program:
    return lower(apply_schedule(problem.pipeline, schedule), machine_of(target))


@deep_recursion()
def compile_kernel(problem: Problem, schedule: str, target: Target) -> Artifact:
    """An empty schedule gives plain loops."""
    program, isa = _program(problem, schedule, target), target.isa
    source = emit_module(program, target, problem.operator.name)
    manifest = describe(
        problem, program, symbol=source.symbol, isa=isa.name, features=isa.features, threads=target.threads
    )
    return Artifact(manifest, backend.object_code(source.text, isa), problem.operator.source, schedule)


@deep_recursion()
def lower_to_text(problem: Problem, schedule: str, target: Target | Machine, *, final: bool = False) -> str:
    """The loop nest. Unless it is `final`, its loops are not yet partitioned and unrolled, and it has no barriers."""
    program = lower(apply_schedule(problem.pipeline, schedule), machine_of(target), PASSES if final else OUTLINE)
    run = show_nest(program.run.body)
    if is_nothing(program.prepare.body):
        return run
    return f"# Once, when the constants are bound:\n{show_nest(program.prepare.body)}# At each call:\n{run}"


@deep_recursion()
def lower_to_llvm(problem: Problem, schedule: str, target: Target) -> str:
    return emit_module(_program(problem, schedule, target), target, problem.operator.name).text


def lower_to_assembly(problem: Problem, schedule: str, target: Target) -> str:
    return backend.assembly(lower_to_llvm(problem, schedule, target), target.isa)
