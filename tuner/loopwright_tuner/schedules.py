"""Writes a schedule by the rules for the target's kind of hardware."""

from loopwright_compiler import Problem
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FALSE
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import ScheduleError
from loopwright_tuner.draft import Chooser, Draft
from loopwright_tuner.gpu.sketch import write_gpu_schedule
from loopwright_tuner.sketch import write_cpu_schedule


def default_schedule(problem: Problem, target: AnyTarget) -> str:
    """The model's first choice at every knob."""
    return write_schedule(problem, target, lambda _: 0)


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
