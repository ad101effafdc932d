"""The search over one job's knobs, as an Optuna study."""

from collections.abc import Iterable
from dataclasses import dataclass

import optuna
from optuna.distributions import IntDistribution
from optuna.trial import TrialState

from loopwright_compiler import Problem
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_tuner.draft import Knob
from loopwright_tuner.sampler import NeighbourSampler
from loopwright_tuner.schedules import write_schedule
from loopwright_tuner.space import Space

# Optuna announces every study and trial on standard error.
optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True, slots=True)
class Candidate:
    """`knobs` give the rank of each choice, and do not depend on the names in the operator's text."""

    schedule: str
    knobs: dict[str, int | str]


class Search:
    """Proposes each schedule once, the default first. `history` has earlier jobs' knobs, with any time measured."""

    def __init__(
        self,
        problem: Problem,
        target: AnyTarget,
        seed: int = 0,
        history: Iterable[tuple[dict[str, int | str], float | None]] = (),
    ) -> None:
        self._space = Space(lambda chooser: write_schedule(problem, target, chooser))
        self._sampler = NeighbourSampler(self._space, seed)
        self._study = optuna.create_study(sampler=self._sampler)
        self._open: dict[str, optuna.Trial] = {}
        for knobs, seconds in history:
            ranks = {name: rank for name, rank in knobs.items() if isinstance(rank, int) and rank >= 0}
            self._sampler.exclude(ranks)
            self._study.add_trial(
                optuna.trial.create_trial(
                    state=TrialState.FAIL if seconds is None else TrialState.COMPLETE,
                    value=seconds,
                    params=ranks,
                    distributions={name: IntDistribution(0, rank) for name, rank in ranks.items()},
                )
            )

    def propose(self) -> Candidate | None:
        """None once no new schedule can be found."""
        point = self._sampler.advance(self._study)
        if point is None:
            return None
        trial = self._open[point.schedule] = self._study.ask()

        def suggest(knob: Knob) -> int:
            return trial.suggest_int(knob.name, 0, knob.count - 1)

        return Candidate(point.schedule, {knob.name: suggest(knob) for knob in point.knobs})

    def tell(self, candidate: Candidate, seconds: float | None) -> None:
        self._study.tell(
            self._open.pop(candidate.schedule), seconds, TrialState.FAIL if seconds is None else TrialState.COMPLETE
        )
