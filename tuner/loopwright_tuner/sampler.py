"""An Optuna sampler that starts from the hardware model's choice and moves between neighbours of the best trials.

A job measures only a hundred or so candidates, and the model's choice is usually close. Samplers that learn the whole
space from nothing spend that budget far from it.
"""

import random
from collections.abc import Mapping, Sequence
from typing import Any, Final

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from loopwright_tuner.space import Point, Space, identity

_LEADERS: Final = 4
_DRAWS: Final = 2000
_SCHEDULES_WRITTEN: Final = 40
"""The most that one proposal may write and find to be old, which takes milliseconds each."""


class NeighbourSampler(BaseSampler):
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._random = space, random.Random(seed)
        self._tried: set[frozenset[tuple[str, int]]] = set()
        self._schedules: set[str] = set()
        self._next: Mapping[str, int] = {}

    def exclude(self, ranks: Mapping[str, int]) -> None:
        self._tried.add(identity(ranks))

    def advance(self, study: Study) -> Point | None:
        """Settles the point that the study's next trial will get."""
        measured = sorted(study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)), key=lambda t: t.value or 0)
        leaders = [trial.params for trial in measured[:_LEADERS]] or [{}]
        written = 0
        for draw in range(_DRAWS):
            # The longer nothing new turns up, the further afield the moves go.
            ranks = self._move(leaders, 1 + draw // 200 + written // 8) if self._tried else {}
            if identity(ranks) in self._tried:
                continue
            point = self._space.point(ranks)
            is_new = point.schedule not in self._schedules and identity(point.ranks) not in self._tried
            self._tried.update((identity(ranks), identity(point.ranks)))
            self._schedules.add(point.schedule)
            if is_new:
                self._next = point.ranks
                return point
            if (written := written + 1) == _SCHEDULES_WRITTEN:
                break
        return None

    def _move(self, leaders: Sequence[Mapping[str, int]], reach: int) -> dict[str, int]:
        pick = self._random
        leader = self._space.point(pick.choices(leaders, [2**-place for place in range(len(leaders))])[0])
        ranks = dict(leader.ranks)
        if pick.random() < 0.15:
            ranks.update({name: rank for name, rank in pick.choice(leaders).items() if rank and pick.random() < 0.7})
            return ranks
        weights = [knob.weight for knob in leader.knobs]
        for knob in pick.choices(leader.knobs, weights, k=reach + (pick.random() < 0.3)) if leader.knobs else ():
            ranks[knob.name] = pick.choices(range(knob.count), [1 / (rank + 2) for rank in range(knob.count)])[0]
        return ranks

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._next.get(param_name, 0)
