"""What runs in a builder process."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from loopwright_compiler import Problem
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import ScheduleError
from loopwright_workers.outcomes import Refused
from loopwright_workers.task import Task

Compile: TypeAlias = Callable[[Problem, str, AnyTarget], Artifact]
"""A function at the top of a module: the builder imports it by name."""


@dataclass(frozen=True, slots=True)
class Compiler:
    compile: Compile
    task: Task

    def build(self, schedule: str) -> Artifact | Refused:
        try:
            return self.compile(self.task.problem, schedule, self.task.target)
        except ScheduleError as error:
            return Refused(str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Refused(f"{type(error).__name__} in {place.name}: {error}"[:2000], internal=True)
