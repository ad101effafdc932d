"""A model of how fast a point is, learned from the trials: a Gaussian process over the values of the knobs.

With a few hundred noisy trials at most, it matters that the model can start from the hardware model's ranks, that it
knows which options are alike, and that it knows what it has not seen.
"""

from collections.abc import Sequence
from math import log, log1p
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopwright_tuner.experience import Observation
from loopwright_tuner.options import likeness
from loopwright_tuner.space import Space, Values

Array: TypeAlias = NDArray[np.float64]

# Variances, in the units of `_losses`. A knob has an effect of its own, and one that depends on the other knobs.
_OWN_EFFECT: Final = 0.002
_JOINT_EFFECT: Final = 0.02
_NOISE: Final = 0.04**2
_LEVEL: Final = 1.0

_REACH: Final = 6.0
"""The weight of changed knobs over which a joint effect fades."""

_KINSHIP: Final = 0.75
"""The correlation between a point's losses here and at nearby sizes."""

_LOSS_PER_RANK: Final = 0.02
_UNKNOWN_WEIGHT: Final = 0.5
_KNEE: Final = 0.25
_FAILURE: Final = 2.0
"""A failed trial counts as this many e-folds slower than the best, and none counts as worse."""


class Vocabulary:
    """Numbers the values of knobs, and holds how alike each two are, times their knob's weight."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._numbers: dict[tuple[str, str], int] = {}
        self._likeness: Array = np.zeros((0, 0))

    def learn(self, points: Sequence[Values]) -> None:
        # In a fixed order, so that a seed gives the same sums in every process.
        new = sorted({item for values in points for item in values.items()}.difference(self._numbers))
        self._likeness = np.pad(self._likeness, (0, len(new))) if new else self._likeness
        for name, value in new:
            number = self._numbers[name, value] = len(self._numbers)
            for (other_name, other_value), other in self._numbers.items():
                if other_name == name:
                    self._likeness[number, other] = self._likeness[other, number] = likeness(value, other_value)

    def encode(self, points: Sequence[Values]) -> Array:
        """A row for each point, with a 1 for each of its values."""
        rows = np.zeros((len(points), len(self._numbers)))
        places = [self._numbers[item] for values in points for item in values.items()]
        rows[np.repeat(np.arange(len(points)), [len(values) for values in points]), places] = 1
        return rows

    def overlaps(self) -> Array:
        return self._likeness * self._weights()

    def doubts(self) -> Array:
        """The loss to expect of each value, going by the hardware model alone."""
        ranks = [self._space.best_ranks.get(item, 1) for item in self._numbers]
        return _LOSS_PER_RANK * self._weights() * np.log1p(ranks)

    def _weights(self) -> Array:
        return np.array([self._space.weights.get(name, _UNKNOWN_WEIGHT) for name, _ in self._numbers])


class Surrogate:
    """`pending` points have no cost yet, but nothing more is to be learned near them. `nearby` are of other sizes.

    The vocabulary must hold every value that is asked about, and learn none while this is in use.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        own: Sequence[Observation],
        nearby: Sequence[Observation],
        pending: Sequence[Values],
    ) -> None:
        self._vocabulary = vocabulary
        self._overlaps, self._doubts = vocabulary.overlaps(), vocabulary.doubts()
        rows = vocabulary.encode([*[trial.values for trial in (*nearby, *own)], *pending])
        self._spread = rows @ self._overlaps
        self._norms = (self._spread * rows).sum(axis=1)
        self._is_own = np.arange(len(rows)) >= len(nearby)
        covariance, _ = self._covariance(rows, self._is_own)
        self._whiten = np.linalg.inv(np.linalg.cholesky(covariance + _NOISE * np.eye(len(rows))))
        count = len(nearby) + len(own)
        surprises = np.array([*_losses(nearby), *_losses(own)]) - rows[:count] @ self._doubts
        # The pending points come last, so leaving theirs at 0 is to believe the model about them.
        self._evidence = np.pad(self._whiten[:count, :count] @ surprises, (0, len(pending)))
        self._scale = float(np.sqrt((self._evidence @ self._evidence + 8) / (count + 8)))

    def predict(self, points: Sequence[Values]) -> tuple[Array, Array]:
        """The loss of each, of which less is better, and its standard deviation."""
        rows = self._vocabulary.encode(points)
        covariance, variance = self._covariance(rows, np.ones(len(rows), bool))
        whitened = covariance @ self._whiten.T
        unexplained = np.maximum(variance - (whitened**2).sum(axis=1), 0)
        return rows @ self._doubts + whitened @ self._evidence, self._scale * np.sqrt(unexplained)

    def _covariance(self, rows: Array, is_own: NDArray[np.bool_]) -> tuple[Array, Array]:
        """Of these points with those that the model has seen, and of each with itself."""
        shared, norms = rows @ self._spread.T, (rows @ self._overlaps * rows).sum(axis=1)
        distance = (norms[:, None] + self._norms) / 2 - shared
        effects = _OWN_EFFECT * shared + _JOINT_EFFECT * np.exp(-distance / _REACH)
        covariance = np.where(is_own[:, None] == self._is_own, effects + _LEVEL, _KINSHIP * effects)
        return covariance, _OWN_EFFECT * norms + _JOINT_EFFECT + _LEVEL


def _losses(trials: Sequence[Observation]) -> list[float]:
    """Near the best, a loss of 0.05 is 5% more time. It flattens, since how slow a slow point is matters little."""
    best = min((trial.cost for trial in trials if trial.cost), default=1.0)
    excesses = [min(log(trial.cost / best), _FAILURE) if trial.cost else _FAILURE for trial in trials]
    return [_KNEE * log1p(excess / _KNEE) for excess in excesses]
