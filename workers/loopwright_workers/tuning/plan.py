"""What a job is to do, and with which tools."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from loopwright_compiler import Problem, compile_kernel
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_tuner import default_schedule
from loopwright_tuner.experience import Experience
from loopwright_tuner.settings import Settings
from loopwright_workers.checking import Hints
from loopwright_workers.task import Task
from loopwright_workers.trials.compiling import Compile
from loopwright_workers.trials.locks import lock_folder
from loopwright_workers.tuning.report import Entry
from loopwright_workers.tuning.supply import StartSearch, start_search


@dataclass(frozen=True, slots=True)
class Toolchain:
    """Where schedules and their code come from, and where the jobs of a host meet."""

    compile: Compile = compile_kernel
    default_schedule: Callable[[Problem, AnyTarget], str] = default_schedule
    start_search: StartSearch = start_search
    lock_folder: Callable[[], str] = lock_folder


@dataclass(frozen=True, slots=True)
class Plan:
    """The budget counts from `started`, a reading of `time.monotonic`. `seed` is for the test inputs.

    The `incumbent` is the winner so far. If it `is_borrowed` from another chip, it is published here once it passes.
    `experience` is called after the first kernel. `starts` are schedules to try however small the budget is.
    """

    task: Task
    hints: Hints = field(default_factory=Hints)
    started: float = field(default_factory=time.monotonic)
    seed: int = 0
    incumbent: Entry | None = None
    is_borrowed: bool = False
    experience: Callable[[], Experience] = Experience
    time_plain_loops: bool = False
    settings: Settings = field(default_factory=Settings)
    starts: tuple[str, ...] = ()
    objection: Callable[[Artifact], str | None] = lambda _: None
    """Why a kernel may not be served, if so."""
