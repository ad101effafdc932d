"""Which shapes are hot."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final, TypeAlias

Shape: TypeAlias = tuple[tuple[str, int], ...]
"""The value of every size, in the order of their names."""

MOST_HOT: Final = 4
"""Each costs a job, and one more repacked copy of the constants."""
LEAST_CALLS: Final = 16
LEAST_SHARE: Final = 0.1
HALF_LIFE_SECONDS: Final = 120

_MOST_COUNTED: Final = 1024
_LEAD: Final = 2
"""A shape takes another's place only when it is this much hotter, so that two rivals do not take turns."""


class Traffic:
    def __init__(self, now: float) -> None:
        self._calls: Counter[Shape] = Counter()
        self._total = 0.0
        self._counted_at = now

    def add(self, calls: Mapping[Shape, int], now: float) -> None:
        fading, self._counted_at = 0.5 ** ((now - self._counted_at) / HALF_LIFE_SECONDS), now
        self._calls = Counter({shape: count * fading for shape, count in self._calls.most_common(_MOST_COUNTED)})
        self._calls.update(calls)
        self._total = self._total * fading + sum(calls.values())

    def hot(self, present: Iterable[Shape]) -> list[Shape]:
        """The shapes that deserve their own kernels. One that has its own keeps it until the place is needed."""
        least = max(LEAST_CALLS, LEAST_SHARE * self._total)
        heat = {shape: count for shape, count in self._calls.items() if count >= least}
        heat |= {shape: self._calls[shape] * _LEAD for shape in present}
        return sorted(heat, key=heat.__getitem__, reverse=True)[:MOST_HOT]
