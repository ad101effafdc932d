"""The search over one job's knobs, as an Optuna study."""

import math
import random
import warnings
from dataclasses import dataclass
from typing import Final, assert_never

import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from loopwright_compiler import Problem
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_tuner.draft import Knob
from loopwright_tuner.experience import Experience, Observation
from loopwright_tuner.sampler import POSITION, SCHEDULE, VALUES, GuidedSampler, positions
from loopwright_tuner.schedules import write_schedule
from loopwright_tuner.settings import SamplerName, Settings
from loopwright_tuner.space import Point, Space, Values, identity

# Optuna announces every study and trial on standard error.
optuna.logging.set_verbosity(optuna.logging.WARNING)

_REPEATS: Final = 3
"""A sampler that repeats itself this often in a row is given a random point, so that none gets stuck."""

_RANDOM_WALKS: Final = 500
_MOST_WRITTEN: Final = 24
"""When this many random walks, or this many schedules written on them, find nothing new, the space is spent."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """`knobs` give the value of each choice, and do not depend on the names in the operator's text."""

    schedule: str
    knobs: Values


class Search:
    """Proposes each schedule once, the default first. Several proposals may be out at a time."""

    def __init__(
        self,
        problem: Problem,
        target: AnyTarget,
        settings: Settings = Settings(),  # noqa: B008 - It is immutable.
        experience: Experience = Experience(),  # noqa: B008
    ) -> None:
        self._space = Space(lambda chooser: write_schedule(problem, target, chooser))
        # A search that goes on with the same seed must not begin by drawing all the same points again.
        self._random = random.Random(None if settings.seed is None else f"{settings.seed} {len(experience.own)}")
        self._study = optuna.create_study(sampler=self._sampler(settings.sampler, experience))
        self._tried = {identity(trial.values) for trial in experience.own}
        self._trials: dict[str, optuna.Trial] = {}
        self._costs: dict[str, float] = {}
        default = self._space.nearest({})
        self._study.add_trials(_finished(trial, default) for trial in experience.own)
        self._study.enqueue_trial(positions(default))

    def propose(self) -> Candidate | None:
        """None once no new schedule can be found."""
        for _ in range(_REPEATS):
            if candidate := self._ask():
                return candidate
        if point := self._random_point():
            self._study.enqueue_trial(positions(point))
            return self._ask()
        return None

    def suggest(self, values: Values) -> None:
        """Have the point nearest to these values proposed next, unless it has been tried."""
        if self._is_new(point := self._space.nearest(values)):
            self._study.enqueue_trial(positions(point))

    def tell(self, candidate: Candidate, cost: float | None) -> None:
        """`cost` is its time as a multiple of the default schedule's, or None if it failed."""
        self._costs[candidate.schedule] = _value(cost)
        self._study.tell(self._trials[candidate.schedule], _value(cost))

    def _sampler(self, name: SamplerName, experience: Experience) -> BaseSampler:
        seed = self._random.getrandbits(32)
        match name:
            case "guided":
                return GuidedSampler(self._space, experience, seed)
            case "tpe":
                # Knobs come and go. In groups, those that come together are still sampled together.
                with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                    return TPESampler(seed=seed, multivariate=True, group=True, constant_liar=True)
            case "random":
                return RandomSampler(seed)
            case _:
                assert_never(name)

    def _ask(self) -> Candidate | None:
        """None if the sampler repeats itself. That costs it no trial: it is told what it was told before."""
        trial = self._study.ask()

        def suggest(knob: Knob) -> int:
            return min(int(trial.suggest_float(knob.name, POSITION.low, POSITION.high) * knob.count), knob.count - 1)

        point = self._space.walk(suggest)
        if not self._is_new(point):
            cost = self._costs.get(point.schedule)
            self._study.tell(trial, cost, TrialState.FAIL if cost is None else TrialState.COMPLETE)
            return None
        trial.set_user_attr(VALUES, point.values)
        trial.set_user_attr(SCHEDULE, point.schedule)
        self._trials[point.schedule] = trial
        return Candidate(point.schedule, point.values)

    def _random_point(self) -> Point | None:
        written = self._space.written
        for _ in range(_RANDOM_WALKS):
            if self._is_new(point := self._space.walk(lambda knob: self._random.randrange(knob.count))):
                return point
            if self._space.written - written >= _MOST_WRITTEN:
                break
        return None

    def _is_new(self, point: Point) -> bool:
        return point.schedule not in self._trials and identity(point.values) not in self._tried


def _value(cost: float | None) -> float:
    """A failure gets a value too, since TPE does not read failed trials, and would go back to them."""
    return math.inf if cost is None else cost


def _finished(trial: Observation, default: Point) -> FrozenTrial:
    """An earlier job's trial. Writing each again would take seconds, so its parameters go by the default's options."""
    known = [knob for knob in default.knobs if trial.values.get(knob.name) in knob.options]
    parameters = positions(Point("", {knob: knob.options.index(trial.values[knob.name]) for knob in known}))
    return optuna.trial.create_trial(
        value=_value(trial.cost),
        params=parameters,
        distributions=dict.fromkeys(parameters, POSITION),
        user_attrs={VALUES: trial.values},
    )
