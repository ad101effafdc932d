"""A search and a contest for each part of a range. Their winners are not served, but joined into a kernel that is."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final

from loopwright_compiler import Problem
from loopwright_compiler.schedule.variants import holds, parse_branches, write_branches
from loopwright_compiler.variants import as_sizes
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_tuner.experience import Experience, Observation
from loopwright_tuner.parts import Part
from loopwright_tuner.schedules import first_choice, schedule_near
from loopwright_workers.trials.compiling import Compile
from loopwright_workers.trials.course import Course
from loopwright_workers.trials.runner import Runner
from loopwright_workers.tuning.contest import Contest
from loopwright_workers.tuning.patience import Patience
from loopwright_workers.tuning.plan import Plan
from loopwright_workers.tuning.report import Entry, Status, Trial
from loopwright_workers.tuning.supply import Built, Search, StartSearch

if TYPE_CHECKING:
    from loopwright_tuner.search import Candidate

VARIANT: Final = "variant"
"""The knob by which a saved trial tells which part it was for."""

_ALONE: Final = "# One variant, compiled for its own sizes alone.\n"
_BORROWING_PERIOD: Final = 6
"""One proposal in this many may be a neighbour's winner."""

_FINALISTS: Final = 2
_FINALIST_RATIO: Final = 1.1


def compile_part_or_whole(compile: Compile, problem: Problem, schedule: str, target: AnyTarget) -> Artifact:
    """A variant alone has the same facts as it will have among the others, and so the same code."""
    if schedule.startswith(_ALONE):
        problem = problem.at(as_sizes(parse_branches(schedule)[0].bounds))
    return compile(problem, schedule, target)


