"""What each target's name stands for, and what can be done for it."""

from dataclasses import dataclass
from typing import Final, Self

from loopwright_compiler import Problem
from loopwright_compiler.driver import machine_of
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.simulator import MACHINE as SIMULATOR
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import TargetError
from loopwright_runtime.host import TARGET_NAMES, host_target, resolve_target, tuning_target
from loopwright_tuner import default_schedule

_USUAL_GPU: Final = "cuda:sm_90"


@dataclass(frozen=True, slots=True)
class Destination:
    """`machine` is what schedules are lowered for. For the simulator, `target` is this processor."""

    machine: Machine
    target: AnyTarget
    missing: str | None = None
    """Why `cuda` is not this machine's GPU. A given schedule can still be checked and printed, for a usual one."""

    @classmethod
    def named(cls, name: str, threads: int | None = None) -> Self:
        if name == SIMULATOR.name:
            return cls(SIMULATOR, host_target(threads))
        if name not in TARGET_NAMES:
            raise TargetError(f"unknown target {name!r}; choose one of {', '.join(TARGET_NAMES)}, sim")
        try:
            target, missing = resolve_target(name, threads), None
        except TargetError as error:
            if name != "cuda":
                raise
            target, missing = resolve_target(_USUAL_GPU, threads), str(error)
        return cls(machine_of(target), target, missing)

    @property
    def is_simulator(self) -> bool:
        return self.machine is SIMULATOR

    def schedule(self, problem: Problem, given: str | None) -> str:
        return default_schedule(problem, self._known_target()) if given is None else given

    def for_code(self) -> AnyTarget:
        if self.is_simulator:
            raise TargetError(
                'the target "sim" interprets a schedule, and makes no machine code; use the target "cpu", or run the'
                ' schedule with lw.build(..., target="sim")'
            )
        return self._known_target()

    def _known_target(self) -> AnyTarget:
        if self.missing:
            raise TargetError(f"{self.missing}; to build for another machine's GPU, name it, as in {_USUAL_GPU}")
        return self.target


def target_to_tune(name: str, threads: int | None, device: int | None) -> AnyTarget:
    if name == SIMULATOR.name:
        raise TargetError('the target "sim" cannot be tuned for, since its times mean nothing; use the target "cpu"')
    return tuning_target(name, threads, device)
