"""The compiler's stages in a row: schedule, lower, generate code."""

from loopwright_compiler.codegen import backend
from loopwright_compiler.codegen.entry import emit_module
from loopwright_compiler.codegen.gpu.device import instruction_set
from loopwright_compiler.codegen.gpu.kernels import as_kernels
from loopwright_compiler.codegen.gpu.launcher import Launcher
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.printer import show_nest
from loopwright_compiler.ir.stmt import is_nothing
from loopwright_compiler.lower.passes import OUTLINE, PASSES, lower
from loopwright_compiler.lower.program import Machine, Program
from loopwright_compiler.manifest import describe
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.steps import apply_schedule
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget


def machine_of(target: AnyTarget | Machine) -> Machine:
    if isinstance(target, GpuTarget):
        return Machine.of_gpu(target.isa)
    return target if isinstance(target, Machine) else Machine(target.isa.name, target.isa.vector_bytes)


def _program(problem: Problem, schedule: str, target: AnyTarget) -> Program:
    program = lower(apply_schedule(problem.pipeline, schedule), machine_of(target))
    return as_kernels(program, target.isa) if isinstance(target, GpuTarget) else program


@deep_recursion()
def compile_kernel(problem: Problem, schedule: str, target: AnyTarget) -> Artifact:
    """An empty schedule gives plain loops."""
    program, name = _program(problem, schedule, target), problem.operator.name
    if isinstance(target, GpuTarget):
        launcher = Launcher(program, target, name)
        ptx = backend.assembly(launcher.device.text, launcher.device.isa)
        source, host = launcher.embedding(ptx), target.launcher
    else:
        ptx, source, host = None, emit_module(program, target, name), target.isa
    manifest = describe(
        problem,
        program,
        symbol=source.symbol,
        isa=target.isa.name,
        features=host.features,
        threads=target.threads,
        launcher=host.name if ptx else None,
    )
    return Artifact(manifest, backend.object_code(source.text, host), problem.operator.source, schedule, ptx)


@deep_recursion()
def lower_to_text(problem: Problem, schedule: str, target: AnyTarget | Machine, *, final: bool = False) -> str:
    """The loop nest. Unless it is `final`, its loops are not yet partitioned and unrolled, and it has no barriers."""
    program = lower(apply_schedule(problem.pipeline, schedule), machine_of(target), PASSES if final else OUTLINE)
    run = show_nest(program.run.body)
    if is_nothing(program.prepare.body):
        return run
    return f"# Once, when the constants are bound:\n{show_nest(program.prepare.body)}# At each call:\n{run}"


@deep_recursion()
def lower_to_llvm(problem: Problem, schedule: str, target: AnyTarget) -> str:
    """For a GPU this is the device's code, without the launcher."""
    program, name = _program(problem, schedule, target), problem.operator.name
    if isinstance(target, GpuTarget):
        return Launcher(program, target, name).device.text
    return emit_module(program, target, name).text


def lower_to_assembly(problem: Problem, schedule: str, target: AnyTarget) -> str:
    isa = instruction_set(target.isa) if isinstance(target, GpuTarget) else target.isa
    return backend.assembly(lower_to_llvm(problem, schedule, target), isa)


def lower_to_ptx(problem: Problem, schedule: str, target: GpuTarget) -> str:
    return lower_to_assembly(problem, schedule, target)
