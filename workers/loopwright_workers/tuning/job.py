"""One job, from its first kernel to its last race."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Final

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import TuningError
from loopwright_workers.outcomes import Refused
from loopwright_workers.trials.cores import Cores
from loopwright_workers.trials.course import Course
from loopwright_workers.trials.rig import Rig
from loopwright_workers.trials.runner import PULSE_SECONDS
from loopwright_workers.tuning.contest import Contest, binary_of
from loopwright_workers.tuning.patience import Patience
from loopwright_workers.tuning.plan import Plan, Toolchain
from loopwright_workers.tuning.report import Ending, Entry, Reporter, Status, Trial
from loopwright_workers.tuning.supply import Built, Source, Supply

PLAIN_LOOPS: Final = ""
PLAIN_LIMIT_SECONDS: Final = 1.0

FIRST_KERNEL_SECONDS: Final = 120.0
FIRST_KERNEL_TRIALS: Final = 4
"""A job with no kernel goes on past its budget, until it has taken that long or made this many trials."""

_GRACE_SECONDS: Final = 1.0
"""A trial that is under way when the budget ends may take this much more."""

_LEAST_SEARCH_SECONDS: Final = 0.25
_MOST_BUILDERS: Final = 6
_FORMER_WINNERS: Final = 6
_FINALISTS: Final = 6
_FINALIST_RATIO: Final = 1.2
_FINAL_SHARES: Final = 4
"""A final race may take one of this many shares of the time that is left. Most are decided in much less."""
_FINAL_SHARE: Final = 0.06
_MOST_FINAL_SECONDS: Final = 6.0
_PLAIN_SHARE: Final = 0.15


class _OutOfTimeError(Exception):
    pass


class Job:
    """For fixed sizes."""

    def __init__(self, plan: Plan, rig: Rig, reporter: Reporter, toolchain: Toolchain, cores: Cores) -> None:
        self._plan = plan
        self._rig = rig
        self._reporter = reporter
        self._toolchain = toolchain
        self._cores = cores
        self._status = Status()
        self._budget_seconds = reporter.pulse(self._status)
        self._contest = Contest(plan.task, rig.runner, reporter, self._status, self._quiet)
        # Builders run on while a GPU times, so they leave a core for the process that drives it.
        self._width = max(min(len(os.sched_getaffinity(0)) - plan.task.is_for_gpu, _MOST_BUILDERS), 1)
        self._supply = Supply(rig.builders, self._width)
        self._yardsticks: dict[str, Entry] = {}
        """The default and plain loops, by schedule."""
        self._default: str | None = None
        self._unordered_starts = deque(plan.starts)
        self._patience = Patience()
        self._has_turn = False
        self._course, self._compile, self._grace_seconds = Course(), toolchain.compile, _GRACE_SECONDS

    def run(self) -> Ending:
        ending: Ending = "budget"
        try:
            self._start()
            if self._plan.task.has_empty_results and self._contest.winner is not None:
                ending = "exhausted"
            else:
                ending = self._search()
                self._finish()
        except _OutOfTimeError:
            pass
        self._report()
        if self._contest.winner is None:
            trials = sum(self._status.outcomes.values())
            causes = str(self._contest.failures) or "no trial ended in that time; use smaller sizes or a larger budget"
            raise TuningError(f"no verified kernel after {trials} trials and {self._elapsed():.0f} s: {causes}")
        return ending

    def _start(self) -> None:
        """The test inputs and the default schedule are made side by side."""
        plan, task = self._plan, self._plan.task
        lock_folder = Path(self._toolchain.lock_folder())
        self._rig.runner.assign(task, plan.hints, plan.seed, lock_folder, self._pulse, self._course)
        self._rig.builders.assign(self._compile, task)
        self._default = self._toolchain.default_schedule(task.problem, task.target)
        self._supply.order(self._default)
        self._order_starts()
        if plan.incumbent is not None:
            admit = self._contest.enter if plan.is_borrowed else self._contest.defend
            admit(plan.incumbent)
        while not self._supply.is_empty:
            self._step()
            self._order_starts()

    def _order_starts(self) -> None:
        """A few at a time, since each build takes a process."""
        while self._unordered_starts and self._rig.builders.pending < _MOST_BUILDERS:
            self._supply.order(self._unordered_starts.popleft())

    def _owes_starts(self) -> bool:
        return bool(self._unordered_starts) or any(map(self._supply.is_under_way, self._plan.starts))

    def _search(self) -> Ending:
        if not self._goes_on(_LEAST_SEARCH_SECONDS):
            return "budget"
        plan = self._plan
        self._status.phase = "searching"
        # The search is slow to start, so give the other cores something to do meanwhile.
        self._rig.builders.reserve(self._width)
        if plan.time_plain_loops:
            self._supply.order(PLAIN_LOOPS)
        if plan.incumbent is not None:
            self._supply.order(plan.incumbent.schedule)  # This compiler may make better code of it.
        self._pulse()
        self._supply.draw_from(self._new_search())
        while not self._supply.is_empty:
            has_converged = plan.settings.stop_early and self._has_converged()
            if has_converged or not self._goes_on(0):
                self._supply.stop_drawing()
                return "converged" if has_converged else "budget"
            self._step()
        return "exhausted"

    def _new_search(self) -> Source:
        plan = self._plan
        return self._toolchain.start_search(plan.task.problem, plan.task.target, plan.settings, plan.experience())

    def _has_converged(self) -> bool:
        return self._patience.is_spent

    def _finish(self) -> None:
        """Race the likeliest rivals again, at more length. Plain loops come last, since they may cost the process."""
        self._status.phase = "confirming"
        rivals = self._contest.former_winners()[:_FORMER_WINNERS]
        rivals += self._contest.runners_up(_FINALIST_RATIO)[:_FINALISTS]
        # The default too, since its score may rest on a long chain of races, and the summary shows it.
        rivals += [entry for schedule, entry in self._yardsticks.items() if schedule == self._default]
        rivals = list({binary_of(rival.artifact): rival for rival in rivals}.values())
        deadline = time.monotonic() + min(self._remaining() - self._plain_seconds(), self._final_seconds())
        self._rig.runner.vacate()  # The winner gets fresh memory too, in case it owes its place to a lucky address.
        for place, rival in enumerate(rivals):
            share = (deadline - time.monotonic()) / min(len(rivals) - place, _FINAL_SHARES)
            seconds = self._contest.seconds(rival)
            if seconds is not None and 6 * seconds < share and not self._contest.is_winner(rival):
                self._contest.rematch(rival, share - 2 * seconds)
                self._pulse()
        self._contest.fill_vacancy()
        if self._contest.winner is None:
            if plain := self._untried_plain_loops():  # A slow kernel is better than none.
                if self._plan.task.is_for_gpu:  # There they are one thread, which could take hours.
                    self._contest.enter_with_limit(plain, PLAIN_LIMIT_SECONDS)
                else:
                    self._contest.enter(plain)
        elif self._plan.time_plain_loops and (plain := self._untried_plain_loops()):
            self._status.plain_cut_off = not self._contest.enter_with_limit(plain, PLAIN_LIMIT_SECONDS)

    def _untried_plain_loops(self) -> Entry | None:
        self._supply.order(PLAIN_LOOPS)
        while self._supply.is_under_way(PLAIN_LOOPS):
            if (built := self._supply.next(PULSE_SECONDS)) and built.schedule == PLAIN_LOOPS:
                self._supply.settle(built.schedule, self._try(built))
            self._pulse()
        plain = self._yardsticks.get(PLAIN_LOOPS)
        return None if plain is None or self._contest.has_tried(plain) else plain

    def _step(self) -> None:
        """Give the next candidate its trial, if one is compiled within a moment."""
        self._contest.fill_vacancy()
        if built := self._supply.next(PULSE_SECONDS):
            self._supply.settle(built.schedule, self._try(built))
            self._patience.count(self._contest.winner)
        elif self._has_turn:
            with self._quiet():  # Our builders keep every core busy, so let a waiting job have its turn.
                pass
        self._pulse()

    def _try(self, built: Built) -> float | None:
        if isinstance(built.result, Artifact) and (cause := self._plan.objection(built.result)):
            built = replace(built, result=Refused(cause))
        if not isinstance(built.result, Artifact):
            self._contest.record(Trial(built.schedule, built.knobs, built.result, None, None, built.seconds))
            return None
        entry = Entry(built.schedule, built.result, built.knobs, built.seconds)
        if built.schedule in (self._default, PLAIN_LOOPS):
            self._yardsticks[built.schedule] = entry
        if built.schedule == self._default:
            self._contest.take_as_unit(entry)
        is_wanted_now = built.knobs or built.schedule in (self._default, *self._plan.starts)
        if built.schedule == PLAIN_LOOPS and not is_wanted_now:
            return None  # Their turn comes at the end.
        if not self._contest.has_tried(entry):
            self._contest.enter(entry)
        return self._contest.relative_time(entry)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Nothing else of ours runs inside this: neither this job's builders, nor another job's trials or builders.

        A job for a GPU only keeps out of the way of such a job. Its trial process takes turns on the GPU itself.
        """
        with ExitStack() as pause:
            pause.enter_context(self._rig.builders.paused())
            # The first kernel is urgent, and its time decides nothing.
            self._cores.take_turn(self._pulse, urgent=self._status.phase == "starting" and self._contest.winner is None)
            if self._plan.task.is_for_gpu:
                pause.close()
            yield
        self._has_turn = self._status.phase == "searching"
        if not self._has_turn:
            self._cores.end_turn()

    def _pulse(self) -> None:
        self._cores.show_life()
        self._report()
        if self._contest.winner and self._owes_starts():  # Each build and each trial has a limit of its own.
            return
        limit = self._budget_seconds + self._grace_seconds
        if self._elapsed() > (limit if self._contest.winner else max(limit, FIRST_KERNEL_SECONDS)):
            raise _OutOfTimeError

    def _report(self) -> None:
        status = self._status
        if self._default in self._yardsticks:
            status.default_seconds = self._contest.seconds(self._yardsticks[self._default])
        if status.plain_cut_off:
            status.plain_seconds = PLAIN_LIMIT_SECONDS
        elif PLAIN_LOOPS in self._yardsticks:
            status.plain_seconds = self._contest.seconds(self._yardsticks[PLAIN_LOOPS])
        self._budget_seconds = self._reporter.pulse(status)

    def _goes_on(self, needed_seconds: float) -> bool:
        if self._contest.winner is None:
            return self._remaining() > 0 or sum(self._status.outcomes.values()) < FIRST_KERNEL_TRIALS - 1
        return self._remaining() > needed_seconds + self._final_seconds() + self._plain_seconds()

    def _final_seconds(self) -> float:
        return min(_FINAL_SHARE * self._budget_seconds, _MOST_FINAL_SECONDS)

    def _plain_seconds(self) -> float:
        """What to set aside for plain loops, which are seldom a hundred times slower than the winner."""
        if not self._plan.time_plain_loops:
            return 0.0
        wanted = min(100 * (self._status.best_seconds or 0), PLAIN_LIMIT_SECONDS)
        return 0.1 + min(wanted, _PLAIN_SHARE * self._budget_seconds)

    def _elapsed(self) -> float:
        return time.monotonic() - self._plan.started

    def _remaining(self) -> float:
        return self._budget_seconds - self._elapsed()
