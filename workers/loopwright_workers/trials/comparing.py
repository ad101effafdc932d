"""Timing given kernels against each other, as a job would: in a trial process, checked first, and in turn."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Final

from loopwright_runtime.artifact import Artifact
from loopwright_tuner.parts import Probe
from loopwright_workers.checking import Hints
from loopwright_workers.outcomes import Failure, Measured, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials.bench import Doubted, Passed
from loopwright_workers.trials.cores import Cores
from loopwright_workers.trials.course import Course
from loopwright_workers.trials.locks import lock_folder
from loopwright_workers.trials.runner import Runner

_EXPOSED: Final = Wrong("a later kernel differs from it at an element, and the reference agrees with that one")


def compare(task: Task, artifacts: Sequence[Artifact], hints: Hints, seconds_each: float) -> list[float | Failure]:
    """The seconds that a call of each takes at the task's sizes, which are all fixed. Raises TuningError.

    The first is timed alone. Any other's time is that one's, scaled by their ratio when they were timed in turn.
    """
    folder, results, unit = Path(lock_folder()), list[float | Failure](), 0.0
    with closing(Runner()) as runner, closing(Cores(folder, together=task.is_for_gpu)) as cores:
        course = Course("", (Probe(tuple(task.problem.sizes.items()), 1.0),))
        runner.assign(task, hints, 0, folder, cores.show_life, course)
        runner.wait_until_ready()
        for artifact in artifacts:
            cores.take_turn()
            while isinstance(verdict := runner.check(artifact, task.generous_seconds), Doubted):
                results = [_EXPOSED if isinstance(result, float) else result for result in results]
            rounds = _time(runner, cores, seconds_each) if isinstance(verdict, Passed) else verdict
            if not isinstance(rounds, list):
                results.append(rounds)
            elif runner.winner is None:
                results.append(unit := median(each.seconds for each in rounds))
                runner.crown(artifact)
            else:
                results.append(unit * median(each.ratio for each in rounds))
    return results


def _time(runner: Runner, cores: Cores, seconds: float) -> list[Measured] | Failure:
    rounds, deadline = list[Measured](), time.monotonic() + seconds
    while not rounds or time.monotonic() < deadline:
        outcome = runner.time(deadline - time.monotonic(), always_race=True)
        if not isinstance(outcome, Measured):
            return outcome
        rounds.append(outcome)
        cores.show_life()
    return rounds
