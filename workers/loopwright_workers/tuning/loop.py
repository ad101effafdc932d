"""The way into a job."""

from contextlib import closing
from pathlib import Path

from loopwright_workers.trials.cores import Cores
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.job import Job
from loopwright_workers.tuning.plan import Plan, Toolchain
from loopwright_workers.tuning.ranges import RangeJob
from loopwright_workers.tuning.report import Ending, Reporter

__all__ = ["Plan", "Toolchain", "tune"]


def tune(plan: Plan, rig: Rig, reporter: Reporter, toolchain: Toolchain) -> Ending:
    """Run a job on a fresh rig, and say why it ended. Raises TuningError if it has no verified kernel by then."""
    plan.task.require_memory()
    kind = RangeJob if plan.task.problem.ranges else Job
    with closing(Cores(Path(toolchain.lock_folder()), together=plan.task.is_for_gpu)) as cores:
        return kind(plan, rig, reporter, toolchain, cores).run()
