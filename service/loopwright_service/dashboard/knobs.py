"""Which knobs mattered: for each on its own, the share of the variance in log time that its value accounts for.

That is a one-way analysis of variance, less what so many values would account for by chance. It describes the trials
that the search chose to make, so knobs that it moved together share their credit.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Final

VARIANT: Final = "variant"
"""Recorded like a knob, but no choice: the part of a range of sizes that a trial was for."""

FEWEST_TRIALS: Final = 20
MOST_TRIALS: Final = 2000

_FEWEST_SPARE_TRIALS: Final = 5
"""Beyond one for each value. Only these tell the noise."""
_VALUES_SHOWN: Final = 8
_OF_STAGE: Final = re.compile(r"stage([0-9]+)\.(.+)")


@dataclass(frozen=True, slots=True)
class Value:
    value: str
    trials: int
    relative_time: float
    """The median."""


@dataclass(frozen=True, slots=True)
class Knob:
    key: str
    stage: str | None
    name: str
    share: float
    values: list[Value]
    """Those tried most, fastest first."""


def weigh(trials: Sequence[tuple[Mapping[str, int | str], float]], stages: Sequence[str]) -> dict[str, Any]:
    """From each trial's knobs and relative time. `items` is null while there are too few trials to tell."""
    timed = [(knobs, math.log(time)) for knobs, time in trials if knobs]
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for knobs, time in timed:
        for key in knobs.keys() - {VARIANT}:
            groups[key][str(knobs[key])].append(time)
    items = None
    if len(timed) >= FEWEST_TRIALS:
        total = _squares([time for _, time in timed])
        varied = [_knob(key, values, total, stages) for key, values in groups.items() if len(values) > 1]
        items = sorted(varied, key=lambda knob: (-knob.share, knob.key))
    return {"trials": len(timed), "fewest": FEWEST_TRIALS, "items": items}


def _knob(key: str, groups: Mapping[str, list[float]], total: float, stages: Sequence[str]) -> Knob:
    """Some knobs exist only under another's choice. Each is judged on the trials that have it."""
    times = [time for group in groups.values() for time in group]
    within, spare = sum(map(_squares, groups.values())), len(times) - len(groups)
    share = 0.0
    if total and spare >= _FEWEST_SPARE_TRIALS:
        share = max(_squares(times) - within - (len(groups) - 1) * within / spare, 0.0) / total
    common = sorted(groups.items(), key=lambda item: -len(item[1]))[:_VALUES_SHOWN]
    values = [Value(value, len(group), math.exp(median(group))) for value, group in common]
    found = _OF_STAGE.fullmatch(key)
    stage, name = (stages[int(found[1])], found[2]) if found and int(found[1]) < len(stages) else (None, key)
    return Knob(key, stage, name, share, sorted(values, key=lambda value: value.relative_time))


def _squares(times: Sequence[float]) -> float:
    mean = fmean(times)
    return sum((time - mean) ** 2 for time in times)
