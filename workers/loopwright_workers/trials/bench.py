"""What runs in the process that checks and times kernels."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Final, ParamSpec, TypeAlias, TypeVar

import numpy as np

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_runtime.errors import ArtifactError, DeviceError, TuningError
from loopwright_workers.checking import Arguments, Checker, Hints
from loopwright_workers.outcomes import Measured, Refused, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials import timing
from loopwright_workers.trials.cpu import Cpu
from loopwright_workers.trials.device import Call, Device, DeviceRefusedError, Layout
from loopwright_workers.trials.guarded import NAN_BYTE, Banded, Placement
from loopwright_workers.trials.timing import Stopwatch

_OTHER_POISON: Final = 0x7E


@dataclass(frozen=True, slots=True)
class Passed:
    pass


@dataclass(frozen=True, slots=True)
class Doubted:
    """The baseline that the winner passed against was wrong. Check the winner again, and then this kernel."""


@dataclass(frozen=True, slots=True)
class Trespassed:
    """It wrote where it may not, so nothing in this process can be trusted any more."""

    detail: str


@dataclass(frozen=True, slots=True)
class Faulted:
    """The device has failed, and is of no more use to this process."""

    detail: str


Mishap: TypeAlias = Wrong | Trespassed | Faulted | Refused

Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")


def _runs_kernels(
    method: Callable[Concatenate["Bench", Parameters], Answer],
) -> Callable[Concatenate["Bench", Parameters], Answer | Mishap]:
    """Have the device to itself, and answer with whatever goes wrong."""

    @wraps(method)
    def guarded(bench: "Bench", /, *arguments: Parameters.args, **named: Parameters.kwargs) -> Answer | Mishap:
        try:
            with bench.device.turn():
                return method(bench, *arguments, **named)
        except ArtifactError as error:
            return Refused(str(error), internal=True)
        except IndexError as error:
            return Wrong(f"it raised an IndexError on valid inputs: {error}")
        except DeviceRefusedError as error:
            return Refused(str(error))
        except DeviceError as error:
            return Faulted(str(error))

    return guarded


@dataclass(frozen=True, slots=True)
class _Entrant:
    artifact: Artifact
    call: Call
    watch: Stopwatch


class Bench:
    """A job's test inputs, its winner, and the challenger: the kernel that last passed `check`."""

    def __init__(self, task: Task, hints: Hints, seed: int, lock_folder: Path) -> None:
        self._task = task
        self._checker = Checker(task.problem.operator, task.problem.sizes, hints, seed)
        try:
            self.device = _open_device(task, lock_folder)
            with self.device.turn():
                self._arguments = self._place(self._checker.arguments, self.device.timed.inputs)
                self._outputs = self._new_outputs(self.device.timed.outputs)
        except DeviceError as error:
            raise TuningError(f"the test inputs cannot be put on the GPU: {error}") from None
        self._challenger: _Entrant | None = None
        self._winner: _Entrant | None = None
        gc.freeze()  # A collection in the middle of a sample should have little to look at.

    def ready(self) -> Passed:
        return Passed()

    @_runs_kernels
    def check(self, artifact: Artifact, limit_seconds: float) -> Passed | Doubted | Wrong | Trespassed:
        self._challenger = None
        seconds: list[float] = []
        call = self._call(artifact, self._arguments, self._outputs, limit_seconds)
        call.limit_seconds = limit_seconds
        verdict = self._checker.check(lambda _: seconds.append(call.once()), _arrays(self._outputs))
        if trespass := call.trespass():
            return Trespassed(trespass)
        if verdict.baseline_fault is not None and self._winner is not None:
            return Doubted()
        if verdict.fault is not None:
            return Wrong(verdict.fault)
        self._challenger = _Entrant(artifact, call, Stopwatch(call.repeat, min(seconds)))
        return Passed()

    @_runs_kernels
    def time(self, allowance_seconds: float, always_race: bool) -> Measured | Trespassed:
        """Time the challenger, in turn with the winner if it could beat it."""
        assert self._challenger is not None
        if self._winner is None:
            measured = timing.measure(self._challenger.watch, allowance_seconds)
        else:
            contest = timing.race if always_race else timing.challenge
            measured = contest(self._challenger.watch, self._winner.watch, allowance_seconds)
        trespass = self._challenger.call.trespass()
        return Trespassed(trespass) if trespass else measured

    @_runs_kernels
    def confirm(self) -> Passed | Wrong | Trespassed:
        """A winner's further checks. Each puts the tensors in other places, to try what the code assumes of them."""
        assert self._challenger is not None
        return self._check_other_inputs(self._challenger) or self._check_same_bits(self._challenger) or Passed()

    def crown(self) -> Passed:
        assert self._challenger is not None
        self._winner = self._challenger
        self._winner.call.limit_seconds = self._lenient(self._winner.call.limit_seconds)
        return Passed()

    def vacate(self) -> Passed:
        self._winner = None
        return Passed()

    def _check_other_inputs(self, entrant: _Entrant) -> Wrong | Trespassed | None:
        layout = self.device.fresh
        outputs = self._new_outputs(layout.outputs)
        trespasses: list[str | None] = []

        def run(arguments: Arguments) -> None:
            placed = self._place(arguments, layout.inputs)
            call = self._call(entrant.artifact, placed, outputs, entrant.call.limit_seconds)
            call.once()
            trespasses.append(call.trespass())

        verdict = self._checker.check_winner(run, _arrays(outputs))
        if trespass := next(filter(None, trespasses), None):
            return Trespassed(trespass)
        return None if verdict.fault is None else Wrong(verdict.fault)

    def _check_same_bits(self, entrant: _Entrant) -> Wrong | Trespassed | None:
        entrant.call.once()
        return next(filter(None, (self._call_again(entrant, layout) for layout in self.device.moved)), None)

    def _call_again(self, entrant: _Entrant, layout: Layout) -> Wrong | Trespassed | None:
        """From its file, with other poison, and unbound, which puts the constant inputs under guard."""
        outputs = self._new_outputs(layout.outputs)
        for first, second in zip(self._outputs, outputs, strict=True):
            np.invert(first.bytes, out=second.bytes)
        artifact = Artifact.from_bytes(entrant.artifact.to_bytes())
        arguments = self._place(self._checker.arguments, layout.inputs)
        call = self._call(artifact, arguments, outputs, entrant.call.limit_seconds, bind=False, poison=_OTHER_POISON)
        call.once()
        if trespass := call.trespass():
            return Trespassed(trespass)
        for tensor, first, second in zip(artifact.manifest.results, self._outputs, outputs, strict=True):
            if not np.array_equal(first.bytes, second.bytes):
                element = int(np.argmax(first.bytes != second.bytes)) // tensor.dtype.bytes
                index = ", ".join(map(str, np.unravel_index(element, first.array.shape))) or "()"
                return Wrong(f"two calls on the same inputs gave different bits, first at {tensor.name}[{index}]")
        return None

    def _call(
        self,
        artifact: Artifact,
        arguments: Arguments,
        outputs: Sequence[Banded],
        limit_seconds: float,
        *,
        bind: bool = True,
        poison: int = NAN_BYTE,
    ) -> Call:
        call = self.device.load(artifact, arguments, outputs)
        call.limit_seconds = self._lenient(limit_seconds)
        call.set_up(bind=bind, poison=poison)
        return call

    def _lenient(self, limit_seconds: float) -> float:
        """The limit for what is not being timed, such as preparing constants, and for a winner."""
        return limit_seconds + self._task.generous_seconds

    def _place(self, arguments: Arguments, placement: Placement) -> Arguments:
        return {
            name: self.device.input(value, placement) if isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
        }

    def _new_outputs(self, placement: Placement) -> list[Banded]:
        problem = self._task.problem
        results = zip(problem.operator.results, problem.result_shapes, strict=True)
        return [self.device.output(tensor.dtype.numpy, shape, placement) for tensor, shape in results]


def _open_device(task: Task, lock_folder: Path) -> Device[Any]:
    if not isinstance(task.target, GpuTarget):
        return Cpu()
    from loopwright_workers.trials.gpu.device import Gpu  # PyCUDA is optional.

    assert task.target.device is not None
    return Gpu(task.target.device, lock_folder)


def _arrays(outputs: Sequence[Banded]) -> list[np.ndarray[Any, Any]]:
    return [output.array for output in outputs]
