"""What runs in the process that checks and times kernels."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError
from loopwright_workers.checking import Arguments, Checker, Hints
from loopwright_workers.outcomes import Measured, Refused, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials import timing
from loopwright_workers.trials.calls import Call
from loopwright_workers.trials.guarded import GuardedArray, Placement
from loopwright_workers.trials.timing import Stopwatch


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
class _Entrant:
    artifact: Artifact
    call: Call
    watch: Stopwatch


class Bench:
    """A job's test inputs, its winner, and the challenger: the kernel that last passed `check`."""

    def __init__(self, task: Task, hints: Hints, seed: int) -> None:
        self._task = task
        self._checker = Checker(task.problem.operator, task.problem.sizes, hints, seed)
        self._arguments = _guard(self._checker.arguments, Placement.HIGH)
        self._outputs = self._new_outputs(Placement.CENTRED)
        self._challenger: _Entrant | None = None
        self._winner: _Entrant | None = None
        gc.freeze()  # A collection in the middle of a sample should have little to look at.

    def ready(self) -> Passed:
        return Passed()

    def check(self, artifact: Artifact, limit_seconds: float) -> Passed | Doubted | Wrong | Trespassed | Refused:
        self._challenger = None
        seconds: list[float] = []
        try:
            call = Call(artifact, self._arguments, self._outputs, bind=True, limit_seconds=self._lenient(limit_seconds))
            call.limit_seconds = limit_seconds
            verdict = self._checker.check(lambda _: seconds.append(call.once()), _arrays(self._outputs))
        except ArtifactError as error:
            return Refused(str(error), internal=True)
        except IndexError as error:
            return Wrong(f"it raised an IndexError on valid inputs: {error}")
        if trespass := call.trespass():
            return Trespassed(trespass)
        if verdict.baseline_fault is not None and self._winner is not None:
            return Doubted()
        if verdict.fault is not None:
            return Wrong(verdict.fault)
        self._challenger = _Entrant(artifact, call, Stopwatch(call.repeat, min(seconds)))
        return Passed()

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

    def confirm(self) -> Passed | Wrong | Trespassed | Refused:
        """A winner's further checks. Each puts the tensors in other places, to try what the code assumes of them."""
        assert self._challenger is not None
        try:
            return self._check_other_inputs(self._challenger) or self._check_same_bits(self._challenger) or Passed()
        except ArtifactError as error:
            return Refused(str(error), internal=True)
        except IndexError as error:
            return Wrong(f"it raised an IndexError on valid inputs: {error}")

    def crown(self) -> Passed:
        assert self._challenger is not None
        self._winner = self._challenger
        self._winner.call.limit_seconds = self._lenient(self._winner.call.limit_seconds)
        return Passed()

    def vacate(self) -> Passed:
        self._winner = None
        return Passed()

    def _check_other_inputs(self, entrant: _Entrant) -> Wrong | Trespassed | None:
        outputs = self._new_outputs(Placement.SKEWED)
        limit = self._lenient(entrant.call.limit_seconds)
        trespasses: list[str | None] = []

        def run(arguments: Arguments) -> None:
            call = Call(entrant.artifact, _guard(arguments, Placement.LOW), outputs, bind=True, limit_seconds=limit)
            call.once()
            trespasses.append(call.trespass())

        verdict = self._checker.check_winner(run, _arrays(outputs))
        if trespass := next(filter(None, trespasses), None):
            return Trespassed(trespass)
        return None if verdict.fault is None else Wrong(verdict.fault)

    def _check_same_bits(self, entrant: _Entrant) -> Wrong | Trespassed | None:
        """Call it again from its file, with other poison, and unbound, which puts the constant inputs under guard."""
        entrant.call.once()
        outputs = self._new_outputs(Placement.HIGH)
        for first, second in zip(self._outputs, outputs, strict=True):
            np.invert(first.bytes, out=second.bytes)
        arguments = _guard(self._checker.arguments, Placement.SKEWED)
        limit = self._lenient(entrant.call.limit_seconds)
        call = Call(
            Artifact.from_bytes(entrant.artifact.to_bytes()),
            arguments,
            outputs,
            bind=False,
            limit_seconds=limit,
            poison=0x7E,
        )
        call.once()
        if trespass := call.trespass():
            return Trespassed(trespass)
        for tensor, first, second in zip(entrant.artifact.manifest.results, self._outputs, outputs, strict=True):
            if not np.array_equal(first.bytes, second.bytes):
                element = int(np.argmax(first.bytes != second.bytes)) // tensor.dtype.bytes
                index = ", ".join(map(str, np.unravel_index(element, first.array.shape))) or "()"
                return Wrong(f"two calls on the same inputs gave different bits, first at {tensor.name}[{index}]")
        return None

    def _lenient(self, limit_seconds: float) -> float:
        """The limit for what is not being timed, such as preparing constants, and for a winner."""
        return limit_seconds + self._task.generous_seconds

    def _new_outputs(self, placement: Placement) -> list[GuardedArray]:
        problem = self._task.problem
        results = zip(problem.operator.results, problem.result_shapes, strict=True)
        return [GuardedArray(tensor.dtype.numpy, shape, placement) for tensor, shape in results]


def _guard(arguments: Arguments, placement: Placement) -> Arguments:
    return {
        name: GuardedArray.frozen_copy(value, placement).array if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def _arrays(outputs: Sequence[GuardedArray]) -> list[np.ndarray[Any, Any]]:
    return [output.array for output in outputs]
