"""What runs in the process that checks and times kernels."""

import gc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Final, ParamSpec, TypeAlias, TypeVar

from loopwright_compiler.schedule.variants import holds
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_runtime.errors import ArtifactError, DeviceError, TuningError
from loopwright_workers.checking import Checker, Hints
from loopwright_workers.checking.ranges import RangeCheckers
from loopwright_workers.checking.sizes import sizes_to_check
from loopwright_workers.outcomes import Measured, Refused, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials import timing
from loopwright_workers.trials.course import Course, CourseWatch
from loopwright_workers.trials.cpu import Cpu
from loopwright_workers.trials.device import Call, Device, DeviceRefusedError
from loopwright_workers.trials.station import Station, Trespassed
from loopwright_workers.trials.timing import Stopwatch

_PROBE_EFFORT: Final = 1 / 16
_PASSING_EFFORT: Final = 1 / 64
"""A range is checked at many sizes, so each gets this share of the work that goes into a lone one."""


@dataclass(frozen=True, slots=True)
class Passed:
    pass


@dataclass(frozen=True, slots=True)
class Doubted:
    """The baseline that the winner passed against was wrong. Check the winner again, and then this kernel."""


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
    """It has a call, and the seconds that it first took, for each size of its course."""

    artifact: Artifact
    calls: Sequence[Call]
    seconds: Sequence[float]
    watch: Stopwatch


class Bench:
    """A job's test inputs, each course's winner, and the challenger: the kernel that last passed `check`.

    `whole` is the course of the kernels that are served.
    """

    def __init__(self, task: Task, hints: Hints, seed: int, lock_folder: Path, whole: Course | None = None) -> None:
        self._task, self._seeds, self._course = task, itertools.count(seed), whole or Course()
        problem = task.problem
        first = max((dict(probe.sizes) for probe in self._course.probes), key=lambda point: math.prod(point.values()))
        self._checkers = RangeCheckers(problem, first, hints, seed) if problem.ranges else None
        checker = self._checkers.first if self._checkers else Checker(problem.operator, problem.sizes, hints, seed)
        try:
            self.device = _open_device(task, lock_folder)
            with self.device.turn():
                self._first = Station(task, self.device, checker, first, None)
                self._stations = {
                    probe.sizes: self._station(dict(probe.sizes), _PROBE_EFFORT) for probe in self._course.probes
                }
        except DeviceError as error:
            raise TuningError(f"the test inputs cannot be put on the GPU: {error}") from None
        self._challenger: _Entrant | None = None
        self._winners: dict[Course, _Entrant] = {}
        gc.freeze()  # A collection in the middle of a sample should have little to look at.

    def ready(self) -> Passed:
        return Passed()

    @_runs_kernels
    def check(
        self, artifact: Artifact, limit_seconds: float, course: Course | None = None
    ) -> Passed | Doubted | Wrong | Trespassed:
        self._challenger, self._course = None, course or self._course
        calls, seconds = list[Call](), list[float]()
        for probe, stretch in zip(self._course.probes, self._stretches(), strict=True):
            station = self._stations[probe.sizes]
            calls.append(station.call(artifact, stretch * limit_seconds, calls[0] if calls else None))
            verdict, taken = station.check(calls[-1])
            if isinstance(verdict, Trespassed):
                return verdict
            if verdict.baseline_fault is not None and self._winners:
                self._winners.clear()
                return Doubted()
            if verdict.fault is not None:
                return Wrong(verdict.fault)
            seconds.append(taken)
        watches = [Stopwatch(call.repeat, taken) for call, taken in zip(calls, seconds, strict=True)]
        watch = CourseWatch(self._course, watches) if len(watches) > 1 else watches[0]
        self._challenger = _Entrant(artifact, calls, seconds, watch)
        return Passed()

    @_runs_kernels
    def time(self, allowance_seconds: float, always_race: bool) -> Measured | Trespassed:
        """Time the challenger, in turn with the winner if it could beat it."""
        assert self._challenger is not None
        if winner := self._winners.get(self._course):
            contest = timing.race if always_race else timing.challenge
            measured = contest(self._challenger.watch, winner.watch, allowance_seconds)
        else:
            measured = timing.measure(self._challenger.watch, allowance_seconds)
        trespass = next(filter(None, (call.trespass() for call in self._challenger.calls)), None)
        return Trespassed(trespass) if trespass else measured

    @_runs_kernels
    def confirm(self) -> Passed | Wrong | Trespassed:
        """A winner's further checks."""
        assert self._challenger is not None
        if not self._course.confirms:
            return Passed()
        if self._checkers:
            return self._confirm_variants(self._challenger) or Passed()
        return self._first.confirm(self._challenger.artifact, self._challenger.calls[0]) or Passed()

    def crown(self) -> Passed:
        assert self._challenger is not None
        self._winners[self._course] = self._challenger
        for call in self._challenger.calls:
            call.limit_seconds = self._first.lenient(call.limit_seconds)
        return Passed()

    def vacate(self, course: Course) -> Passed:
        self._winners.pop(course, None)
        return Passed()

    def _station(self, point: Mapping[str, int], effort: float) -> Station:
        if self._checkers is None or point == self._first.point:
            return self._first
        return Station(self._task, self.device, self._checkers.at(point, effort), point, self._first)

    def _stretches(self) -> list[float]:
        """A limit is meant for the course's mean time, and its larger sizes take this many times as long."""
        if (winner := self._winners.get(self._course)) is None:
            return [1.0] * len(self._course.probes)
        return [max(seconds / winner.watch.first_seconds, 1.0) for seconds in winner.seconds]

    def _confirm_variants(self, entrant: _Entrant) -> Wrong | Trespassed | None:
        """Each variant is checked at every size that is special to it, and has the further checks at one."""
        artifact, bound = entrant.artifact, entrant.calls[0]
        limit_seconds = self._first.lenient(bound.limit_seconds)
        timed = [self._stations[probe.sizes] for probe in self._course.probes]
        done, fixed = [station.point for station in timed], artifact.manifest.fixed_sizes
        variants = sizes_to_check(artifact, next(self._seeds))
        for place, (box, points) in enumerate(variants):
            earlier = [bounds for bounds, _ in variants[:place]]
            deep = next((s for s in timed if holds(box, s.point) and not any(holds(e, s.point) for e in earlier)), None)
            for point in [{name: {**fixed, **point}[name] for name in self._first.point} for point in points]:
                if point in done:
                    continue
                done.append(point)
                try:
                    station = self._station(point, _PASSING_EFFORT)
                except TuningError:  # No inputs are valid there, as for indices into an empty table.
                    continue
                verdict, _ = station.check(station.call(artifact, limit_seconds, bound))
                if isinstance(verdict, Trespassed):
                    return verdict
                if verdict.fault is not None:
                    return Wrong(verdict.fault)
                deep = deep or (station if holds(box, point) else None)
            if deep and (fault := deep.confirm(artifact, deep.call(artifact, limit_seconds, bound))):
                return fault
        return None


def _open_device(task: Task, lock_folder: Path) -> Device[Any]:
    if not isinstance(task.target, GpuTarget):
        return Cpu()
    from loopwright_workers.trials.gpu.device import Gpu  # PyCUDA is optional.

    assert task.target.device is not None
    return Gpu(task.target.device, lock_folder)
