"""What each target's name stands for, and what can be done for it."""

import re
from dataclasses import dataclass
from typing import Final, Self

from loopwright_compiler import Problem
from loopwright_compiler.driver import machine_of
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.simulator import MACHINE as SIMULATOR
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import TargetError
from loopwright_runtime.host import host_target, resolve_target, tuning_target
from loopwright_runtime.target import INSTRUCTION_SETS, Target
from loopwright_tuner import default_schedule

NO_GPU_BACK_END: Final = "this release has no GPU back end yet"

_CPUS: Final = ("cpu", *INSTRUCTION_SETS)
_GPU: Final = re.compile(r"cuda(:sm_[0-9]{2,3}a?)?")
_GPU_VECTOR_BYTES: Final = 16


@dataclass(frozen=True, slots=True)
class Destination:
    """`machine` is what schedules are lowered for. `cpu` is the chip named, or else this one."""

    machine: Machine
    cpu: Target

    @classmethod
    def named(cls, name: str, threads: int | None = None) -> Self:
        if name in _CPUS:
            cpu = resolve_target(name, threads)
            return cls(machine_of(cpu), cpu)
        if name == SIMULATOR.name:
            return cls(SIMULATOR, host_target(threads))
        if _GPU.fullmatch(str(name)):
            return cls(Machine(name, _GPU_VECTOR_BYTES, has_gpu=True), host_target(threads))
        raise TargetError(f"unknown target {name!r}; choose one of {', '.join(_CPUS)}, sim, cuda, cuda:sm_NN")

    @property
    def is_simulator(self) -> bool:
        return self.machine is SIMULATOR

    def schedule(self, problem: Problem, given: str | None) -> str:
        if given is not None:
            return given
        if self.machine.has_gpu and not self.is_simulator:
            raise TargetError(f"{self.machine.name} has no default schedule, since {NO_GPU_BACK_END}; give a schedule")
        return default_schedule(problem, self.cpu)

    def for_code(self) -> Target:
        if self.is_simulator:
            raise TargetError(
                'the target "sim" interprets a schedule, and makes no machine code; use the target "cpu", or run the'
                ' schedule with lw.build(..., target="sim")'
            )
        if self.machine.has_gpu:
            raise TargetError(
                f"code for {self.machine.name} is not supported, since {NO_GPU_BACK_END}; a GPU schedule can be printed"
                ' with lower, and run with lw.build(..., target="sim")'
            )
        return self.cpu


def target_to_tune(name: str, threads: int | None, device: int | None) -> AnyTarget:
    if name == SIMULATOR.name:
        raise TargetError('the target "sim" cannot be tuned for, since its times mean nothing; use the target "cpu"')
    return tuning_target(name, threads, device)
