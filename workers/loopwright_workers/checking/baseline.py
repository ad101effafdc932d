"""A whole result from a kernel that passed, and the search for where another kernel's departs from it.

The baseline condemns nobody. It only points out the elements at which the reference should be asked.
"""

from typing import Final

import numpy as np

from loopwright_compiler.reference import Array, distance
from loopwright_workers.checking.evidence import Evidence

_CHUNK: Final = 1 << 16
_LOW_QUANTILE: Final = 0.05
_LOOSEST_SCREEN: Final = 2.0**-10
_SPACINGS: Final = {"f16": 2.0**-10, "bf16": 2.0**-7}


def bits(array: Array) -> Array:
    """A flat view as unsigned integers."""
    return array.reshape(-1).view(f"u{array.itemsize}")


def poison_blindly(output: Array) -> None:
    """Set every bit: NaN for a float, and no valid bool."""
    bits(output).view(np.uint8).fill(0xFF)


class Baseline:
    def __init__(self, output: Array, evidence: Evidence) -> None:
        self.values = output.reshape(-1).copy()
        self._is_float = evidence.tensor.dtype.is_float
        self._floats = np.float64 if output.itemsize == 8 else np.float32
        self._nan_is_wrong = self._is_float and not np.isnan(self.values).any()
        self._absolute, self._relative = _screen(evidence) if self._is_float else (0.0, 0.0)

    def poison(self, output: Array) -> None:
        """Make every element of `output` differ from the baseline, so that one left unwritten shows."""
        if self._nan_is_wrong:
            poison_blindly(output)
        else:
            np.invert(bits(self.values), out=bits(output))

    def outliers(self) -> Array:
        """The places most likely to hold garbage: the extremes, and a few that are not finite."""
        if not self.values.size:
            return np.zeros(0, np.int64)
        if not self._is_float:
            numbers = bits(self.values) if self.values.dtype == bool else self.values
            return np.array([numbers.argmin(), numbers.argmax()])
        numbers = self.values.astype(self._floats, copy=False)
        odd = np.flatnonzero(~np.isfinite(numbers))
        if odd.size:
            numbers = np.nan_to_num(numbers, posinf=0, neginf=0)
        return np.concatenate([[numbers.argmin(), numbers.argmax()], odd[:: len(odd) // 256 + 1]])

    def suspects(self, output: Array) -> Array:
        """The places where `output` differs by more than rounding usually does, the furthest off first."""
        actual = output.reshape(-1)
        found = [np.zeros(0, np.int64)]
        with np.errstate(all="ignore"):
            for start in range(0, len(actual), _CHUNK):
                ours, theirs = self.values[start : start + _CHUNK], actual[start : start + _CHUNK]
                differs = bits(ours) != bits(theirs)
                if not differs.any():
                    continue
                if self._is_float:
                    ours = ours.astype(self._floats, copy=False)
                    gap = np.abs(ours - theirs.astype(self._floats, copy=False))
                    if gap.max() < self._absolute:
                        continue
                    differs &= ~((gap < self._absolute) | (gap < self._relative * np.abs(ours)))
                found.append(start + np.flatnonzero(differs))
            places = np.concatenate(found)
            if not self._is_float:
                return places[np.argsort(-distance(actual[places], self.values[places]))]
            ours, theirs = self.values[places].astype(np.float64), actual[places].astype(np.float64)
            gap = distance(ours, theirs)
            excess = np.nan_to_num(gap / (self._absolute + self._relative * np.abs(ours)), nan=np.inf)
            return places[gap > 0][np.argsort(-excess[gap > 0])]


def _screen(evidence: Evidence) -> tuple[float, float]:
    """An absolute and a relative difference, each within the bounds of nearly every element that has been seen."""
    expected = evidence.expected
    size, radius = np.abs(expected.nominal), np.broadcast_to(expected.radius, expected.nominal.shape)
    rounded = np.isfinite(size) & np.isfinite(radius) & (radius > 0) & (size > 0)
    # A narrow result may round either way, by a whole step of its type.
    step = 1.01 * _SPACINGS.get(evidence.tensor.dtype.name, 0)
    if not rounded.any():
        return 0, step
    absolute = float(np.quantile(radius[rounded], _LOW_QUANTILE))
    relative = float(np.quantile(radius[rounded] / size[rounded], _LOW_QUANTILE))
    return min(absolute, _LOOSEST_SCREEN * evidence.typical), max(min(relative, _LOOSEST_SCREEN), step)
