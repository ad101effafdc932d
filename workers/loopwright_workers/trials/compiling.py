"""What runs in a builder process."""

import gc
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from loopwright_compiler import Problem
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import ScheduleError
from loopwright_workers.outcomes import Refused
from loopwright_workers.task import Task

_ALLOCATIONS_BETWEEN_COLLECTIONS: Final = 50_000
"""Lowering makes many small objects and few cycles. At Python's usual 700, collecting takes a tenth of its time."""

Compile: TypeAlias = Callable[[Problem, str, AnyTarget], Artifact]
"""A function at the top of a module: the builder imports it by name."""


@dataclass(frozen=True, slots=True)
class Compiler:
    compile: Compile
    task: Task

    def __post_init__(self) -> None:
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)

    def build(self, schedule: str) -> Artifact | Refused:
        try:
            return self.compile(self.task.problem, schedule, self.task.target)
        except ScheduleError as error:
            return Refused(str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Refused(f"{type(error).__name__} in {place.name}: {error}"[:2000], internal=True)
