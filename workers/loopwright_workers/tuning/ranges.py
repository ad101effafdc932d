"""A job for ranges of sizes: heats find a variant for each part, and from time to time their winners are joined."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Final

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import TuningError
from loopwright_tuner.experience import Experience
from loopwright_tuner.parts import divide, join, with_probes
from loopwright_workers.outcomes import REQUIRED_GAIN
from loopwright_workers.trials.cores import Cores
from loopwright_workers.trials.course import Course
from loopwright_workers.trials.rig import Rig
from loopwright_workers.tuning.heats import Heat, Heats, compile_part_or_whole, steps_for
from loopwright_workers.tuning.job import PLAIN_LOOPS, Job
from loopwright_workers.tuning.plan import Plan, Toolchain
from loopwright_workers.tuning.report import Ending, Entry, Reporter
from loopwright_workers.tuning.supply import Built, Source

_SEARCH_PER_JOINING: Final = 5
"""Joining compiles and checks every variant, so the search first goes on for this many times as long as that takes."""

_LAST_RACE_SECONDS: Final = 1.0
_LONGEST_RACE_SECONDS: Final = 3.0


class RangeJob(Job):
    """Only whole kernels enter the job's own contest, where they race at the sizes of all the parts."""

    def __init__(self, plan: Plan, rig: Rig, reporter: Reporter, toolchain: Toolchain, cores: Cores) -> None:
        super().__init__(replace(plan, time_plain_loops=False), rig, reporter, toolchain, cores)
        problem = plan.task.problem
        self._parts = with_probes(problem, divide(problem))
        probes = tuple([probe for part in self._parts for probe in part.probes])
        if not probes:
            raise TuningError(f"{problem.operator.name} accepts too few sizes in its ranges to tune for; fix the sizes")
        self._course, self._compile = Course("", probes), partial(compile_part_or_whole, toolchain.compile)
        self._heats: list[Heat] = []
        self._source = Heats([], self._open, plan.settings.stop_early)
        self._experience: Callable[[], Experience] = cache(plan.experience)
        self._joining: str | None = None
        self._joining_seconds = self._joined_at = 0.0

    def _search(self) -> Ending:
        ending = super()._search()
        is_spent = all(heat.is_exhausted for heat in self._heats)
        return "converged" if ending == "exhausted" and not is_spent else ending

    def _new_search(self) -> Source:
        plan, parts = self._plan, [part for part in self._parts if part.probes]
        self._heats = [Heat(part, plan, self._rig.runner, self._contest, self._quiet) for part in parts]
        self._source = Heats(self._heats, self._open, plan.settings.stop_early)
        return self._source

    def _has_converged(self) -> bool:
        """Each heat stops by itself."""
        return False

    def _open(self, heat: Heat) -> None:
        # An import that lost as a whole may still have the best variant for this part.
        served = [self._served(), *[start for start in self._plan.starts if self._supply.was_measured(start)]]
        heat.open(self._toolchain.start_search, self._experience(), served)

    def _step(self) -> None:
        super()._step()
        if self._joining and not self._supply.is_under_way(self._joining):
            self._joining = None
        if self._heats and not self._joining and self._status.phase == "searching" and self._is_worth_joining():
            self._join()

    def _try(self, built: Built) -> float | None:
        if heat := self._source.owners.get(built.schedule):
            is_too_late = self._status.phase == "confirming" and built.knobs  # The winners are being joined.
            return None if is_too_late else heat.run(built)
        started, winner = time.monotonic(), self._contest.winner
        cost = super()._try(built)
        self._joined_at = time.monotonic()
        if self._contest.winner is not winner or not self._joining_seconds:
            self._joining_seconds = built.seconds + self._joined_at - started
        if cost is None and built.schedule == self._joining and isinstance(built.result, Artifact):
            for heat in self._heats:  # Some variant fails at sizes that its heat does not try.
                heat.become_wary()
        return cost

    def _finish(self) -> None:
        self._status.phase = "confirming"
        self._grace_seconds += 2 * self._joining_seconds  # All gains since the last joining are at stake.
        spare = min(self._remaining() - self._joining_seconds, super()._final_seconds())
        for heat in self._heats if spare > 0 else ():
            heat.rematch(spare / len(self._heats))
        if not self._join_now():
            self._join_now()  # The heats have replaced the variant that failed.
        # A round of a race takes long here, so a real gain may have had too few rounds to show.
        for rival in self._contest.runners_up(1.0)[:1] if self._contest.winner else ():
            self._contest.rematch(rival, min(max(self._remaining(), _LAST_RACE_SECONDS), _LONGEST_RACE_SECONDS))
        if (winner := self._contest.winner) is None:
            super()._finish()
        elif self._rig.runner.winner is None:  # Its baseline may have been shown to be wrong, so check it again.
            self._contest.rematch(winner, 0)

    def _final_seconds(self) -> float:
        return super()._final_seconds() / 2 + self._joining_seconds

    def _served(self) -> str:
        winner: Entry | None = self._contest.winner
        return winner.schedule if winner else self._default or PLAIN_LOOPS

    def _is_worth_joining(self) -> bool:
        if self._contest.winner is None:
            return all(heat.winner for heat in self._heats)
        pause = _SEARCH_PER_JOINING * self._joining_seconds
        if time.monotonic() < self._joined_at + pause or self._remaining() < pause / 2:
            return False
        ratio = math.prod(heat.time_against(self._served()) ** heat.part.weight for heat in self._heats)
        return ratio < 1 - 2 * REQUIRED_GAIN

    def _join_now(self) -> bool:
        """False if the joined kernel fails."""
        self._join()
        schedule = self._joining
        while self._joining:
            self._step()
        return schedule is None or self._supply.was_measured(schedule)

    def _join(self) -> None:
        """Order a kernel of the heats' winners, unless it is the one that is served."""
        served = self._served()
        winners = {heat.part.name: heat.winner.schedule for heat in self._heats if heat.winner}
        steps = [steps_for(part, winners.get(part.name, served)) for part in self._parts]
        if steps != [steps_for(part, served) for part in self._parts]:
            self._supply.order(schedule := join(self._parts, steps))
            self._joining = schedule if self._supply.is_under_way(schedule) else None
