"""Kernels that are interpreted."""

import os
from dataclasses import dataclass
from typing import Final, NoReturn

from loopwright_compiler.bundle import Bundle, lower_bundle
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.lower.passes import lower
from loopwright_compiler.lower.program import Machine, Program
from loopwright_compiler.manifest import describe
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.steps import apply_schedule
from loopwright_compiler.simulator.program import SimulatedProgram
from loopwright_compiler.simulator.variants import SimulatedVariants
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.kernel import Kernel

MACHINE: Final = Machine("sim", 32, has_gpu=True)

_NO_CODE: Final = 'a simulated kernel has no machine code to save; build it for the target "cpu", or keep its schedule'


@dataclass(frozen=True, repr=False)
class _Description(Artifact):
    """All that a kernel says about itself, but no file."""

    def save(self, path: str | os.PathLike[str]) -> NoReturn:
        raise ArtifactError(_NO_CODE)

    def __reduce__(self) -> NoReturn:
        raise ArtifactError(_NO_CODE)


@deep_recursion()
def lower_for_simulator(problem: Problem, schedule: str, machine: Machine = MACHINE) -> Program:
    return lower(apply_schedule(problem.pipeline, schedule), machine)


@deep_recursion()
def simulate(problem: Problem, schedule: str, threads: int = 1, machine: Machine = MACHINE) -> Kernel:
    """`threads` is only reported: the steps of a parallel loop are checked as if each had a thread of its own."""
    return _kernel(problem, lower_bundle(problem, schedule, lambda plan: lower(plan, machine)), schedule, threads)


@deep_recursion()
def simulate_program(problem: Problem, program: Program, schedule: str = "", threads: int = 1) -> Kernel:
    """Runs any program that has the problem's inputs and results, whether or not lowering made it."""
    return _kernel(problem, Bundle.of(program), schedule, threads)


def _kernel(problem: Problem, bundle: Bundle, schedule: str, threads: int) -> Kernel:
    manifest = describe(problem, bundle, symbol="lw_simulated", isa=MACHINE.name, features=(), threads=threads)
    code = SimulatedProgram(bundle.members[0].program) if bundle.is_plain else SimulatedVariants(bundle)
    return Kernel(_Description(manifest, b"", problem.operator.source, schedule), lambda _: code)
