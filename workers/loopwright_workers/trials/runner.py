"""The process that checks and times kernels, as the tuning loop sees it: it always answers, with an outcome."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import TuningError
from loopwright_workers.checking import Hints
from loopwright_workers.memory import usable_memory
from loopwright_workers.outcomes import Crashed, Failure, Measured, TimedOut, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials import bench
from loopwright_workers.trials.bench import Bench, Doubted, Faulted, Passed
from loopwright_workers.trials.course import Course
from loopwright_workers.trials.process import ProcessDiedError, TrialProcess
from loopwright_workers.trials.station import Trespassed

PULSE_SECONDS: Final = 0.2

_SILENT_SECONDS: Final = 60.0
_CALLS_PER_REQUEST: Final = 20
"""The process limits each call by itself. These two bound a request in case it is too damaged to do so."""


class Runner:
    """A process that has died, or is no longer to be trusted, is replaced by one that holds no kernel."""

    def __init__(self) -> None:
        self._process = _start()
        self._bench: tuple[Task, Hints, int, Path, Course] | None = None
        self._pulse: Callable[[], None] = lambda: None
        self._limit_seconds = 0.0
        self._is_ready = False
        self._course = Course()
        self._winners: dict[Course, Artifact] = {}

    @property
    def winner(self) -> Artifact | None:
        return self._winners.get(self._course)

    @contextmanager
    def on(self, course: Course) -> Iterator[None]:
        """Kernels race on this course for the time being, and not on the one that was assigned."""
        usual, self._course = self._course, course
        try:
            yield
        finally:
            self._course = usual

    def assign(
        self, task: Task, hints: Hints, seed: int, lock_folder: Path, pulse: Callable[[], None], course: Course
    ) -> None:
        """Start making the test inputs. `pulse` is called during every long wait, and what it raises passes through."""
        self._bench = task, hints, seed, lock_folder, course
        self._pulse, self._course = pulse, course
        if self._process.is_alive:
            self._process.send(Bench, *self._bench)
        else:
            self._replace()

    def wait_until_ready(self, retries: int = 2) -> None:
        """Raises TuningError if there can be no test inputs."""
        if self._is_ready:
            return
        self._process.send(Bench.ready)
        while not self._process.connection.poll(PULSE_SECONDS):
            self._pulse()
        try:
            self._process.receive()
        except ProcessDiedError as error:
            if not (error.was_killed and retries):
                raise TuningError(f"the process that makes the test inputs failed: {error}") from None
            self._replace()
            self.wait_until_ready(retries - 1)
        self._is_ready = True

    def check(self, artifact: Artifact, limit_seconds: float) -> Passed | Doubted | Failure:
        """Check a kernel, which becomes the challenger if it passes. No call of it may take longer than the limit."""
        self.wait_until_ready()
        self._limit_seconds = limit_seconds
        answer: Passed | Doubted | Failure = self._ask(Bench.check, artifact, limit_seconds, self._course)
        if isinstance(answer, Doubted):  # So are the winners of all courses, which must be checked again.
            had_winner = self.winner is not None
            self._winners.clear()
            return answer if had_winner else self.check(artifact, limit_seconds)
        return answer

    def time(self, allowance_seconds: float, always_race: bool) -> Measured | Failure:
        answer: Measured | Failure = self._ask(Bench.time, allowance_seconds, always_race)
        return answer

    def confirm(self) -> Passed | Failure:
        answer: Passed | Failure = self._ask(Bench.confirm)
        return answer

    def crown(self, challenger: Artifact) -> None:
        self._winners[self._course] = challenger
        self._ask(Bench.crown)

    def vacate(self) -> None:
        if self._winners.pop(self._course, None) is not None:
            self._ask(Bench.vacate, self._course)

    def close(self) -> None:
        self._process.close()

    def _ask(self, method: Callable[..., object], *arguments: object) -> Any:
        assert self._bench is not None
        self._process.send(method, *arguments)
        task = self._bench[0]
        longest = task.generous_seconds if task.problem.ranges else 0  # The limit is for the mean over many sizes.
        patience = _SILENT_SECONDS + _CALLS_PER_REQUEST * max(self._limit_seconds, longest)
        deadline = time.monotonic() + patience
        while not self._process.connection.poll(PULSE_SECONDS):
            if time.monotonic() > deadline:
                self._replace()
                return TimedOut(f"its process did not answer for {patience:.3g} s")
            self._pulse()
        try:
            answer = self._process.receive()
        except ProcessDiedError as error:
            self._replace()
            if error.timed_out:
                return TimedOut(f"a call took more than {self._limit_seconds:.3g} s")
            return Crashed(str(error), error.was_killed)
        if isinstance(answer, Trespassed | Faulted):
            self._replace()
            return (Wrong if isinstance(answer, Trespassed) else Crashed)(answer.detail)
        return answer

    def _replace(self) -> None:
        assert self._bench is not None
        self._process.close()
        self._is_ready = False
        self._winners.clear()
        self._process = _start()
        self._process.send(Bench, *self._bench)


def _start() -> TrialProcess:
    return TrialProcess(bench.__name__, usable_memory())
