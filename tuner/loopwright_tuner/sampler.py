"""Our own Optuna sampler: good starting points first, then local moves in the order that a learned model gives.

A job measures a few hundred candidates at most, and the hardware model's choice is usually close. Samplers that learn
the whole space from nothing spend that budget far from it.
"""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Final

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from loopwright_tuner.experience import Experience, Observation, starting_points
from loopwright_tuner.moves import Move
from loopwright_tuner.options import likeness
from loopwright_tuner.space import Identity, Point, Space, Values, identity
from loopwright_tuner.surrogate import Surrogate, Vocabulary

POSITION: Final = FloatDistribution(0, 1)
"""Every parameter is a position in its knob's ranking, since a knob's options change and a distribution should not."""

VALUES: Final = "values"
SCHEDULE: Final = "schedule"
"""The attributes by which a trial says what its parameters came to. Its value is its cost, or infinity if it failed."""

_RUNNERS_UP: Final = 4
_SAME_KIND: Final = 0.6
_OWN_TRIALS: Final = 160
_NEARBY_TRIALS: Final = 80
_LEADERS: Final = 8
_CROSSINGS: Final = 24
_SECOND_STEPS: Final = 4
_OPTIMISM: Final = (0.3, 0.7, 1.5)
"""In standard deviations. Each proposal draws one, so that some refine and others explore."""

_MOST_WRITTEN: Final = 6


def positions(point: Point) -> dict[str, float]:
    return {knob.name: (rank + 0.5) / knob.count for knob, rank in point.ranks.items()}


class GuidedSampler(BaseSampler):
    """Gives each trial a whole point that no other has had, or a random one if no move leads to any."""

    def __init__(self, space: Space, experience: Experience, seed: int) -> None:
        self._space, self._random = space, random.Random(seed)
        self._default = space.nearest({})
        self._starts = deque([*starting_points(experience, self._default), *self._runners_up()])
        self._nearby = _most_telling(experience.nearby, _NEARBY_TRIALS)
        self._vocabulary = Vocabulary(space)
        self._blas = ThreadpoolController()
        self._asked: set[Identity] = set()
        self._chosen: dict[int, dict[str, float]] = {}

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """Which knobs there are depends on the point, so it is chosen here."""
        # The threads of a BLAS library spin after each call, on the cores where a kernel is about to be timed.
        with self._blas.limit(limits=1):
            point = self._choose([other for other in study.get_trials(deepcopy=False) if VALUES in other.user_attrs])
        self._chosen[trial.number] = positions(point) if point else {}
        return dict.fromkeys(self._chosen[trial.number], POSITION)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._chosen.pop(trial.number)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random.random()

    def _runners_up(self) -> list[Values]:
        """Where the model expects the choice to matter most: its next option, and its best of some other kinds.

        It ranks a kind's variants well, and errs between kinds.
        """
        wishes: list[Values] = []
        for knob in sorted(self._default.knobs, key=lambda knob: -knob.weight)[:1]:
            picked = list(knob.options[:2])
            for option in knob.options[2:]:
                if all(likeness(option, other) < _SAME_KIND for other in picked):
                    picked.append(option)
            wishes += [{knob.name: option} for option in picked[1 : 1 + _RUNNERS_UP]]
        return wishes

    def _choose(self, trials: Sequence[FrozenTrial]) -> Point | None:
        tried = {identity(trial.user_attrs[VALUES]) for trial in trials}
        schedules = {trial.user_attrs.get(SCHEDULE) for trial in trials}
        written = self._space.written
        for values in self._wishes(trials, tried):
            point = self._space.nearest(values)
            if identity(point.values) not in tried and point.schedule not in schedules:
                return point
            if self._space.written - written > _MOST_WRITTEN + _LEADERS:
                break
        return None

    def _wishes(self, trials: Sequence[FrozenTrial], tried: set[Identity]) -> Iterator[Values]:
        while self._starts:
            yield self._starts.popleft()
        own = [_observation(trial) for trial in trials if trial.state == TrialState.COMPLETE]
        pending = [trial.user_attrs[VALUES] for trial in trials if trial.state == TrialState.RUNNING]
        for move in self._ranked_moves(_most_telling(own, _OWN_TRIALS), pending, tried | self._asked):
            self._asked.add(identity(move.values))
            yield move.departures

    def _ranked_moves(self, own: Sequence[Observation], pending: Sequence[Values], old: set[Identity]) -> list[Move]:
        pick = self._random
        leaders = [self._space.nearest(trial.values) for trial in own[:_LEADERS] if trial.cost] or [self._default]
        options = [
            {knob.name: option}
            for point in (self._default, *leaders)
            for knob in point.knobs
            for option in knob.options
        ]
        self._vocabulary.learn([*[trial.values for trial in (*own, *self._nearby)], *pending, *options])
        surrogate = Surrogate(self._vocabulary, own, self._nearby, pending)
        optimism = pick.choice(_OPTIMISM)

        def in_order(moves: Sequence[Move]) -> list[Move]:
            new = [move for key, move in {identity(move.values): move for move in moves}.items() if key not in old]
            loss, deviation = surrogate.predict([move.values for move in new])
            return [new[place] for place in np.argsort(loss - optimism * deviation, kind="stable")]

        # The model weighs a trial with those around it, so its best is less often a lucky one than the fastest is.
        best = leaders[np.argmin(surrogate.predict([point.values for point in leaders])[0])]
        # A move from the default shows an option at the model's best for it, and can reach another kind of schedule.
        origins = [Move.staying_at(point) for point in (best, pick.choice(leaders), self._default)]
        crossings = [origins[0].crossed_with(pick.choice(leaders), pick) for _ in range(_CROSSINGS)]
        first = in_order([*[step for origin in origins for step in origin.steps()], *crossings])
        return in_order([*first[:40], *[step for move in first[:_SECOND_STEPS] for step in move.steps()]])


def _observation(trial: FrozenTrial) -> Observation:
    return Observation(trial.user_attrs[VALUES], trial.value if trial.value != math.inf else None)


def _most_telling(trials: Sequence[Observation], count: int) -> list[Observation]:
    """At most `count`, best first: the best half of that number, and the latest of the others."""
    order = sorted(range(len(trials)), key=lambda place: trials[place].cost or math.inf)
    kept = {*order[: count // 2], *sorted(order[count // 2 :])[-(count // 2) :]}
    return [trials[place] for place in order if place in kept]
