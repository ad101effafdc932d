"""What earlier jobs have found out, and how to carry it over to this one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, TypeVar

from loopwright_tuner.draft import Knob
from loopwright_tuner.options import likeness
from loopwright_tuner.space import Point, Values

_Item = TypeVar("_Item")

_STRANGERS: Final = 2
_LEAST_FIT: Final = 0.6
"""How well another operator's winner must fit for it to be worth a trial."""


@dataclass(frozen=True, slots=True)
class Observation:
    """A trial. Its `cost` is its time as a multiple of the default schedule's, or None if it failed."""

    values: Values
    cost: float | None


@dataclass(frozen=True, slots=True)
class Experience:
    own: Sequence[Observation] = ()
    """Earlier trials of this very problem on this chip, oldest first."""
    nearby: Sequence[Observation] = ()
    """The trials of the same operator at the nearest sizes."""
    relatives: Sequence[Values] = ()
    """Winners of the same operator, at the nearest sizes first."""
    strangers: Sequence[Values] = ()
    """Winners of other operators, which may or may not have a like structure."""


def starting_points(experience: Experience, default: Point) -> list[Values]:
    """The winners of similar jobs in this job's terms, the most promising first."""
    starts = list(experience.relatives)
    for winner in experience.relatives[:1]:
        # A value that is no option here was cut to the other job's sizes, and the model may well know better.
        options = {knob.name: knob.options for knob in default.knobs}
        starts.insert(1, {name: value for name, value in winner.items() if value in options.get(name, (value,))})
    fitted = sorted((_adapt(winner, default.knobs) for winner in experience.strangers), key=lambda pair: -pair[0])
    return [*starts, *[values for fit, values in fitted[:_STRANGERS] if fit >= _LEAST_FIT]]


def _adapt(winner: Values, knobs: Sequence[Knob]) -> tuple[float, Values]:
    """Gives each stage the values of the winner's stage that fit it best, and says how well they fit, from 0 to 1.

    The rules derive a stage's knobs and options from its structure, so stages whose options agree are alike.
    """
    stages = _by_stage(winner).values()
    if not stages or not knobs:
        return 0.0, {}
    fit, values = 0.0, dict[str, str]()
    for stage, own in _by_stage({knob.name: knob for knob in knobs}).items():
        best = max(stages, key=lambda chosen: _fit(own, chosen))
        fit += _fit(own, best)
        values |= {f"{stage}.{name}": value for name, value in best.items()}
    return fit / sum(knob.weight for knob in knobs), values


def _fit(knobs: Mapping[str, Knob], chosen: Values) -> float:
    return sum(
        knob.weight * max(likeness(option, chosen[name]) for option in knob.options)
        for name, knob in knobs.items()
        if name in chosen
    )


def _by_stage(named: Mapping[str, _Item]) -> dict[str, dict[str, _Item]]:
    stages = defaultdict[str, dict[str, _Item]](dict)
    for name, item in named.items():
        stage, _, rest = name.partition(".")
        stages[stage][rest] = item
    return stages
