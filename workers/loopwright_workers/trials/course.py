"""The sizes at which kernels race, and one time for them all."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

from loopwright_tuner.parts import Probe
from loopwright_workers.trials.timing import Stopwatch

_SHORT_SECONDS: Final = 0.001


@dataclass(frozen=True, slots=True)
class Course:
    """It has a winner of its own. Unless it `confirms`, a winner is spared the further checks, and is not served."""

    name: str = ""
    probes: tuple[Probe, ...] = (Probe((), 1.0),)
    confirms: bool = field(default=True, compare=False)

    def mean(self, seconds: Iterable[float]) -> float:
        """Geometric, so that a gain of a tenth counts the same at a small size as at a large one."""
        logarithms = [probe.weight * math.log(max(s, 1e-12)) for probe, s in zip(self.probes, seconds, strict=True)]
        return math.exp(sum(logarithms) / sum(probe.weight for probe in self.probes))


class CourseWatch(Stopwatch):
    """Times one kernel at each of a course's sizes in turn."""

    def __init__(self, course: Course, watches: Sequence[Stopwatch]) -> None:
        super().__init__(lambda calls: calls * self.sample(), course.mean(watch.first_seconds for watch in watches))
        self._course, self._watches = course, watches

    def sample(self) -> float:
        seconds = self._course.mean([_warm_sample(watch) for watch in self._watches])
        self._latest.append((self.clock(), seconds))
        return seconds


def _warm_sample(watch: Stopwatch) -> float:
    """Other sizes and other variants have been through the caches meanwhile, which one short call does not undo."""
    seconds = watch.sample()
    return min(seconds, watch.sample()) if watch.first_seconds < _SHORT_SECONDS else seconds
