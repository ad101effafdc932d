"""When a running job may be asked to give way. The queue decides whether any job is worth it."""

from dataclasses import dataclass, field, replace
from typing import Final

from loopwright_store import Job
from loopwright_workers.tuning.report import Status

SLICE_SECONDS: Final = 60.0
"""How long a job searches before others of its priority get their turn."""

_SLICE_WARM_UPS: Final = 10
"""A job that is slow to start gets a longer slice, so that most of its time still goes to the search."""

BRIEF_SECONDS: Final = 3.0
"""A job runs at least this long when it resumes, and runs to its end when only this much is left."""


@dataclass
class Slice:
    """One stretch of a job on one worker. `job` is as it was when claimed, and times count from then."""

    job: Job
    warm_up_seconds: float = field(default=0.0, init=False)
    """The time before its search began, which it would have to spend again."""

    def may_give_way(self, status: Status, elapsed_seconds: float, budget_seconds: float) -> bool:
        """Call this at every pulse."""
        if status.phase == "starting":
            self.warm_up_seconds = elapsed_seconds
        outlasts_budget = status.phase == "starting" and bool(self.job.starts)
        if status.phase == "confirming" or (budget_seconds - elapsed_seconds < BRIEF_SECONDS and not outlasts_budget):
            return False
        if not self.job.awaits_first_kernel:
            return elapsed_seconds >= BRIEF_SECONDS
        # Were first kernels interrupted for one another, none might ever arrive.
        trials = self.job.trials + sum(status.outcomes.values())
        return status.best is not None or not replace(self.job, trials=trials).awaits_first_kernel

    def is_over(self, elapsed_seconds: float) -> bool:
        return elapsed_seconds - self.warm_up_seconds >= max(SLICE_SECONDS, _SLICE_WARM_UPS * self.warm_up_seconds)
