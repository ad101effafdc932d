"""The loops that a stored schedule makes, as text. No code is generated for them."""

from functools import lru_cache
from typing import Final

from loopwright_compiler import Problem, lower_to_text
from loopwright_compiler.language import effort
from loopwright_runtime.cuda.target import ARCHITECTURES, AnyTarget, GpuTarget
from loopwright_runtime.errors import OperatorError, ScheduleError
from loopwright_runtime.target import INSTRUCTION_SETS, X86_64_V3, Target
from loopwright_service import sources
from loopwright_store import Job

_SECONDS: Final = 5


def describe(job: Job, schedule: str) -> dict[str, str]:
    """Its `text`, or else an `error`. The schedule is under canonical names."""
    return _lower(sources.specialized(job.source, job.key), job.source, schedule, job.key.isa)


@lru_cache(maxsize=64)
def _lower(problem: Problem, source: str, schedule: str, isa: str) -> dict[str, str]:
    try:
        with effort.limited(_SECONDS):
            return {"text": lower_to_text(problem, sources.in_names_of(source, schedule), _target(isa))}
    except ScheduleError as error:
        return {"error": f"the compiler refuses this schedule: {error}"}
    except OperatorError:  # The operator is sound, so this is the limit on time.
        return {"error": f"working it out takes over {_SECONDS} s; `loopwright lower` prints it with no such limit"}


def _target(isa: str) -> AnyTarget:
    """Only the instruction set shapes the loops."""
    if architecture := ARCHITECTURES.get(isa):
        return GpuTarget(architecture, X86_64_V3, architecture.usual_multiprocessors)
    return Target(INSTRUCTION_SETS[isa], threads=1)
