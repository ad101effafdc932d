"""Writes a schedule by the rules for the target's kind of hardware."""

from loopwright_compiler import Problem
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FALSE
from loopwright_compiler.language.syntax import MAX_TEXT_BYTES
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import ScheduleError
from loopwright_tuner.draft import Chooser, Draft
from loopwright_tuner.gpu.sketch import write_gpu_schedule
from loopwright_tuner.parts import divide, join
from loopwright_tuner.sketch import write_cpu_schedule
from loopwright_tuner.space import Space, Values


def default_schedule(problem: Problem, target: AnyTarget) -> str:
    """The model's first choice at every knob, for each part of the ranges."""
    if not problem.ranges:
        return first_choice(problem, target)
    parts = divide(problem)
    text = join(parts, [first_choice(part.problem, target) if part.problem else "" for part in parts])
    return text if len(text.encode()) <= MAX_TEXT_BYTES else first_choice(problem, target)


def first_choice(problem: Problem, target: AnyTarget) -> str:
    """A schedule without variants."""
    return write_schedule(problem, target, lambda _: 0)


def schedule_near(problem: Problem, target: AnyTarget, values: Values) -> str:
    """The one whose knobs are most like these."""
    return Space(lambda chooser: write_schedule(problem, target, chooser)).nearest(values).schedule


@deep_recursion()
def write_schedule(problem: Problem, target: AnyTarget, chooser: Chooser) -> str:
    if problem.pipeline.has_work is FALSE:
        return ""
    draft = Draft(problem.pipeline, chooser)
    try:
        if isinstance(target, GpuTarget):
            write_gpu_schedule(draft, target)
        else:
            write_cpu_schedule(draft, target)
    except ScheduleError:
        # A rule's mistake should cost a job one refused trial, and not its search.
        draft.write(draft.last_applied)
    return draft.text
