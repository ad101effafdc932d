"""Timing kernels on a machine whose speed drifts.

No two times are compared unless they were taken within a moment of each other. A race times two kernels in turn, and
judges the ratios within its pairs, in which the drift cancels. A disturbance does not cancel: while a core is taken
away, a kernel of many small tasks passes one that is faster at other times. So only the calm pairs count.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median
from typing import Final, NamedTuple

from loopwright_workers.outcomes import REQUIRED_GAIN, Measured

_SAMPLE_SECONDS: Final = 0.0005
"""Calls are batched until a sample takes this long."""

_WARM_UP_BELOW_SECONDS: Final = 0.003
"""A call this short owes much to what ran before it: to the caches, and to whether the threads are awake."""

_FRESH_SECONDS: Final = 1.0
_HOPELESS_RATIO: Final = 4.0
_HOPELESS_SECONDS: Final = 0.04
"""A kernel whose checked call was slower than both of these is not called again."""

_CONTENDER_RATIO: Final = 1.5
_SCREENING_SECONDS: Final = 0.02
_MOST_SAMPLES: Final = 9
_FEWEST_PAIRS: Final = 2
_MOST_PAIRS: Final = 41

_CLOSE_RATIO: Final = 1.25
_LEAST_RACE_SECONDS: Final = 0.04
"""A close race lasts this long. A shorter one can lie within one disturbance, and compiling the kernel took longer."""

_LEAST_WIN_SECONDS: Final = 0.12
"""Wins are few, and a false one is costly: it replaces a better kernel, and misleads the search."""

_CALM_RATIO: Final = 1.25
"""This much slower is disturbed: a pair against the race's quickest quarter, and the winner against its usual time."""

_LOST_AFTER: Final = ((3, 1.05), (5, 1.0), (9, 0.985), (15, 0.975))
"""A race is given up once it has this many pairs, and their median ratio is above this."""


class _Pair(NamedTuple):
    challenger: float
    winner: float

    @property
    def ratio(self) -> float:
        return self.challenger / self.winner

    @property
    def pace(self) -> float:
        """Picking pairs by this favours neither kernel."""
        return math.sqrt(self.challenger * self.winner)


class Stopwatch:
    """Times one kernel. `repeat(n)` calls it n times and gives the seconds; `first_seconds` is one cold call's."""

    def __init__(
        self, repeat: Callable[[int], float], first_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.first_seconds = first_seconds
        self.clock = clock
        self._repeat = repeat
        self._latest: deque[tuple[float, float]] = deque(maxlen=5)
        self.in_races: deque[float] = deque(maxlen=5)
        """Its time in the last races that it had as the winner."""

    def sample(self) -> float:
        """Seconds per call."""
        expected = min((seconds for _, seconds in self._latest), default=self.first_seconds)
        if expected < _WARM_UP_BELOW_SECONDS:
            expected = min(expected, self._repeat(1))
        calls = math.ceil(_SAMPLE_SECONDS / max(expected, 1e-6))
        seconds = self._repeat(calls) / calls
        self._latest.append((self.clock(), seconds))
        return seconds

    def present_seconds(self) -> float:
        """What a call takes at the machine's present speed."""
        oldest = self.clock() - max(_FRESH_SECONDS, 20 * self.first_seconds)
        fresh = [seconds for moment, seconds in self._latest if moment >= oldest]
        return median(fresh) if fresh else self.sample()


def measure(watch: Stopwatch, allowance_seconds: float) -> Measured:
    """Time a kernel that has no rival."""
    deadline = watch.clock() + allowance_seconds
    samples = [watch.sample()]
    while len(samples) < _MOST_SAMPLES and watch.clock() + samples[-1] < deadline:
        samples.append(watch.sample())
    return Measured(median(samples), len(samples), wins=True)


def challenge(challenger: Stopwatch, winner: Stopwatch, allowance_seconds: float) -> Measured:
    """Time a candidate, spending little on it unless it could beat the winner."""
    best = winner.present_seconds()
    if challenger.first_seconds > max(_HOPELESS_RATIO * best, _HOPELESS_SECONDS):
        return Measured(challenger.first_seconds, 1, challenger.first_seconds / best)
    deadline = challenger.clock() + _SCREENING_SECONDS
    samples = [challenger.sample()]
    while min(samples) > _CONTENDER_RATIO * best:
        # One sample may have been disturbed, so only a hopeless one is believed at once.
        if len(samples) == 3 or (challenger.clock() > deadline and (len(samples) > 1 or samples[0] > 2 * best)):
            return Measured(min(samples), len(samples), min(samples) / best)
        samples.append(challenger.sample())
    return race(challenger, winner, allowance_seconds)


def race(challenger: Stopwatch, winner: Stopwatch, allowance_seconds: float) -> Measured:
    """Time two kernels in turn until the verdict is clear, or the allowance is spent."""
    started, usual = challenger.clock(), median(winner.in_races or [math.inf])
    pairs: list[_Pair] = []
    while len(pairs) < _FEWEST_PAIRS or not _is_over(pairs, usual, challenger.clock() - started, allowance_seconds):
        # Who goes first alternates, so that a steady drift favours neither.
        order = (winner, challenger) if len(pairs) % 2 == 0 else (challenger, winner)
        seconds = {watch: watch.sample() for watch in order}
        pairs.append(_Pair(seconds[challenger], seconds[winner]))
    calm = _calm(pairs)
    winner.in_races.append(median(pair.winner for pair in calm))
    ratios = [pair.ratio for pair in calm]
    wins = _is_faster(ratios, deviations=1.7)
    return Measured(median(pair.challenger for pair in calm), len(pairs), median(ratios), len(calm), wins)


def _calm(pairs: Sequence[_Pair]) -> Sequence[_Pair]:
    if len(pairs) < 4 * _FEWEST_PAIRS:
        return pairs
    bound = _CALM_RATIO * sorted(pair.pace for pair in pairs)[len(pairs) // 4]
    return [pair for pair in pairs if pair.pace <= bound]


def _is_over(pairs: Sequence[_Pair], usual_seconds: float, seconds: float, allowance_seconds: float) -> bool:
    calm = _calm(pairs)
    ratios = [pair.ratio for pair in calm]
    least_seconds = _LEAST_WIN_SECONDS if median(ratios) <= 1 - REQUIRED_GAIN else _LEAST_RACE_SECONDS
    if median(pair.winner for pair in calm) > _CALM_RATIO * usual_seconds:
        least_seconds *= 2
    if seconds < min(least_seconds, allowance_seconds) and median(ratios) < _CLOSE_RATIO:
        return False
    return seconds > allowance_seconds or len(pairs) >= _MOST_PAIRS or _is_decided(ratios)


def _is_decided(ratios: Sequence[float]) -> bool:
    pairs, ratio = len(ratios), median(ratios)
    lost = min(ratios) > 1.05 or any(pairs >= enough and ratio > bound for enough, bound in _LOST_AFTER)
    won = (pairs >= 4 and max(ratios) < 0.85) or (pairs >= 8 and _is_faster(ratios, deviations=2.7))
    return lost or won


def _is_faster(ratios: Sequence[float], deviations: float) -> bool:
    """Whether the gain is large enough, and the challenger won more pairs than luck explains (a sign test)."""
    pairs = len(ratios)
    needed = min(pairs, (pairs + deviations * math.sqrt(pairs)) / 2)
    return median(ratios) <= 1 - REQUIRED_GAIN and sum(ratio < 1 for ratio in ratios) >= needed