def steps_for(part: Part, schedule: str) -> str:
    """Those that a schedule, with whatever variants, gives to the middle of this part."""
    point = dict(part.probes[len(part.probes) // 2].sizes if part.probes else ())
    point = {**{name: low for name, (low, _) in part.bounds.items()}, **point}
    *others, last = parse_branches(schedule)
    return next((b for b in others if b.bounds.keys() <= point.keys() and holds(b.bounds, point)), last).text


class Heat:
    """Implements `Recorder`. Its trials are recorded, and counted, as those of the `job`'s contest."""

    def __init__(
        self, part: Part, plan: Plan, runner: Runner, job: Contest, quiet: Callable[[], AbstractContextManager[None]]
    ) -> None:
        assert part.problem is not None
        self.part, self._problem, self._plan, self._runner, self._job = part, part.problem, plan, runner, job
        self._course, self._status = Course(part.name, part.probes, confirms=False), Status()
        self._contest = Contest(plan.task, runner, self, self._status, quiet)
        self._default = self._alone(first_choice(part.problem, plan.task.target))
        self._search: Search | None = None
        self._openers: deque[str] = deque()
        self._unsettled = {self._default}
        """Until these have had their trials, its winner may be worse than what is being served."""
        self._proposed: dict[str, Candidate] = {}
        self._entries: dict[str, Entry] = {}
        """By their steps."""
        self.patience, self.proposals, self.is_exhausted = Patience(), 0, False

    @property
    def winner(self) -> Entry | None:
        return None if self._unsettled else self._contest.winner

    @property
    def is_open(self) -> bool:
        return self._search is not None

    def open(self, start_search: StartSearch, experience: Experience, served: Sequence[str]) -> None:
        """It first tries its default, its variant of these schedules, and the best of its saved trials."""
        target, name = self._plan.task.target, self.part.name
        own = [_without_variant(trial) for trial in experience.own if trial.values.get(VARIANT) == name]
        steps = [steps_for(self.part, schedule) for schedule in served]
        if best := min((trial for trial in own if trial.cost), key=lambda trial: trial.cost or 0, default=None):
            steps.append(schedule_near(self._problem, target, best.values))
        self._openers.extend(dict.fromkeys([self._default, *map(self._alone, steps)]))
        self._unsettled.update(self._openers)
        nearby = [trial for trial in experience.nearby if VARIANT not in trial.values]
        self._search = start_search(
            self._problem, target, self._plan.settings, replace(experience, own=own, nearby=nearby)
        )

    def propose(self, neighbours: Sequence["Heat"]) -> "Candidate | None":
        from loopwright_tuner.search import (
            Candidate,
        )  # Optuna is slow to import, and the first kernel does not need it.

        assert self._search is not None
        self.proposals += 1
        if self._openers:
            return Candidate(self._openers.popleft(), {})
        turn, step = divmod(self.proposals, _BORROWING_PERIOD)
        if neighbours and not step and (winner := neighbours[turn % len(neighbours)].winner) and winner.knobs:
            self._search.suggest(winner.knobs)
        if (candidate := self._search.propose()) is None:
            self.is_exhausted = True
            return None
        self._proposed[schedule := self._alone(candidate.schedule)] = candidate
        return Candidate(schedule, candidate.knobs)

    def tell(self, candidate: "Candidate", cost: float | None) -> None:
        assert self._search is not None
        self._unsettled.discard(candidate.schedule)
        if proposed := self._proposed.pop(candidate.schedule, None):
            self._search.tell(proposed, cost)

    def run(self, built: Built) -> float | None:
        """Give a candidate its trial, and say how long it takes as a multiple of the default's time."""
        if not isinstance(built.result, Artifact):
            self.record(Trial(built.schedule, built.knobs, built.result, None, None, built.seconds))
            return None
        entry = Entry(built.schedule, built.result, built.knobs, built.seconds)
        self._entries[steps_for(self.part, built.schedule)] = entry
        if built.schedule == self._default:
            self._contest.take_as_unit(entry)
        with self._runner.on(self._course):
            if not self._contest.has_tried(entry):
                self._contest.enter(entry)
            self._contest.fill_vacancy()
        self.patience.count(self._contest.winner)
        return self._contest.relative_time(entry)

    def rematch(self, allowance_seconds: float) -> None:
        """Race the likeliest rivals again."""
        contest = self._contest
        rivals = [*contest.former_winners()[:1], *contest.runners_up(_FINALIST_RATIO)]
        with self._runner.on(self._course):
            for rival in list({rival.schedule: rival for rival in rivals}.values())[:_FINALISTS]:
                if 6 * (contest.seconds(rival) or math.inf) < allowance_seconds and not contest.is_winner(rival):
                    contest.rematch(rival, allowance_seconds / _FINALISTS)

    def become_wary(self) -> None:
        """From now on its winners, the present one too, get all the checks of a kernel that is served."""
        if not self._course.confirms:
            self._course, self._status.best, self._status.best_seconds = (
                replace(self._course, confirms=True),
                None,
                None,
            )
            with self._runner.on(self._course):
                self._runner.vacate()
                self._contest.fill_vacancy()

    def time_against(self, schedule: str) -> float:
        """Its winner's time as a multiple of that of its variant in this schedule; 1 if either is unknown."""
        served = self._entries.get(steps_for(self.part, schedule))
        before, now = served and self._contest.score(served), self.winner and self._contest.score(self.winner)
        return now / before if before and now else 1.0

    def record(self, trial: Trial) -> None:
        self._job.record(replace(trial, knobs={**trial.knobs, VARIANT: self.part.name} if trial.knobs else {}))

    def publish(self, entry: Entry, seconds: float, evidence: Mapping[str, Any]) -> None:
        pass

    def withdraw(self) -> None:
        pass

    def _alone(self, steps: str) -> str:
        return _ALONE + write_branches([(self.part.bounds, steps)])


class Heats:
    """Implements `Source`, by asking each heat in turn, and those for the sizes that are called for most more often."""

    def __init__(self, heats: Sequence[Heat], open_heat: Callable[[Heat], None], stop_early: bool) -> None:
        self._heats, self._open, self._stop_early = heats, open_heat, stop_early
        self.owners: dict[str, Heat] = {}
        """By the schedules that they have proposed."""

    @property
    def running(self) -> list[Heat]:
        return [
            heat for heat in self._heats if not (heat.is_exhausted or (self._stop_early and heat.patience.is_spent))
        ]

    def propose(self) -> "Candidate | None":
        while running := self.running:
            heat = min(running, key=lambda heat: (heat.proposals + 1) / math.sqrt(heat.part.weight))
            if not heat.is_open:
                self._open(heat)
            place = self._heats.index(heat)
            neighbours = [other for other in self._heats[max(place - 1, 0) : place + 2] if other is not heat]
            if candidate := heat.propose(neighbours):
                self.owners[candidate.schedule] = heat
                return candidate
        return None

    def tell(self, candidate: "Candidate", cost: float | None) -> None:
        self.owners[candidate.schedule].tell(candidate, cost)


def _without_variant(trial: Observation) -> Observation:
    return replace(trial, values={name: value for name, value in trial.values.items() if name != VARIANT})
