"""The compiler's stages in a row: schedule, lower, generate code."""

from loopwright_compiler.bundle import Bundle, lower_bundle
from loopwright_compiler.codegen import backend
from loopwright_compiler.codegen.entry import emit_module
from loopwright_compiler.codegen.gpu.kernels import as_kernels
from loopwright_compiler.codegen.gpu.launcher import Launcher
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.printer import show_nest
from loopwright_compiler.ir.stmt import is_nothing
from loopwright_compiler.lower.passes import OUTLINE, PASSES, lower
from loopwright_compiler.lower.program import Machine, Program
from loopwright_compiler.manifest import describe
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.state import Schedule
from loopwright_compiler.schedule.variants import write_branches
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.target import InstructionSet


def machine_of(target: AnyTarget | Machine) -> Machine:
    if isinstance(target, GpuTarget):
        return Machine.of_gpu(target.isa)
    return target if isinstance(target, Machine) else Machine(target.isa.name, target.isa.vector_bytes)


def _bundle(problem: Problem, text: str, target: AnyTarget) -> Bundle:
    def program_of(schedule: Schedule) -> Program:
        program = lower(schedule, machine_of(target))
        return as_kernels(program, target.isa) if isinstance(target, GpuTarget) else program

    return lower_bundle(problem, text, program_of)


@deep_recursion()
def compile_kernel(problem: Problem, schedule: str, target: AnyTarget) -> Artifact:
    """An empty schedule gives plain loops."""
    bundle, name = _bundle(problem, schedule, target), problem.operator.name
    if isinstance(target, GpuTarget):
        launcher = Launcher(bundle, target, name)
        ptx = backend.assembly(launcher.device.text, launcher.device.isa)
        source, host, is_specific = launcher.embedding(ptx), target.launcher, launcher.device.is_specific
    else:
        ptx, source, host, is_specific = None, emit_module(bundle, target, name), target.isa, False
    manifest = describe(
        problem,
        bundle,
        symbol=source.symbol,
        isa=target.isa.name,
        features=host.features,
        threads=target.threads,
        launcher=host.name if ptx else None,
        architecture_specific=is_specific,
    )
    return Artifact(manifest, backend.object_code(source.text, host), problem.operator.source, schedule, ptx)


@deep_recursion()
def lower_to_text(problem: Problem, schedule: str, target: AnyTarget | Machine, *, final: bool = False) -> str:
    """The loop nest. Unless it is `final`, its loops are not yet partitioned and unrolled, and it has no barriers."""
    bundle = lower_bundle(problem, schedule, lambda plan: lower(plan, machine_of(target), PASSES if final else OUTLINE))
    runs = [(member.bounds, show_nest(member.program.run.body)) for member in bundle.members]
    run = write_branches([*runs[:-1], ({}, runs[-1][1])])
    early = [member.prepare.body for member in bundle.members if not is_nothing(member.prepare.body)]
    if not early:
        return run
    return f"# Once, when the constants are bound:\n{''.join(map(show_nest, early))}# At each call:\n{run}"


@deep_recursion()
def _llvm(problem: Problem, schedule: str, target: AnyTarget) -> tuple[str, InstructionSet]:
    bundle, name = _bundle(problem, schedule, target), problem.operator.name
    if isinstance(target, GpuTarget):
        device = Launcher(bundle, target, name).device
        return device.text, device.isa
    return emit_module(bundle, target, name).text, target.isa


def lower_to_llvm(problem: Problem, schedule: str, target: AnyTarget) -> str:
    """For a GPU this is the device's code, without the launcher."""
    return _llvm(problem, schedule, target)[0]


def lower_to_assembly(problem: Problem, schedule: str, target: AnyTarget) -> str:
    return backend.assembly(*_llvm(problem, schedule, target))


def lower_to_ptx(problem: Problem, schedule: str, target: GpuTarget) -> str:
    return lower_to_assembly(problem, schedule, target)
